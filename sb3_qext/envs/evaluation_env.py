"""Finds the env of a running ``evaluate_policy``. This is the only module that inspects the call stack.

SB3's ``evaluate_policy``, and so ``EvalCallback``, passes neither action masks nor its env to ``predict``, and has no
hook that precedes the first action. The alternative, patching it, would be a global side effect and would miss a
function that was imported by name. Only a model with action masks from its env, or trained under ``VecNormalize``,
calls this.
"""

import inspect

from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv


def find_evaluation_env(observation: object, *, require_same_observation: bool = False) -> VecEnv | None:
    """Return the env of the ``evaluate_policy`` call that is requesting an action, if there is one.

    :param require_same_observation: Return None if a wrapper of the model has transformed the observation.
    """
    callee = inspect.currentframe()
    while callee is not None and (frame := callee.f_back) is not None:
        if frame.f_code is evaluate_policy.__code__:
            # An opponent that predicts inside `env.step`, or a callback, requests an action for another state.
            is_caller = callee.f_code.co_name == "predict" and not require_same_observation
            is_caller = is_caller or frame.f_locals.get("observations") is observation
            return frame.f_locals["env"] if is_caller else None
        callee = frame
    return None
