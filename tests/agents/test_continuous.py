import gymnasium as gym
import numpy as np
import pytest
import torch as th
from allpairspy import AllPairs
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from torch.testing import assert_close

from sb3_qext import CEMDQN, NAF, ContinuousDQN, QTOpt, recipe
from sb3_qext.learning.update import Update
from sb3_qext.networks.continuous import VALUE_GAIN
from sb3_qext.tensors import Batch
from tests.agents.test_combinations import SMALL_EXTRACTOR_OPTIONS
from tests.agents.test_sb3_equivalence import get_defaults
from tests.tasks import POLICY_BY_OBSERVATION_KIND, Counter, flatten_weights, reload_model, save_to_memory

MAXIMIZERS = ["quadratic", "cem", "cma", "gradient", "random"]
SMALL_OPTIONS = {"learning_starts": 8, "batch_size": 4, "buffer_size": 60, "seed": 0}
SMALL_NETWORK = {"net_arch": [16]}


class ActionCheckingEnv(Counter):
    def __init__(self, space=None, **kwargs):
        super().__init__(**kwargs)
        self.action_space = space or spaces.Box(-1, 3, (2,))

    def step(self, action):
        assert np.asarray(action) in self.action_space
        return super().step(action)


class TwoStepEnv(gym.Env):
    """Two steps, each paying 1 less the squared distance from its own best action. The first is often truncated."""

    OPTIMAL_ACTIONS = np.array([[11.5], [10.5]], np.float32)
    observation_space = spaces.Discrete(2)
    action_space = spaces.Box(10, 12, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        reward, was_last = 1 - float(np.square(action - self.OPTIMAL_ACTIONS[self.state]).sum()), self.state == 1
        self.state = 1
        return 1, reward, was_last, not was_last and self.np_random.random() < 0.5, {}


@pytest.mark.parametrize(
    "overrides",
    [{"maximizer": name} for name in MAXIMIZERS]
    + [{"maximizer": "quadratic", "double": True, "prioritized": True}, {"clipped_double": True}],
    ids=str,
)
def test_maximizer_converges_to_optimal_q_values(overrides):
    options = {"learning_starts": 100, "batch_size": 32, "tau": 0.1, "exploration_noise": 0.8, "n_steps": 1}
    options |= {"gamma": 0.5, "lagged_update_interval": 20, "policy_kwargs": {"net_arch": [32]}, "seed": 0}
    options |= {"learning_rate": 3e-2, "final_learning_rate": 0.0}
    if overrides.get("maximizer") in ("cma", "gradient"):
        options["maximizer_kwargs"] = {"n_rounds": 2}
    step_count = {"quadratic": 220, "gradient": 400}.get(overrides.get("maximizer"), 350)
    model = ContinuousDQN("MlpPolicy", TwoStepEnv(), **options, **overrides).learn(step_count)
    actions = np.array([[10.25], [11.0], [11.75]])
    for candidate in (model, reload_model(model)):
        assert candidate.predict(np.arange(2), deterministic=True)[0] == pytest.approx(
            TwoStepEnv.OPTIMAL_ACTIONS, abs=0.2
        )
        for state, future_return in ((0, 0.5), (1, 0.0)):
            expected = 1 - np.square(actions - TwoStepEnv.OPTIMAL_ACTIONS[state])[:, 0] + future_return
            assert candidate.q_values(state, actions) == pytest.approx(expected, abs=0.06)


def set_quadratic(network, value, peak):
    """Q(a) = value - ½ (a - peak)² in every state."""
    network.q_net[-1].weight.data.zero_()
    network.q_net[-1].bias.data = th.tensor([value / VALUE_GAIN, peak / np.sqrt(1 - peak**2), 0.0], dtype=th.float32)


@pytest.mark.parametrize(
    ("overrides", "next_value"),
    [({}, 10), ({"double": True}, 10 - 0.5), ({"clipped_double": True}, 10.1 - 0.125)],
    ids=str,
)
def test_targets_match_analytic_values(overrides, next_value):
    model = NAF("MlpPolicy", ActionCheckingEnv(spaces.Box(-1, 1, (1,))), **overrides)
    for network, value, peak in zip(model._get_networks(), (99, 10, 10.1), (-0.5, 0.5, 0.0), strict=False):
        set_quadratic(network, value, peak)
    batch = Batch(th.zeros(2, 1), th.zeros(2, 1), th.ones(2), th.tensor([0.9, 0.0]), th.zeros(2, 1))
    targets = model._get_learner().update(batch, model._randomness).targets
    assert targets.flatten().tolist() == pytest.approx([1 + 0.9 * next_value, 1])


def test_lagged_network_copies_target_at_interval():
    model = QTOpt(
        "MlpPolicy", ActionCheckingEnv(), lagged_update_interval=5, learning_rate_steps=100, **SMALL_OPTIONS
    ).learn(8 + 5)
    expected = flatten_weights(model.q_net_target.q_net)
    model.train(4, 4)
    assert flatten_weights(reload_model(model).policy.q_net_lagged.q_net).equal(expected)
    assert not flatten_weights(model.q_net_target.q_net).equal(expected)


@pytest.mark.parametrize("maximizer", MAXIMIZERS[1:])
def test_features_are_computed_once_for_all_candidates(maximizer):
    model, batch_sizes = (
        ContinuousDQN("CnnPolicy", ActionCheckingEnv(kind="image"), maximizer=maximizer, **SMALL_OPTIONS),
        [],
    )
    model.q_net.features_extractor.register_forward_hook(lambda _, inputs, result: batch_sizes.append(len(result)))
    model.predict(np.zeros((5, 36, 36, 1), np.uint8), deterministic=True)
    assert batch_sizes == [5]


AXES = {
    "maximizer": MAXIMIZERS,
    "kind": list(POLICY_BY_OBSERVATION_KIND),
    "prioritized": [False, True, "rank"],
    "noise": [None, NormalActionNoise, OrnsteinUhlenbeckActionNoise],
    "double": [False, True],
    "clipped_double": [False, True],
    "n_steps": [1, 3],
    "tau": [1.0, 0.1],
    "n_envs": [1, 2],
}


@pytest.mark.parametrize("values", list(AllPairs(list(AXES.values()))), ids=lambda values: "-".join(map(str, values)))
def test_option_combination_trains_saves_and_loads(values, tmp_path):
    overrides = dict(zip(AXES, values, strict=True))
    kind, noise = overrides.pop("kind"), overrides.pop("noise")
    env = make_vec_env(ActionCheckingEnv, overrides.pop("n_envs"), env_kwargs={"kind": kind, "limit": 5})
    model = ContinuousDQN(
        POLICY_BY_OBSERVATION_KIND[kind],
        env,
        action_noise=noise and noise(np.zeros(2), np.ones(2)),
        policy_kwargs=SMALL_NETWORK | {"features_extractor_kwargs": SMALL_EXTRACTOR_OPTIONS.get(kind, {})},
        **SMALL_OPTIONS,
        **overrides,
    )
    untrained = flatten_weights(model.q_net.q_net)
    model.learn(14)
    assert not flatten_weights(model.q_net.q_net).equal(untrained)

    loaded, observations = reload_model(model, env=env), env.reset()
    actions = model.predict(observations, deterministic=True)[0]
    model.policy.save(tmp_path / "policy")
    for other_model in (loaded, type(model.policy).load(tmp_path / "policy")):
        assert np.array_equal(other_model.predict(observations, deterministic=True)[0], actions)
    assert np.array_equal(loaded.q_values(observations, actions), model.q_values(observations, actions))
    loaded.load_replay_buffer(save_to_memory(model.save_replay_buffer))
    assert loaded.learn(2, reset_num_timesteps=False)._n_updates == model._n_updates + 2


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([0.1, -7e6, 5]), np.float32([0.3, 1e-3, 5])),
        spaces.Box(-0.1, 0.7, (2, 3), np.float64),
        spaces.Box(0.1, 0.7, ()),
        spaces.Box(-2, 5, (2,), np.int32),
    ],
    ids=str,
)
@pytest.mark.parametrize("agent", [NAF, CEMDQN])
def test_predict_returns_actions_within_bounds(agent, space):
    options = SMALL_OPTIONS | {"exploration_noise": 5, "exploration_final_eps": 0.2, "train_freq": 10}
    model = agent("MlpPolicy", ActionCheckingEnv(space), policy_kwargs=SMALL_NETWORK, **options).learn(30)
    assert np.abs(model.replay_buffer.actions).max() == 1
    for deterministic in (False, True):
        assert model.predict([1.0], deterministic=deterministic)[0] in space
        batch = model.predict(np.arange(20.0)[:, None], deterministic=deterministic)[0]
        assert all(np.asarray(action) in space for action in batch)
    assert model.q_values([1.0], batch[0]).shape == ()
    assert model.q_values(np.ones((20, 1)), batch) == pytest.approx(model.q_values([1.0], batch), abs=1e-5)


