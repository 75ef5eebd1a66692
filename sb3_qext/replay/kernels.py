"""The per-sample arithmetic of n-step and prioritized replay, for which NumPy's call overhead would dominate.

The kernels are plain loops, which Numba compiles much faster than array expressions.
"""

import numpy as np

from sb3_qext.replay.jit import compile_kernel


@compile_kernel
def gather_windows(
    rewards: np.ndarray, continues: np.ndarray, indices: np.ndarray, window_rewards: np.ndarray, last_steps: np.ndarray
) -> None:
    """Advance each flat index in place to the end of its window in ``rewards`` and ``continues``, ``[rows, envs]``.

    Fill ``window_rewards``, ``[batch, n_steps]``, and ``last_steps``, the window lengths minus 1.
    """
    n_rows, n_envs = rewards.shape
    for sample in range(len(indices)):
        first_row, env_index = indices[sample] // n_envs, indices[sample] % n_envs
        for step in range(window_rewards.shape[1]):
            row = (first_row + step) % n_rows
            window_rewards[sample, step] = rewards[row, env_index]
            last_steps[sample], indices[sample] = step, row * n_envs + env_index
            if not continues[row, env_index]:
                break


@compile_kernel
def stratify_uniforms(uniforms: np.ndarray) -> None:
    """Map the i-th of n uniform samples in place to the interval from i / n to (i + 1) / n."""
    for index, uniform in enumerate(uniforms):
        uniforms[index] = (index + uniform) / len(uniforms)


@compile_kernel
def fill_importance_weights(weights: np.ndarray, masses: np.ndarray, beta: float) -> None:
    """Normalize by the batch's largest weight. With the buffer's, one tiny priority would shrink every gradient."""
    min_mass = np.inf
    for mass in masses:
        min_mass = mass if mass < min_mass else min_mass
    for index, mass in enumerate(masses):
        weights[index] = (min_mass / mass) ** beta


@compile_kernel
def assign_priorities(
    priorities: np.ndarray, indices: np.ndarray, errors: np.ndarray, epsilon: float, n_transitions: int
) -> float:
    """Convert ``errors`` to priorities in place, write them to ``priorities[indices]``, and return their maximum."""
    max_priority = 0.0
    for sample, index in enumerate(indices):
        if not 0 <= index < n_transitions:
            raise ValueError("`indices` must be those that `draw` returned, from 0 to `n_transitions - 1`.")
        if not np.isfinite(errors[sample]):
            raise ValueError("A value of `errors` is NaN or infinite; no priority was changed.")
    for sample, index in enumerate(indices):
        priorities[index] = errors[sample] = abs(errors[sample]) + epsilon
        max_priority = max(max_priority, priorities[index])
    return max_priority
