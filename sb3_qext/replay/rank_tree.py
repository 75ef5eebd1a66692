"""Indices sorted by descending priority, with exact ranks in logarithmic time.

A treap (Seidel and Aragon 1996) whose nodes store the size of their subtree. Node ``index + 1`` is a row of ``links``.
Row 0 is the null node: its size stays zero and its left link holds the root.
"""

import numpy as np

from sb3_qext.replay.jit import compile_kernel

LEFT, RIGHT, SIZE, HEAP_KEY = range(4)


def make_tree(capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Return ``links`` and the priority of each node."""
    return np.zeros((capacity + 1, 4), np.int32), np.zeros(capacity + 1)


@compile_kernel
def set_priorities(links: np.ndarray, keys: np.ndarray, indices: np.ndarray, priorities: np.ndarray) -> None:
    """Reinsert each index with its new priority. If an index is repeated, its last priority is used."""
    for sample in range(len(indices)):
        node = indices[sample] + 1
        if links[node, SIZE] > 0:
            _remove_node(links, keys, node)
        keys[node] = priorities[sample]
        _insert_node(links, keys, node)


@compile_kernel
def find_indices(links: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return the indices with these ranks; rank 0 has the highest priority, and ties go to the lower index."""
    indices = np.empty(len(ranks), np.int64)
    for sample in range(len(ranks)):
        node, rank = links[0, LEFT], ranks[sample]
        while rank != links[links[node, LEFT], SIZE]:
            left_size = links[links[node, LEFT], SIZE]
            if rank < left_size:
                node = links[node, LEFT]
            else:
                node, rank = links[node, RIGHT], rank - left_size - 1
        indices[sample] = node - 1
    return indices


@compile_kernel
def _select_child_side(keys: np.ndarray, node: int, other: int) -> int:
    """Return the side of ``other`` on which ``node`` belongs."""
    return LEFT if keys[node] > keys[other] or (keys[node] == keys[other] and node < other) else RIGHT


@compile_kernel
def _compute_heap_key(node: int) -> int:
    """Return a hash, which keeps the tree balanced without any random state."""
    hashed = np.uint64(node) * np.uint64(0x9E3779B97F4A7C15)
    hashed = (hashed ^ (hashed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return int(hashed >> np.uint64(33))


@compile_kernel
def _insert_node(links: np.ndarray, keys: np.ndarray, node: int) -> None:
    links[node, HEAP_KEY] = _compute_heap_key(node)
    parent, side, child = 0, LEFT, links[0, LEFT]
    while child and links[child, HEAP_KEY] > links[node, HEAP_KEY]:
        links[child, SIZE] += 1
        parent, side = child, _select_child_side(keys, node, child)
        child = links[parent, side]
    links[parent, side] = node
    links[node, SIZE] = links[child, SIZE] + 1

    # The displaced subtree is split into the nodes that precede `node` and those that follow it.
    left_count, other = 0, child
    while other:
        if _select_child_side(keys, node, other) == RIGHT:
            left_count += links[links[other, LEFT], SIZE] + 1
        other = links[other, _select_child_side(keys, node, other)]
    right_count = links[child, SIZE] - left_count
    left_tail, left_tail_side, right_tail, right_tail_side = node, LEFT, node, RIGHT
    while child:
        if _select_child_side(keys, node, child) == RIGHT:
            links[left_tail, left_tail_side], links[child, SIZE] = child, left_count
            left_count -= links[links[child, LEFT], SIZE] + 1
            left_tail, left_tail_side, child = child, RIGHT, links[child, RIGHT]
        else:
            links[right_tail, right_tail_side], links[child, SIZE] = child, right_count
            right_count -= links[links[child, RIGHT], SIZE] + 1
            right_tail, right_tail_side, child = child, LEFT, links[child, LEFT]
    links[left_tail, left_tail_side] = links[right_tail, right_tail_side] = 0


@compile_kernel
def _remove_node(links: np.ndarray, keys: np.ndarray, node: int) -> None:
    parent, side = 0, LEFT
    while links[parent, side] != node:
        parent = links[parent, side]
        links[parent, SIZE] -= 1
        side = _select_child_side(keys, node, parent)

    # The node is replaced by the merge of its two subtrees.
    left, right = links[node, LEFT], links[node, RIGHT]
    while left and right:
        size = links[left, SIZE] + links[right, SIZE]
        if links[left, HEAP_KEY] > links[right, HEAP_KEY]:
            links[parent, side] = left
            parent, side, left = left, RIGHT, links[left, RIGHT]
        else:
            links[parent, side] = right
            parent, side, right = right, LEFT, links[right, LEFT]
        links[parent, SIZE] = size
    links[parent, side] = left if left else right
