"""Masks that `predict` is not given: the evaluation env's, the observation's and the info's."""

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TimeLimit, TransformObservation
from stable_baselines3.common.buffers import DictReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack, VecNormalize

from sb3_qext import DQN, BiasProbe, QPolicy
from sb3_qext.envs.observation_masks import ActionMaskFromInfo, ObservationMask
from tests.agents.test_masks import RingEnv, make_ring_env
from tests.tasks import reload_model, save_to_memory

pytestmark = pytest.mark.filterwarnings("error:This model learned with action masks")
SMALL_MODEL_OPTIONS = {
    "learning_starts": 8,
    "batch_size": 4,
    "buffer_size": 100,
    "seed": 0,
    "policy_kwargs": {"net_arch": [8]},
}
MASK_SPACE = spaces.Box(0, 1, (3,), np.int8)


def prefer_last_action(model):
    """Action 2 is illegal in state 2, where `RingEnv.step` asserts."""
    with th.no_grad():
        model.q_net.q_net[-1].bias[2] = 1000
    return model


@pytest.mark.parametrize(
    ("vectorize", "deterministic"), [(DummyVecEnv, False), (lambda env_fns: SubprocVecEnv(env_fns, "fork"), True)]
)
def test_evaluate_policy_selects_best_legal_action(vectorize, deterministic, tmp_path):
    model = reload_model(prefer_last_action(DQN("MlpPolicy", make_ring_env(), **SMALL_MODEL_OPTIONS).learn(12)))
    model.policy.save(tmp_path / "policy")
    env = vectorize([lambda: TimeLimit(RingEnv(), 3)] * 3)
    for predictor in (model, model.policy, QPolicy.load(tmp_path / "policy")):
        returns, _ = evaluate_policy(predictor, env, 6, deterministic, return_episode_rewards=True, warn=False)
        if deterministic:
            assert set(returns) == {2 + 2 + model.q_values(2)[:2].argmax()}
    env.close()


def test_eval_callback_and_untrained_model_use_masks():
    model = prefer_last_action(DQN("MlpPolicy", make_ring_env(), **SMALL_MODEL_OPTIONS))
    assert evaluate_policy(model, TimeLimit(RingEnv(), 3), warn=False)[0] >= 4
    callback = EvalCallback(make_vec_env(lambda: TimeLimit(RingEnv(), 3), 2), eval_freq=6, verbose=0)
    model.learn(12, callback)
    assert callback.best_mean_reward >= 4


def test_opponent_inside_env_does_not_get_evaluation_masks():
    model = DQN("MlpPolicy", make_ring_env())
    env = gym.wrappers.TransformReward(make_ring_env(), lambda _: float(model.predict(0, deterministic=True)[0]))
    with pytest.warns(UserWarning, match="learned with action masks"):
        evaluate_policy(model, env, 1, warn=False)


