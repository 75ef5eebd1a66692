import os
import traceback
import warnings

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_qext import DQN, ResumeCallback

SMALL_MODEL_OPTIONS = {
    "learning_starts": 20,
    "batch_size": 8,
    "buffer_size": 70,
    "policy_kwargs": {"net_arch": [8]},
    "seed": 0,
}


def make_small_dqn(env="CartPole-v1", policy="MlpPolicy", **kwargs):
    return DQN(policy, env, **SMALL_MODEL_OPTIONS | {"compile": False, "target_update_interval": 30} | kwargs)


class SimulatedCrashError(Exception):
    pass


class StepCallback(BaseCallback):
    """Calls ``action`` at one step. Without an action, it raises `SimulatedCrashError`."""

    def __init__(self, step, action=None):
        super().__init__()
        self.step, self.action = step, action

    def _on_step(self):
        if self.num_timesteps == self.step:
            if self.action is None:
                raise SimulatedCrashError
            self.action()
        return True


def make_short_run_dqn(env="CartPole-v1", **kwargs):
    """Return an agent that updates before and after the checkpoint of `run_until_crash`."""
    return make_small_dqn(env, **{"learning_starts": 8} | kwargs)


def run_until_crash(model, directory, *callbacks, **options):
    """Start a run of 24 steps that crashes at step 18, after its checkpoint at step 16."""
    with pytest.raises(SimulatedCrashError):
        model.learn(24, [*callbacks, ResumeCallback(directory, 16, **options), StepCallback(18)])


def get_parameter_bytes(model):
    """Return the values of the networks or tables, and of the optimizer."""
    return get_tensor_bytes(model.get_parameters())


def get_tensor_bytes(tree):
    tensors = [leaf for leaf in th.utils._pytree.tree_leaves(tree) if isinstance(leaf, th.Tensor)]
    return np.concatenate([[], *(tensor.double().flatten().numpy() for tensor in tensors)]).tobytes()


def run_in_fork(function):
    """Call ``function`` in a forked process, which needs no imports, and return the exit code."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child_pid = os.fork()
    if child_pid == 0:
        exit_code = 1
        try:
            exit_code = function() or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(exit_code)
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
