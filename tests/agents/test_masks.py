import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from sb3_contrib.common.envs import InvalidActionEnvMultiBinary, InvalidActionEnvMultiDiscrete
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from sb3_qext import DQN, BiasProbe, FittedQIteration, Rainbow, TabularQLearning
from sb3_qext.experiments.config.settings import EvalSettings
from sb3_qext.experiments.run.evaluation import Evaluator
from sb3_qext.learning.bootstrap import Greedy, Munchausen
from sb3_qext.learning.distributions import Categorical, Quantile, Scalar
from sb3_qext.learning.update import Update, UpdateOptions
from sb3_qext.tensors import Batch
from tests.agents.test_analytic_values import FAST_TRAINING_OPTIONS, SHORT_RUN_OPTIONS
from tests.learning.test_update import Table
from tests.tasks import reload_model, save_to_memory

T = th.tensor


class RingEnv(gym.Env):
    """A cycle of three states. The reward is the action's index, and the action with the state's index is illegal.

    So the best legal action of state 2 has a lower reward than the illegal one, and each state has a different mask.
    """

    observation_space = action_space = spaces.Discrete(3)
    LEGAL = ~np.eye(3, dtype=bool)
    # At γ = 0.5, the best rewards are 2, 2 and 1, so the state values are 26/7, 24/7 and 20/7.
    Q_STAR = np.arange(3) + 0.5 * np.array([[24], [20], [26]]) / 7

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(3))
        return self.state, {}

    def action_masks(self):
        return self.LEGAL[self.state]

    def step(self, action):
        assert self.LEGAL[self.state, action]
        self.state = (self.state + 1) % 3
        return self.state, float(action), False, False, {}


def make_ring_env():
    return TimeLimit(RingEnv(), 2)


@pytest.mark.parametrize("bootstrap", [Greedy(), Greedy(double=True), Munchausen(alpha=0.0)], ids=str)
@pytest.mark.parametrize("head", ["scalar", "categorical", "quantile"])
def test_target_excludes_illegal_action(head, bootstrap):
    values = T([[0, 0, 0], [1, 100, 3]])
    distribution, outputs = {
        "scalar": (Scalar(), values),
        "categorical": (Categorical(101, 0, 100), 50 * th.nn.functional.one_hot(values, 101)),
        "quantile": (Quantile(2), values[:, :, None] + T([-1, 1])),
    }[head]
    states, all_legal = th.zeros(2, dtype=th.long), th.ones(2, 3, dtype=th.bool)
    # The second sample is terminal, and allows nothing.
    next_masks = T([[True, False, True], [False, False, False]])
    batch = Batch(states, T([[0], [0]]), th.zeros(2), T([0.9, 0]), states + 1, None, all_legal, next_masks)
    result = Update(Table(outputs, distribution), Table(outputs, distribution), UpdateOptions(bootstrap))(batch, None)
    assert distribution.mean(result.targets).tolist() == pytest.approx([2.7, 0], abs=1e-4)
    assert result.grad_norm.isfinite()


@pytest.mark.parametrize(
    "options",
    [{"double": True, "dueling": True, "prioritized": True}, {"distribution": "implicit"}],
    ids=str,
)
def test_network_learns_optimal_values_of_legal_actions(options):
    model = DQN("MlpPolicy", make_ring_env(), **SHORT_RUN_OPTIONS | {"gamma": 0.5} | options)
    model.learn(500 if "distribution" in options else 250)
    assert model.q_values(np.arange(3))[RingEnv.LEGAL] == pytest.approx(RingEnv.Q_STAR[RingEnv.LEGAL], abs=0.03)


@pytest.mark.parametrize("double", [False, True])
def test_tabular_agent_learns_optimal_values_of_legal_actions(double):
    model = TabularQLearning("TabularPolicy", make_ring_env(), 0.5, 0.5, double=double, seed=0)
    # The illegal actions start with by far the highest values.
    model.q_table = 50.0 * ~RingEnv.LEGAL
    model.learn(2000)
    assert model.q_table[RingEnv.LEGAL] == pytest.approx(RingEnv.Q_STAR[RingEnv.LEGAL], abs=1e-3)
    assert (model.q_table[~RingEnv.LEGAL] == 50).all()
    assert reload_model(model).predict(np.arange(3), deterministic=True, action_masks=RingEnv.LEGAL)[0].tolist() == [
        2,
        2,
        1,
    ]


@pytest.mark.parametrize("vectorize", [DummyVecEnv, lambda env_fns: SubprocVecEnv(env_fns, "fork")])
def test_windows_have_masks_of_their_states_at_time_limits(vectorize):
    env = VecNormalize(vectorize([make_ring_env, make_ring_env]), norm_obs=False)
    model = Rainbow(
        "MlpPolicy",
        env,
        n_steps=3,
        buffer_size=60,
        learning_starts=40,
        batch_size=8,
        compile=False,
        policy_kwargs={"net_arch": [8]},
    )
    model.learn(44).learn(44)
    model.load_replay_buffer(save_to_memory(model.save_replay_buffer))
    env.close()
    batch = model.replay_buffer.gather(np.arange(60))
    assert model.replay_buffer.timeouts.any()
    np.testing.assert_array_equal(batch.masks, RingEnv.LEGAL[batch.observations[:, 0]])
    np.testing.assert_array_equal(batch.next_masks, RingEnv.LEGAL[batch.next_observations[:, 0]])