class RingEnvWithoutMaskMethod(gym.Env):
    """`RingEnv` with its mask in the observation and the info. It counts illegal actions."""

    observation_space = spaces.Dict(observation=spaces.Box(0, 2, (1,)), action_mask=MASK_SPACE)
    action_space = spaces.Discrete(3)
    illegal_count = 0

    def get_results(self):
        mask = RingEnv.LEGAL[self.state].astype(np.int8)
        return {"observation": np.float32([self.state]), "action_mask": mask}, {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.step_count = int(self.np_random.integers(3)), 0
        return self.get_results()

    def step(self, action):
        self.illegal_count += action == self.state
        self.state, self.step_count = (self.state + 1) % 3, self.step_count + 1
        observation, info = self.get_results()
        return observation, float(action), False, self.step_count == 3, info


def nest_observation(env):
    return TransformObservation(env, lambda observation: (observation,), spaces.Tuple([env.observation_space]))


class CustomBuffer(DictReplayBuffer):
    pass


WRAPPERS = {
    "plain": lambda env: env,
    "nested": nest_observation,
    "normalized": lambda env: VecNormalize(DummyVecEnv([lambda: env])),
    "vec_frame_stack": lambda env: VecFrameStack(DummyVecEnv([lambda: env]), 2),
    "frame_stack": lambda env: FrameStackObservation(env, 2),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_observation_mask_applies_to_training_targets_and_evaluation(wrapper):
    env = RingEnvWithoutMaskMethod()
    model = DQN("MultiInputPolicy", WRAPPERS[wrapper](env), noisy=True, double=True, **SMALL_MODEL_OPTIONS).learn(24)
    evaluate_policy(reload_model(model), model.get_env(), 3, deterministic=False, warn=False)
    assert env.illegal_count == 0
    batch, _ = model._make_batch_source().sample_batch(64)
    assert batch.masks.gather(1, batch.actions).all()
    assert (batch.masks.sum(dim=1) == 2).all()
    assert batch.next_masks.equal(batch.masks.roll(1, dims=1))


def test_observation_mask_gives_optimal_values_with_custom_buffer():
    options = {"train_freq": 1, "target_update_interval": 15, "exploration_final_eps": 1, "final_learning_rate": 0}
    options |= SMALL_MODEL_OPTIONS | {
        "batch_size": 32,
        "replay_buffer_class": CustomBuffer,
        "policy_kwargs": {"net_arch": [32]},
    }
    env = RingEnvWithoutMaskMethod()
    model = DQN("MultiInputPolicy", env, 0.03, gamma=0.5, **options).learn(300)
    observations = {"observation": np.arange(3.0)[:, None], "action_mask": RingEnv.LEGAL}
    assert model.q_values(observations)[RingEnv.LEGAL] == pytest.approx(RingEnv.Q_STAR[RingEnv.LEGAL], abs=0.05)
    prefer_last_action(model)
    for predictor in (model, model.policy):
        assert predictor.predict(observations, deterministic=True)[0].tolist() == [2, 2, 1]
        assert predictor.predict({"observation": [2.0], "action_mask": [1, 1, 0]}, deterministic=True)[0] == 1
    BiasProbe(probe_env := RingEnvWithoutMaskMethod(), 2).measure(model)
    assert env.illegal_count == probe_env.illegal_count == 0


def test_observation_mask_is_ignored_by_sb3_and_unmasked_models():
    models = [
        DQN.load(save_to_memory(sb3.DQN("MultiInputPolicy", RingEnvWithoutMaskMethod(), buffer_size=1).save)),
        DQN("MultiInputPolicy", RingEnvWithoutMaskMethod(), use_masking=False),
        DQN("MultiInputPolicy", RingEnvWithoutMaskMethod(), action_mask_key=None),
    ]
    observation = {"observation": [2.0], "action_mask": [1, 1, 0]}
    assert [prefer_last_action(model).predict(observation, deterministic=True)[0] for model in models] == [2] * 3


def test_mask_of_wrong_size_warns_or_raises():
    env = RingEnvWithoutMaskMethod()
    env.action_space = spaces.Discrete(2)
    with pytest.warns(UserWarning, match="Expected one mask of 2 flags"):
        assert DQN("MultiInputPolicy", env).action_mask_key is None
    with pytest.raises(ValueError, match="`action_mask_key='legal'` must name an entry"):
        DQN("MultiInputPolicy", env, action_mask_key="legal")


def test_tuple_masks_are_concatenated_and_empty_dimension_is_unmasked():
    space = spaces.Dict({"action_mask/0": spaces.MultiBinary(2), "action_mask/1": MASK_SPACE})
    mask = ObservationMask(space, spaces.MultiDiscrete([2, 3]), "action_mask")
    observation = {"action_mask/0": [0, 0], "action_mask/1": [0, 1, 0]}
    assert mask.read(observation).tolist() == [[True, True, False, True, False]]


def test_info_mask_requires_wrapper():
    def count_illegal_actions(wrap):
        env = RingEnvWithoutMaskMethod()
        model = DQN("MultiInputPolicy", wrap(env), action_mask_key=None, **SMALL_MODEL_OPTIONS).learn(40)
        evaluate_policy(prefer_last_action(model), wrap(env), 2, warn=False)
        return env.illegal_count

    assert count_illegal_actions(ActionMaskFromInfo) == 0 < count_illegal_actions(lambda env: env)
    with pytest.raises(ValueError, match=r"Expected the action mask in `info\['legal'\]`"):
        ActionMaskFromInfo(RingEnvWithoutMaskMethod(), "legal").reset()