@pytest.mark.parametrize("n_envs", [1, 3])
def test_action_noise_matches_env_count_after_load(n_envs):
    model = NAF(
        "MlpPolicy",
        make_vec_env(ActionCheckingEnv, 2),
        action_noise=NormalActionNoise(np.zeros(2), np.ones(2)),
        **SMALL_OPTIONS,
    )
    loaded = reload_model(model.learn(4), env=make_vec_env(ActionCheckingEnv, n_envs)).learn(12)
    assert loaded.action_noise().shape == (n_envs, 2)


def test_action_noise_replaces_gaussian_noise():
    options = SMALL_OPTIONS | {"learning_starts": 0, "normalize_observations": False}
    model = NAF(
        "MlpPolicy",
        ActionCheckingEnv(limit=1),
        0.0,
        action_noise=NormalActionNoise(np.full(2, 0.01), np.zeros(2)),
        **options,
    )
    greedy = model.policy.scale_action(model.predict([0.0], deterministic=True)[0])
    assert model.learn(3).replay_buffer.actions[2, 0] == pytest.approx(greedy + 0.01, abs=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": ActionCheckingEnv(spaces.Box(-np.inf, 1, (1,)))}, "unbounded"),
        ({"env": ActionCheckingEnv(spaces.Box(0, np.finfo(np.float32).max, (1,)))}, "unbounded"),
        ({"env": "CartPole-v1"}, "`DQN` takes discrete"),
        ({"maximizer": "newton"}, "'cma'"),
        ({"maximizer_kwargs": {"samples": 3}}, "n_samples"),
        ({"maximizer_kwargs": {"n_rounds": 0}}, "at least 1"),
        ({"maximizer_kwargs": {"n_samples": 4, "n_elites": 5}}, "must not exceed"),
        ({"maximizer": "quadratic", "maximizer_kwargs": {"n_samples": 4}}, "needs no search"),
        ({"action_noise": 0.1}, "exploration_noise"),
        ({"action_noise": NormalActionNoise(np.zeros(3), np.ones(3))}, "3 dimensions"),
        ({"policy_kwargs": {"net_arch": []}}, "hidden layer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_constructor_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        ContinuousDQN(**{"policy": "MlpPolicy", "env": ActionCheckingEnv()} | arguments)


def test_load_accepts_new_maximizer_and_rejects_new_network():
    model = CEMDQN("MlpPolicy", ActionCheckingEnv())
    assert type(reload_model(model, maximizer="cma").q_net.maximizer).__name__ == "CovarianceMatrixAdaptation"
    with pytest.raises(ValueError, match="defines the saved network"):
        reload_model(model, maximizer="quadratic")
    with pytest.raises(ValueError, match="2 observations and 3 actions"):
        model.q_values(np.zeros((2, 1)), np.zeros((3, 2)))


@pytest.mark.parametrize(("name", "agent"), [("continuous_control", CEMDQN), ("naf", NAF)])
def test_recipe_equals_constructor_defaults(name, agent):
    arguments = recipe(name)
    assert arguments.pop("policy_kwargs")["net_arch"] == agent("MlpPolicy", ActionCheckingEnv()).q_net.net_arch
    assert arguments.items() <= get_defaults(agent).items()


@pytest.mark.slow
def test_compiled_update_equals_eager_update(monkeypatch):
    def make_model(compile_mode):
        policy_kwargs = {"net_arch": [8], "optimizer_class": th.optim.SGD}
        return QTOpt(
            "MlpPolicy",
            ActionCheckingEnv(limit=5),
            1e-3,
            compile=compile_mode,
            policy_kwargs=policy_kwargs,
            **SMALL_OPTIONS,
        )

    eager = make_model(False).learn(30)
    compiled = make_model(True).learn(30, callback=lambda *_: monkeypatch.setattr(Update, "forward", None) or True)
    assert_close(flatten_weights(compiled.policy), flatten_weights(eager.policy), rtol=1e-4, atol=1e-4)
