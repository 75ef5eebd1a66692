"""Steps a VecEnv so that the results share no memory with it, since an env or a wrapper may reuse its arrays."""

import copy
from collections.abc import Callable
from functools import partial

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from stable_baselines3.common.vec_env.util import dict_to_obs

from sb3_qext.tensors import copy_arrays

type StepFunction = Callable[[np.ndarray], VecEnvStepReturn]


def make_step_function(env: VecEnv, *, copy_infos: bool = False, is_optimized: bool = True) -> StepFunction:
    """Return a function with the results of ``env.step``, which later steps do not overwrite.

    The sub-envs must have step guards, which copy the last observation of an episode.

    :param copy_infos: The caller keeps the infos after the next step.
    :param is_optimized: False calls ``env.step`` for a plain ``DummyVecEnv`` too.
    """
    if is_optimized and type(env) is DummyVecEnv and "step" not in vars(env) and "step_wait" not in vars(env):
        return partial(_step_dummy_vec_env, env)
    return partial(_step_and_copy, env, copy_infos)


def _step_and_copy(env: VecEnv, copy_infos: bool, actions: np.ndarray) -> VecEnvStepReturn:
    observations, rewards, dones, infos = env.step(actions.copy())
    rewards, dones = np.array(rewards), np.array(dones, bool).ravel()
    if rewards.size != env.num_envs:
        raise ValueError(
            f"Expected one reward for each of {env.num_envs} env(s), got `rewards` of shape {rewards.shape}. "
            "Reduce each env's reward to a scalar."
        )
    return copy_arrays(observations), rewards.ravel(), dones, copy.deepcopy(infos) if copy_infos else infos


def _step_dummy_vec_env(env: DummyVecEnv, actions: np.ndarray) -> VecEnvStepReturn:
    """``DummyVecEnv.step`` without most of its ``deepcopy`` calls, which take as long as a simple env's own step."""
    env.actions = actions
    # SB3 stores an observation that is not a dict or a tuple under the key None.
    observations = env.buf_obs.get(None)  # type: ignore[call-overload]
    rewards, dones, infos = env.buf_rews, env.buf_dones, []
    for index, sub_env in enumerate(env.envs):
        observation, rewards[index], terminated, truncated, info = sub_env.step(actions[index])
        dones[index] = done = terminated or truncated
        # The env may reuse the objects that it returned. The step guard has copied those of an episode's last step.
        if not done:
            info = copy.deepcopy(info) if info else {}
        env.buf_infos[index] = info
        info["TimeLimit.truncated"] = truncated and not terminated
        if done:
            info["terminal_observation"] = observation
            observation, env.reset_infos[index] = sub_env.reset()
        if observations is None:
            env._save_obs(index, observation)
        else:
            observations[index] = observation
        infos.append(info)
    if observations is not None:
        return observations.copy(), rewards.copy(), dones.copy(), infos
    entries = {key: array.copy() for key, array in env.buf_obs.items()}
    return dict_to_obs(env.observation_space, entries), rewards.copy(), dones.copy(), infos
