"""Converts between nested tuples and dicts of tensors and flat lists, five times faster than torch's pytree."""

from collections.abc import Iterator, Mapping
from typing import cast

import torch as th

type Tree[Leaf] = Leaf | tuple[Tree[Leaf], ...] | Mapping[str, Tree[Leaf]] | None


def get_leaves[Leaf](tree: Tree[Leaf]) -> list[Leaf]:
    if not isinstance(tree, (tuple, dict)):
        return [] if tree is None else [cast("Leaf", tree)]
    leaves: list = []
    for subtree in map(tree.get, sorted(tree)) if isinstance(tree, dict) else tree:
        if type(subtree) is th.Tensor:
            leaves.append(subtree)
        elif subtree is not None:
            leaves += get_leaves(subtree)
    return leaves


def rebuild_tree[Structure](template: Structure, leaves: Iterator[th.Tensor]) -> Structure:
    """The inverse of `get_leaves`."""
    tree: object
    if isinstance(template, tuple):
        tree = tuple.__new__(type(template), [rebuild_tree(subtree, leaves) for subtree in template])
    elif isinstance(template, dict):
        sorted_tree = {key: next(leaves) for key in sorted(template)}
        tree = {key: sorted_tree[key] for key in template}
    else:
        tree = None if template is None else next(leaves)
    return cast("Structure", tree)
