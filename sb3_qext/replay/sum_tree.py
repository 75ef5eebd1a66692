"""A binary tree of sums in one array: node ``i`` has children ``2i`` and ``2i + 1``, and the second half is leaves.

Nodes are unsigned, which avoids Numba's check for a negative index.
"""

import numpy as np

from sb3_qext.replay.jit import compile_kernel


def make_tree(capacity: int) -> np.ndarray:
    return np.zeros(2 << (capacity - 1).bit_length())


@compile_kernel
def set_masses(tree: np.ndarray, indices: np.ndarray, priorities: np.ndarray, alpha: float) -> None:
    """Set the mass of each index to ``priority ** alpha``. If an index is repeated, its last priority is used."""
    nodes = (indices + len(tree) // 2).astype(np.uint32)
    for sample in range(len(nodes)):
        tree[nodes[sample]] = priorities[sample] ** alpha
    # Level by level for the entire batch, so that its cache misses overlap.
    while len(nodes) > 0 and nodes[0] > 1:
        for sample in range(len(nodes)):
            node = nodes[sample] = nodes[sample] >> 1
            # The sum is recomputed, since adding a difference would accumulate rounding errors.
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@compile_kernel
def find_indices(tree: np.ndarray, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices at ``fractions`` of the total mass, and their masses. No returned mass is 0."""
    first_leaf = len(tree) // 2
    remaining = fractions * tree[1]
    nodes = np.ones(len(fractions), np.uint32)
    while len(nodes) > 0 and nodes[0] < first_leaf:
        for sample in range(len(nodes)):
            left = 2 * nodes[sample]
            is_right = (remaining[sample] >= tree[left]) & (tree[left + 1] > 0)
            remaining[sample] -= tree[left] * is_right
            nodes[sample] = left + is_right
    return nodes.astype(np.int64) - first_leaf, tree[nodes]
