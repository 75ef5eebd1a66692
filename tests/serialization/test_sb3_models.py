"""Loading the zips of SB3's DQN and sb3-contrib's QRDQN."""

import base64
import io
import json
import sys
import types
import zipfile

import cloudpickle
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from stable_baselines3.common import buffers, utils

import sb3_qext
from sb3_qext import C51, DQN, QRDQN, DoubleDQN, DuelingDQN, DuelingMlpPolicy, NStepReplayBuffer, PrioritizedDQN
from tests.tasks import POLICY_BY_OBSERVATION_KIND, Counter, LogRecorder, flatten_weights, reload_model, save_to_memory

OPTIONS = {"learning_starts": 4, "buffer_size": 50, "batch_size": 4, "learning_rate": 0.01, "seed": 0}


def train_model(algorithm, kind="vector", policy=None, **options):
    if algorithm is sb3_contrib.QRDQN:
        options["policy_kwargs"] = {"n_quantiles": 5, "net_arch": [6]}
    return algorithm(policy or POLICY_BY_OBSERVATION_KIND[kind], Counter(kind), **OPTIONS | options).learn(16)


def compute_sb3_q_values(model, observations):
    with th.no_grad():
        tensors = model.policy.obs_to_tensor(observations)[0]
        return (model.q_net(tensors) if isinstance(model, sb3.DQN) else model.quantile_net(tensors).mean(1)).numpy()


@pytest.mark.parametrize("kind", POLICY_BY_OBSERVATION_KIND)
@pytest.mark.parametrize(("sb3_class", "agent_class"), [(sb3.DQN, DoubleDQN), (sb3_contrib.QRDQN, QRDQN)])
def test_sb3_zip_preserves_q_values_and_continues_training(sb3_class, agent_class, kind):
    source = train_model(sb3_class, kind)
    model = agent_class.load(save_to_memory(source.save), Counter(kind))
    expected = compute_sb3_q_values(source, source._last_obs)
    np.testing.assert_allclose(model.q_values(source._last_obs), expected, rtol=1e-5, atol=1e-6)
    assert (model.double, model.learning_rate) == (agent_class is DoubleDQN, 0.01)
    model.learn(12, reset_num_timesteps=False)
    assert (model.num_timesteps, model._n_updates) == (28, source._n_updates + 2)
    assert flatten_weights(reload_model(model).policy).equal(flatten_weights(model.policy))


@pytest.mark.parametrize("sb3_class", [sb3.DQN, sb3_contrib.QRDQN])
def test_updates_after_load_match_sb3(sb3_class):
    """This requires the rows of the optimizer's state and of the target network in the correct order."""
    source = train_model(sb3_class, target_update_interval=12)
    # With one transition, every batch is the same.
    source.replay_buffer.reset()
    source.replay_buffer.add(np.array([1.0]), np.array([2.0]), np.array([1]), np.array([0.3]), np.array([0]), [{}])
    model = DQN.load(save_to_memory(source.save))
    model.load_replay_buffer(save_to_memory(source.save_replay_buffer))
    observations = np.arange(4, dtype=np.float32)[:, None]
    before = model.q_values(observations)
    for agent in (source, model):
        LogRecorder(agent)
        agent.train(3, 4)
    np.testing.assert_allclose(model.q_values(observations), compute_sb3_q_values(source, observations), atol=1e-5)
    assert np.abs(model.q_values(observations) - before).max() > 1e-2


@pytest.mark.parametrize(
    ("options", "changes", "expected"),
    [
        ({"n_steps": 3, "gamma": 0.9}, {}, (3, 0.9)),
        ({"n_steps": 3, "gamma": 0.9}, {"n_steps": 2, "gamma": 0.5}, (2, 0.5)),
        ({"n_steps": 3}, {"custom_objects": {"n_steps": 2, "gamma": 0.5}}, (2, 0.5)),
        ({"replay_buffer_class": buffers.NStepReplayBuffer, "replay_buffer_kwargs": {"n_steps": 4}}, {}, (4, 0.99)),
        (
            {"replay_buffer_class": NStepReplayBuffer, "replay_buffer_kwargs": {"n_steps": 2, "gamma": 0.9}},
            {},
            (2, 0.9),
        ),
    ],
)
def test_load_preserves_n_steps_and_gamma(options, changes, expected):
    model = PrioritizedDQN.load(save_to_memory(train_model(sb3.DQN, **options).save), Counter(), **changes).learn(12)
    assert (model.n_steps, model.gamma) == (model.replay_buffer.n_steps, model.replay_buffer.gamma) == expected
    assert isinstance(model.replay_buffer, sb3_qext.PrioritizedReplayBuffer)


def test_contrib_zip_loads_without_sb3_contrib(monkeypatch):
    file = save_to_memory(train_model(sb3_contrib.QRDQN, n_steps=2).save)
    for name in [name for name in sys.modules if name.startswith("sb3_contrib")]:
        monkeypatch.setitem(sys.modules, name, None)
    model = QRDQN.load(file, double=True)
    assert (model.q_net.distribution.n_outputs, model.n_steps, model.double) == (5, 2, True)


