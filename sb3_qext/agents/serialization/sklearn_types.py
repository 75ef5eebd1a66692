"""The scikit-learn types that an untrusted file may build. scikit-learn is imported only if a file names it."""

import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from sb3_qext.agents.serialization.class_names import find_allowed_class, import_object

REGRESSOR_ARGUMENTS = frozenset({"regressor", "regressors"})

# The subpackages that are imported on demand. The estimators of others must have been imported by the user.
_SUBPACKAGES = frozenset(
    {
        *("compose", "decomposition", "dummy", "ensemble", "gaussian_process", "kernel_approximation", "kernel_ridge"),
        *("linear_model", "neighbors", "neural_network", "pipeline", "preprocessing", "svm", "tree"),
    }
)
# The modules whose classes are parts of fitted estimators, and hold only numbers.
_HELPER_MODULES = frozenset(
    {
        "sklearn._loss.link",
        "sklearn._loss.loss",
        "sklearn.gaussian_process.kernels",
        "sklearn.neural_network._stochastic_optimizers",
    }
)
_TREE_PREDICTOR = "sklearn.ensemble._hist_gradient_boosting.predictor:TreePredictor"
_NUMERIC_SPLIT, _LEAF = 0, -1
# What fitting a tree or an ensemble sets in scikit-learn 1.10 when no feature is categorical.
_CATEGORICAL_ATTRIBUTES = ("is_categorical_", "_categorical_encoder", "_preprocessor", "_categorical_counts")

# The arguments and the state are in scikit-learn's private, untyped layout.
type Constructor = Callable[[Sequence[Any], Any], object]


def is_estimator(value: object) -> bool:
    base = sys.modules.get("sklearn.base")
    return base is not None and isinstance(value, base.BaseEstimator)


def find_sklearn_class(name: str) -> type | None:
    """Return a known class of scikit-learn, or an imported subclass of its ``BaseEstimator``."""
    module = name.partition(":")[0]
    package, subpackage, *_ = *module.split("."), ""
    if package == "sklearn" and subpackage in _SUBPACKAGES:
        importlib.import_module(f"sklearn.{subpackage}")
    if module in _HELPER_MODULES or name == _TREE_PREDICTOR:
        cls = import_object(name)
        return cls if isinstance(cls, type) and cls.__module__ == module else None
    base = sys.modules.get("sklearn.base")
    return None if base is None else find_allowed_class(name, base.BaseEstimator)


def find_constructor(name: str) -> Constructor | None:
    """Return the function that validates and builds a compiled type, in place of the one that its pickle calls.

    A class among its arguments is passed as its qualified name, so that no file can allocate a compiled type itself.
    """
    module, _, class_name = name.partition(":")
    if module in ("sklearn._loss._loss", "_loss") and class_name.removeprefix("__pyx_unpickle_").startswith("Cy"):
        return partial(_build_loss, class_name)
    return _CONSTRUCTORS.get(name)


def add_missing_attributes(cls: type, state: dict[str, object]) -> dict[str, object]:
    """Complete the attributes of an estimator that an earlier scikit-learn saved."""
    defaults = _get_default_parameters(cls)
    missing = {name: value for name, value in defaults.items() if name not in state and not hasattr(cls, name)}
    if "n_features_in_" in state and "categorical_features" in missing:
        missing |= dict.fromkeys(_CATEGORICAL_ATTRIBUTES)
    return missing | state


@cache
def _get_default_parameters(cls: type) -> dict[str, object]:
    parameters = inspect.signature(cls).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def _build_tree(arguments: Sequence[Any], state: dict[str, Any]) -> object:
    from sklearn.tree._tree import NODE_DTYPE, Tree

    n_features, n_classes, n_outputs, *n_categories = arguments
    nodes = state["nodes"]
    if nodes.dtype != NODE_DTYPE:
        # scikit-learn 1.10 added the fields of categorical splits.
        saved, nodes = nodes, np.zeros(len(nodes), NODE_DTYPE)
        nodes["split_kind"] = np.where(saved["left_child"] < 0, _LEAF, _NUMERIC_SPLIT)
        for field in saved.dtype.names:
            nodes[field] = saved[field]
    # The compiled traversal checks no index.
    splits = np.flatnonzero(nodes["left_child"] != _LEAF)
    children, features = np.stack([nodes["left_child"], nodes["right_child"]])[:, splits], nodes["feature"][splits]
    is_valid = ((splits < children) & (children < len(nodes)) & (features >= 0) & (features < n_features)).all()
    if not (is_valid and 0 < len(nodes) == state["node_count"]):
        raise ValueError("a decision tree has a node or feature index that is out of range")
    tree = Tree(n_features, n_classes, n_outputs, *(n_categories or [np.full(n_features, -1, np.intp)]))
    tree.__setstate__(state | {"nodes": nodes})
    return tree


def _build_metric(arguments: Sequence[Any], state: Sequence[Any]) -> object:
    from sklearn.metrics import DistanceMetric

    metric_name = _METRICS[arguments[0].partition(":")[2]]
    return DistanceMetric.get_metric(metric_name, **({"p": state[0]} if metric_name == "minkowski" else {}))


def _build_neighbor_tree(class_name: str, _arguments: Sequence[object], state: Sequence[Any]) -> object:
    """Index the points again, which gives the same tree and needs no validation of its nodes."""
    from sklearn import neighbors

    points, leaf_size, metric = state[0], state[4], state[11]
    return getattr(neighbors, class_name)(points, leaf_size, metric)


def _build_loss(class_name: str, arguments: Sequence[Any], state: Sequence[float] | None) -> object:
    from sklearn._loss import _loss

    if class_name.startswith("__pyx_unpickle_"):
        class_name, arguments = class_name.removeprefix("__pyx_unpickle_"), arguments[2] or state or ()
    return getattr(_loss, class_name)(*map(float, arguments))


_METRICS = {f"{name.capitalize()}Distance64": name for name in ("chebyshev", "euclidean", "manhattan", "minkowski")}
_CONSTRUCTORS: dict[str, Constructor] = {
    "sklearn.tree._tree:Tree": _build_tree,
    "sklearn.metrics._dist_metrics:newObj": _build_metric,
    "sklearn.neighbors._kd_tree:newObj": partial(_build_neighbor_tree, "KDTree"),
    "sklearn.neighbors._ball_tree:newObj": partial(_build_neighbor_tree, "BallTree"),
}
