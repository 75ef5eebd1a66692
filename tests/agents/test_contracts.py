"""What SB3 documents for its algorithms, for every sb3_qext agent."""

import copy
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from sklearn.tree import DecisionTreeRegressor
from stable_baselines3.common import callbacks
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sb3_qext
from sb3_qext import DQN, ContinuousDQN, FittedQIteration, TabularQLearning
from tests.fixtures.write import compute_outputs
from tests.tasks import LogRecorder, flatten_weights, reload_model, save_to_memory

pytestmark = pytest.mark.usefixtures("short_support_refit")

EPISODE_LENGTH = 4
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (20, 2)).astype(np.float32)
AGENTS = {
    name: agent
    for name in sb3_qext.__all__
    if isinstance(agent := getattr(sb3_qext, name), type) and issubclass(agent, BaseAlgorithm)
} | {"trees": FittedQIteration}
# The other presets only enable options that Rainbow or QTOpt has too.
REDUNDANT_PRESETS = {"DoubleDQN", "DuelingDQN", "PrioritizedDQN", "NoisyDQN", "C51", "CEMDQN", "ContinuousDQN"}
TESTED_AGENTS = [name for name in AGENTS if name not in REDUNDANT_PRESETS]
REPLAY_AGENTS = [name for name in TESTED_AGENTS if issubclass(AGENTS[name], DQN | ContinuousDQN)]
parametrize_agents = pytest.mark.parametrize("name", TESTED_AGENTS)
parametrize_replay_agents = pytest.mark.parametrize("name", REPLAY_AGENTS)
# Presets share all the code that these tests reach, so the slow ones take one agent of each family.
parametrize_families = pytest.mark.parametrize("name", ["Rainbow", "QTOpt", "TabularQLearning", "FittedQIteration"])