def test_set_parameters_accepts_contrib_layout_without_modifying_source():
    source = train_model(sb3_contrib.QRDQN)
    before = flatten_weights(source.policy)
    model = QRDQN("MlpPolicy", Counter(), policy_kwargs={"n_quantiles": 5, "net_arch": [6]}, learning_starts=0)
    model.set_parameters(source.get_parameters())
    np.testing.assert_allclose(
        model.q_values(source._last_obs), compute_sb3_q_values(source, source._last_obs), atol=1e-5
    )
    assert flatten_weights(source.policy).equal(before)


def test_sb3_zip_with_dueling_policy_loads():
    source = train_model(sb3.DQN, policy=DuelingMlpPolicy)
    for agent_class in (DQN, DuelingDQN):
        assert flatten_weights(agent_class.load(save_to_memory(source.save)).policy).equal(
            flatten_weights(source.policy)
        )


@pytest.mark.parametrize(
    ("sb3_class", "agent_class", "changes", "message"),
    [
        (sb3.DQN, DuelingDQN, {}, "has `dueling=False`"),
        (sb3.DQN, QRDQN, {}, "has `distribution='scalar'`"),
        (sb3.DQN, DQN, {"noisy": True}, "has `noisy=False`"),
        (sb3.DQN, DQN, {"gama": 0.5}, "Did you mean `gamma`"),
        (sb3.DQN, sb3_qext.NAF, {}, "use `DQN.load`"),
        (sb3_contrib.QRDQN, C51, {}, "has `distribution='quantile'`"),
        (sb3_contrib.QRDQN, QRDQN, {"n_quantiles": 7}, "has `n_quantiles=5`"),
    ],
)
def test_load_rejects_different_network(sb3_class, agent_class, changes, message):
    with pytest.raises(ValueError, match=message):
        agent_class.load(save_to_memory(train_model(sb3_class).save), **changes)


def test_load_rejects_a2c_zip():
    with pytest.raises(ValueError, match="no Q-learning agent"):
        DQN.load(save_to_memory(sb3.A2C("MlpPolicy", Counter()).save))


def define_gym_space(monkeypatch, module_name, class_name):
    """Return a class that pickles under the path of one of Gym's spaces."""
    for name in ("gym", "gym.spaces", module_name):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    cls = type(class_name, (), {"__module__": module_name})
    setattr(sys.modules[module_name], class_name, cls)
    return cls


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("sb3_class", [sb3.DQN, sb3_contrib.QRDQN])
def test_sb3_1_0_zip_with_gym_spaces_loads_without_arguments(sb3_class, monkeypatch):
    """The zip is rewritten as the RL Zoo published its agents."""
    source = train_model(sb3_class)
    with zipfile.ZipFile(save_to_memory(source.save)) as archive:
        contents = {name: archive.read(name) for name in archive.namelist() if name != "system_info.txt"}
    with monkeypatch.context() as patch:
        box = define_gym_space(patch, "gym.spaces.box", "Box")()
        discrete = define_gym_space(patch, "gym.spaces.discrete", "Discrete")()
        space = source.observation_space
        vars(box).update(low=space.low, high=space.high, shape=space.shape, dtype=space.dtype, _np_random=None)
        vars(discrete).update(n=3, shape=(), dtype=np.dtype(np.int64), _np_random=np.random.RandomState(0))
        values = {"observation_space": box, "action_space": discrete, "learning_rate": utils.constant_fn(0.25)}
        entries = {
            name: {":serialized:": base64.b64encode(cloudpickle.dumps(value, 4)).decode()}
            for name, value in values.items()
        }
    attributes = json.loads(contents["data"]) | entries | {"_last_dones": None, "actor": None}
    for name in ("n_steps", "replay_buffer_class", "replay_buffer_kwargs", "_n_calls", "_stats_window_size"):
        del attributes[name]
    # The optimizer also listed the target network's parameters.
    optimizer_state = th.optim.Adam(source.policy.parameters()).state_dict()
    contents |= {"data": json.dumps(attributes)}
    contents["policy.optimizer.pth"] = save_to_memory(lambda file: th.save(optimizer_state, file)).read()
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    model = DQN.load(file)
    assert (model.observation_space, model.action_space) == (space, source.action_space)
    np.testing.assert_allclose(
        model.q_values(source._last_obs), compute_sb3_q_values(source, source._last_obs), atol=1e-5
    )
    model.set_env(Counter())
    assert model.learn(8).policy.optimizer.param_groups[0]["lr"] == 0.25


def test_largest_float_bound_matches_infinite_bound():
    saved_env, env = Counter(), Counter()
    saved_env.observation_space = spaces.Box(0, np.finfo(np.float32).max, (1,))
    env.observation_space = spaces.Box(0, np.inf, (1,))
    file = save_to_memory(sb3.DQN("MlpPolicy", saved_env, buffer_size=1).save)
    assert DQN.load(file, env).observation_space == env.observation_space
    with pytest.raises(ValueError, match="spaces do not match"):
        DQN.load(file, Counter())


def test_sb3_set_parameters_reads_sb3_qext_zip():
    model, sb3_model = train_model(DQN), sb3.DQN("MlpPolicy", Counter(), buffer_size=1)
    sb3_model.set_parameters(save_to_memory(model.save))
    assert flatten_weights(sb3_model.policy).equal(flatten_weights(model.policy))
