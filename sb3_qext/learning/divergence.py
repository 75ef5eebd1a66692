"""The error for an update whose loss, gradients or targets are not finite."""

import torch as th

from sb3_qext.backends.trees import Tree, get_leaves
from sb3_qext.tensors import Batch

MAX_SAFE_REWARD = 1e12


def make_divergence_error(symptom: str, batch: Batch) -> FloatingPointError:
    return FloatingPointError(
        f"Training stopped, with the weights of the last valid update: {symptom}. {_diagnose_cause(batch)}"
    )


def _diagnose_cause(batch: Batch) -> str:
    if not _is_finite(batch.rewards):
        return "The env returned a reward that is NaN or infinite; SB3's VecCheckNan finds the step."
    if not _is_finite((batch.observations, batch.next_observations)):
        return "The env returned an observation that is NaN or infinite; SB3's VecCheckNan finds the step."
    if (max_reward := float(batch.rewards.abs().max())) > MAX_SAFE_REWARD:
        return f"Rewards as large as {max_reward:.3g} overflow single precision: scale them down."
    return (
        "Rewards and observations are finite, so the values have probably diverged: lower `learning_rate`, set "
        "`max_grad_norm`, or raise `target_update_interval`. Check a custom features extractor too."
    )


def _is_finite(tree: Tree[th.Tensor]) -> bool:
    tensors: list[th.Tensor] = get_leaves(tree)
    return all(tensor.isfinite().all() for tensor in tensors)