@pytest.mark.parametrize("agent", [DQN, Rainbow, TabularQLearning])
def test_predict_applies_masks_and_warns_without_them(agent):
    model = reload_model(agent("TabularPolicy" if agent is TabularQLearning else "MlpPolicy", make_ring_env()).learn(4))
    model.exploration_rate = 0.5
    one_hot_masks = np.eye(3, dtype=int)
    for deterministic in (False, True):
        for predictor in (model, model.policy):
            actions, _ = predictor.predict(
                np.zeros(30, int), None, None, deterministic, np.tile(one_hot_masks, (10, 1))
            )
            assert actions.tolist() == [0, 1, 2] * 10
            assert predictor.predict(0, deterministic=deterministic, action_masks=[0, 1, 0])[0] == 1
    with pytest.warns(UserWarning, match="learned with action masks"):
        model.predict(0)
    for invalid_masks, message in (
        ([1, 1], "flat array of 3 flags"),
        ([[1], [1, 1]], "flat array"),
        ([0, 0, 0], "allows no action"),
        ([0, 2, 1], "True or 1"),
    ):
        with pytest.raises(ValueError, match=message):
            model.predict(0, action_masks=invalid_masks)


@pytest.mark.parametrize("branching", [False, True])
@pytest.mark.parametrize(
    "make_env", [lambda: InvalidActionEnvMultiDiscrete([4, 5], 9, 3), lambda: InvalidActionEnvMultiBinary(4, 9, 3)]
)
def test_multi_dimensional_masks_of_sb3_contrib_envs(make_env, branching):
    class MaskChecker(gym.Wrapper):
        def step(self, action):
            sizes = getattr(self.action_space, "nvec", [2] * 4)
            assert np.array(self.env.action_masks())[np.cumsum(sizes) - sizes + action].all()
            return self.env.step(action)

    options = {"branching": branching, "munchausen": True, "exploration_final_eps": 0.3, "learning_starts": 20}
    model = DQN("MlpPolicy", MaskChecker(make_env()), **FAST_TRAINING_OPTIONS | options).learn(40)
    assert len(evaluate_policy(model, MaskChecker(make_env()), 3, warn=False, return_episode_rewards=True)[0]) == 3
    assert not model.replay_buffer.draw(32)[0].masks.all()


def test_action_masker_applies_unless_masking_is_disabled():
    def collect_actions(**options):
        env = ActionMasker(gym.make("Acrobot-v1"), lambda env: np.array([True, False, True]))
        return set(DQN("MlpPolicy", env, seed=0, **options).learn(108).replay_buffer.actions[:108].flat)

    assert collect_actions() == {0, 2}
    assert collect_actions(use_masking=False) == {0, 1, 2}


def test_evaluator_and_bias_probe_apply_masks():
    model = TabularQLearning("TabularPolicy", make_ring_env(), gamma=0.5)
    model.q_table = np.where(RingEnv.LEGAL, RingEnv.Q_STAR, 50)
    for epsilon, mean_reward in ((0.0, 5 / 3), (1.0, 1.0)):
        settings = EvalSettings(bias_episodes=0, epsilon=epsilon, max_episode_steps=300, n_envs=2)
        episodes = Evaluator(model, lambda for_scores: RingEnv(), settings).run_episodes(range(2))
        assert episodes[0].total_reward / 300 == pytest.approx(mean_reward, abs=0.1 * epsilon + 1e-9)
    for past_time_limit in (False, True):
        assert BiasProbe(make_ring_env(), 3, past_time_limit=past_time_limit).measure(model).bias == pytest.approx(
            0, abs=0.01
        )


def test_storage_without_mask_support_is_rejected():
    class CustomBuffer(ReplayBuffer):
        pass

    with pytest.raises(ValueError, match="which CustomBuffer cannot store"):
        DQN("MlpPolicy", make_ring_env(), replay_buffer_class=CustomBuffer).learn(4)
    with pytest.raises(ValueError, match="an offline dataset cannot store"):
        FittedQIteration("MlpPolicy", make_ring_env())

    env = ActionMasker(gym.make("CartPole-v1"), lambda env: np.ones(2, bool))
    masked, unmasked = DQN("MlpPolicy", env).learn(4), DQN("MlpPolicy", "CartPole-v1").learn(4)
    files = save_to_memory(unmasked.save_replay_buffer), save_to_memory(masked.save_replay_buffer)
    for model, file, message in zip((masked, unmasked), files, ("buffer have none", "now there are none"), strict=True):
        model.load_replay_buffer(file)
        with pytest.raises(ValueError, match=message):
            model.learn(4)
        model.replay_buffer.reset()
        model.learn(4)