class RandomObservationEnv(gym.Env):
    """Random observations, of which the first tells the action that pays."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, action_space):
        self.action_space = copy.deepcopy(action_space)

    def sample_observation(self):
        self.observation = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.sample_observation(), {}

    def step(self, action):
        assert action in self.action_space
        self.steps += 1
        return (
            self.sample_observation(),
            float(np.sum(action) * self.observation[0]),
            self.steps == EPISODE_LENGTH,
            False,
            {},
        )


def make_env(name, n_envs=1):
    is_continuous = issubclass(AGENTS[name], ContinuousDQN)
    space = spaces.Box(1, 3, (2,)) if is_continuous else spaces.Discrete(3, start=1)
    return make_vec_env(RandomObservationEnv, n_envs, seed=0, env_kwargs={"action_space": space})


def make_model(name, env=None, **options):
    agent, policy, network = AGENTS[name], "MlpPolicy", {"policy_kwargs": {"net_arch": [8]}, "batch_size": 4}
    if agent is TabularQLearning:
        policy, defaults = "TabularPolicy", {"bins": 2}
    elif agent is FittedQIteration:
        defaults = {"dataset": "random", "random_steps": 24, "gradient_steps": 1, "tolerance": 0, "gamma": 0.5}
        defaults |= {"regressor": DecisionTreeRegressor()} if name == "trees" else network
    else:
        defaults = network | {"learning_starts": 4, "buffer_size": 50, "train_freq": 4}
        defaults |= {"n_quantiles": 4, "n_atoms": 7} if issubclass(agent, DQN) else {}
    return agent(policy, env or make_env(name), **defaults | {"seed": 0} | options)


def train_model(model, **options):
    return model.learn(2 if isinstance(model, FittedQIteration) else 12, **options)


def get_predictions(model):
    return compute_outputs(model, OBSERVATIONS)


@parametrize_agents
def test_seed_determines_training_result(name):
    first, repeated, other = (get_predictions(train_model(make_model(name, seed=seed))) for seed in (1, 1, 2))
    assert first == repeated != other


@parametrize_agents
def test_set_env_continues_training_in_new_env(name):
    model = train_model(make_model(name))
    steps, updates, env = model.num_timesteps, model._n_updates, make_env(name)
    model.set_env(env)
    train_model(model, reset_num_timesteps=False)
    assert (model.get_env(), model.num_timesteps) == (env, 2 * steps)
    assert model._n_updates > updates or name == "trees"
    assert model.env.envs[0].get_total_steps() == (0 if isinstance(model, FittedQIteration) else steps)
    with pytest.raises(ValueError, match="spaces do not match"):
        model.set_env(gym.wrappers.TimeAwareObservation(TimeLimit(RandomObservationEnv(model.action_space), 9)))
    with pytest.raises(AssertionError, match="number of environments"):
        model.set_env(make_env(name, 2))


@pytest.mark.parametrize("name", [name for name in TESTED_AGENTS if name != "trees"])
def test_set_parameters_copies_predictions(name):
    source = train_model(make_model(name))
    for parameters in (source.get_parameters(), save_to_memory(source.save)):
        other_model = make_model(name, seed=1)
        assert get_predictions(other_model) != get_predictions(source)
        other_model.set_parameters(parameters)
        assert get_predictions(other_model) == get_predictions(source)
    before = get_predictions(source)
    train_model(other_model)
    assert get_predictions(source) == before
    with pytest.raises(ValueError, match="do not match"):
        other_model.set_parameters({})
    other_model.set_parameters({}, exact_match=False)


def test_set_parameters_rejects_regressors():
    with pytest.raises(ValueError, match="use `load`"):
        make_model("trees").set_parameters(train_model(make_model("trees")).get_parameters())


@parametrize_agents
def test_saved_policy_predicts_same_actions_as_model(name, tmp_path):
    model = train_model(make_model(name))
    model.policy.save(tmp_path / "policy")
    for policy in (model.policy, type(model.policy).load(tmp_path / "policy")):
        assert policy.predict(OBSERVATIONS, deterministic=True)[0].tolist() == get_predictions(model)["actions"]
        assert policy.predict(OBSERVATIONS[0], deterministic=True)[0] in model.action_space
    assert evaluate_policy(policy, make_env(name), 1) == evaluate_policy(model, make_env(name), 1)


@pytest.mark.parametrize("options", [{}, {"regressor": DecisionTreeRegressor()}])
def test_fitted_policy_selects_only_dataset_actions(options, tmp_path):
    rows = np.ones(len(OBSERVATIONS), int)
    data = {"observations": OBSERVATIONS, "next_observations": OBSERVATIONS, "actions": rows, "rewards": -rows}
    model = FittedQIteration(dataset=data | {"terminations": rows}, action_space=spaces.Discrete(3), **options)
    with pytest.warns(UserWarning, match="lacks the actions"):
        model.learn(1)
    model.policy.save(tmp_path / "policy")
    for policy in (model.policy, reload_model(model).policy, type(model.policy).load(tmp_path / "policy")):
        assert policy.predict(OBSERVATIONS)[0].tolist() == rows.tolist()


@parametrize_agents
def test_deepcopy_trains_identically_and_independently(name):
    model = train_model(make_model(name))
    other_model, before = copy.deepcopy(model), get_predictions(model)
    train_model(other_model, reset_num_timesteps=False)
    assert get_predictions(model) == before
    assert get_predictions(train_model(model, reset_num_timesteps=False)) == get_predictions(other_model) != before


@parametrize_agents
def test_zip_contains_no_package_classes_or_code(name):
    """Our modules could then not move, and pickled code opens in one version of Python only."""
    for options in ({}, {"learning_rate": LinearSchedule(0.1, 0.01, 1)}):
        model = train_model(make_model(name, **options))
        with zipfile.ZipFile(save_to_memory(model.save)) as archive:
            content = b"".join(map(archive.read, archive.namelist()))
        assert b"sb3_qext." not in content
        assert b"cloudpickle" not in content
        # Without `trusted=True`, this raises if the zip needs any code.
        assert get_predictions(reload_model(model)) == get_predictions(model)


@pytest.mark.parametrize(
    ("name", "changes"),
    [("TabularQLearning", {"initial_q": 1}), ("FittedQIteration", {"layer_norm": True}), ("NAF", {"maximizer": "cem"})],
)
def test_load_rejects_settings_that_contradict_weights(name, changes):
    with pytest.raises(ValueError, match="`load` cannot change it"):
        reload_model(make_model(name), **changes)


@pytest.mark.parametrize("name", ["QTOpt", "TabularQLearning", "FittedQIteration"])
def test_load_of_other_family_names_correct_class(name):
    family = name.replace("QTOpt", "ContinuousDQN")
    with pytest.raises(ValueError, match=f"use `{family}.load`"):
        DQN.load(save_to_memory(make_model(name).save))


@parametrize_replay_agents
def test_train_freq_counts_episodes(name):
    model = make_model(name, train_freq=(2, "episode"), gradient_steps=3, learning_starts=0).learn(3 * EPISODE_LENGTH)
    assert (model.num_timesteps, model._n_updates) == (4 * EPISODE_LENGTH, 2 * 3)


@parametrize_replay_agents
def test_negative_gradient_steps_updates_once_per_transition(name):
    assert (
        make_model(name, make_env(name, 2), train_freq=3, gradient_steps=-1, learning_starts=0).learn(6)._n_updates == 6
    )


@pytest.mark.parametrize("name", [name for name in TESTED_AGENTS if name != "trees"])
def test_learning_rate_schedule_applies_after_load(name, monkeypatch):
    # A new reward scale would rescale the last layer.
    monkeypatch.setattr("sb3_qext.agents.core.normalization.REWARD_SCALE_TOLERANCE", float("inf"))
    progress_values = []

    def schedule(progress_remaining):
        progress_values.append(progress_remaining)
        return 0.0

    changes = {"dataset": "random"} if name == "FittedQIteration" else {}
    model = reload_model(train_model(make_model(name)), env=make_env(name), learning_rate=schedule, **changes)

    def get_parameter_values():
        policy = model.policy
        return policy.values.tolist() if name == "TabularQLearning" else [p.tolist() for p in policy.q_net.parameters()]

    before = get_parameter_values()
    train_model(model)
    assert progress_values == sorted(progress_values, reverse=True)
    assert 0 <= progress_values[-1] <= 0.5 < progress_values[0] <= 1
    # A categorical head may refit its last layer as the support moves.
    assert get_parameter_values() == before or model.distribution == "categorical"


@parametrize_families
def test_sb3_callbacks_evaluate_save_and_log(name, tmp_path):
    model = make_model(name)
    log, events = LogRecorder(model), []
    evaluation = callbacks.EvalCallback(
        make_env(name), n_eval_episodes=1, eval_freq=2, log_path=tmp_path, best_model_save_path=tmp_path, verbose=0
    )
    record_timestep = callbacks.ConvertCallback(
        lambda variables, _: events.append(variables["self"].num_timesteps) or True
    )
    sb3_callbacks = [
        evaluation,
        callbacks.CheckpointCallback(4, tmp_path, save_replay_buffer=True, save_vecnormalize=True),
        callbacks.EveryNTimesteps(3, record_timestep),
        callbacks.LogEveryNTimesteps(4),
    ]
    model.learn(8, callbacks.CallbackList(sb3_callbacks), log_interval=None, progress_bar=True)
    assert events == [3, 6]
    assert np.load(tmp_path / "evaluations.npz")["timesteps"].tolist() == [2, 4, 6, 8]
    assert [row["time/total_timesteps"] for row in log.rows if "time/fps" in row] == [4, 8]
    best = type(model).load(tmp_path / "best_model")
    assert best.num_timesteps == 2 + 2 * np.argmax(np.ravel(evaluation.evaluations_results))
    assert type(model).load(tmp_path / "rl_model_4_steps").num_timesteps == 4
    assert (tmp_path / "rl_model_replay_buffer_4_steps.pkl").exists() == (name in REPLAY_AGENTS)


@parametrize_families
def test_sb3_callbacks_stop_training(name):
    def make_eval_callback(**options):
        return callbacks.EvalCallback(make_env(name), n_eval_episodes=1, eval_freq=2, verbose=0, **options)

    on_reward = make_eval_callback(callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(-np.inf))
    assert make_model(name).learn(100, on_reward).num_timesteps == 2
    on_plateau = make_eval_callback(callback_after_eval=callbacks.StopTrainingOnNoModelImprovement(0, min_evals=2))
    assert make_model(name).learn(100, on_plateau).num_timesteps in range(6, 100, 2)
    # Fitted Q-iteration runs no episodes.
    if name != "FittedQIteration":
        assert make_model(name).learn(100, callbacks.StopTrainingOnMaxEpisodes(2)).num_timesteps == 2 * EPISODE_LENGTH


@pytest.mark.parametrize("name", ["Rainbow", "QTOpt"])
def test_sb3_callbacks_save_and_synchronize_vec_normalize(name, tmp_path):
    model, eval_env = make_model(name, VecNormalize(make_env(name))), VecNormalize(make_env(name), training=False)
    evaluation = callbacks.EvalCallback(eval_env, n_eval_episodes=1, eval_freq=8, verbose=0)
    model.learn(8, [evaluation, callbacks.CheckpointCallback(8, tmp_path, save_vecnormalize=True)])
    for other in (eval_env, VecNormalize.load(tmp_path / "rl_model_vecnormalize_8_steps.pkl", make_env(name))):
        assert other.obs_rms.mean.tolist() == model.env.obs_rms.mean.tolist()


@parametrize_families
def test_tensorboard_creates_one_directory_per_run(name, tmp_path):
    model = make_model(name, tensorboard_log=str(tmp_path))
    for should_reset in (True, False, True):
        train_model(model, log_interval=1, reset_num_timesteps=should_reset)
    assert sorted(directory.name for directory in tmp_path.iterdir()) == [f"{name}_1", f"{name}_2"]
    events = EventAccumulator(str(tmp_path / f"{name}_1")).Reload()
    key = "train/td_error" if name == "TabularQLearning" else "train/loss"
    assert max(event.step for event in events.Scalars(key)) == 2 * model.num_timesteps
    assert "rollout/ep_rew_mean" in events.Tags()["scalars"] or name == "FittedQIteration"


class NormAndDropout(FlattenExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space)
        self.norm, self.dropout = th.nn.BatchNorm1d(2), th.nn.Dropout(0.5)

    def forward(self, observations):
        return self.dropout(self.norm(observations))


@pytest.mark.parametrize("name", [*REPLAY_AGENTS, "FittedQIteration"])
def test_training_mode_is_enabled_only_during_updates(name):
    model = make_model(name, policy_kwargs={"features_extractor_class": NormAndDropout, "net_arch": [8]})
    norms = [network.features_extractor.norm for network in (model.policy.q_net, model.policy.q_net_target)]
    if name in REPLAY_AGENTS:
        model.learn(4)
        assert [norm.num_batches_tracked for norm in norms] == [0, 0]
    train_model(model)
    assert norms[0].num_batches_tracked >= model._n_updates > 0
    before = flatten_weights(model.policy)
    model.policy.set_training_mode(True)
    assert norms[0].training
    assert get_predictions(model) == get_predictions(model)
    model.policy.set_training_mode(True)
    model.predict(OBSERVATIONS)
    assert flatten_weights(model.policy).equal(before)
    assert not norms[1].training
