"""The regression step of fitted Q-iteration with scikit-learn's regressors."""

import numpy as np
import torch as th

from sb3_qext.agents.fitted.policies import Regressor, RegressorPolicy
from sb3_qext.extras import require_extra
from sb3_qext.replay.dataset import Transitions
from sb3_qext.replay.dataset_sources import select_rows
from sb3_qext.tensors import map_observations


def is_regressor(value: object) -> bool:
    with require_extra():
        from sklearn import base

    return isinstance(value, base.BaseEstimator) and hasattr(value, "predict") and not base.is_classifier(value)


def fit_regressors(
    policy: RegressorPolicy, prototype: Regressor, data: Transitions, targets: np.ndarray, seed: int
) -> None:
    """Replace the policy's regressors by one newly fitted clone of ``prototype`` per action (Ernst et al. 2005).

    :param seed: For each ``random_state`` that is None. It must be equal in all iterations, or random trees would
        never converge.
    """
    import joblib
    from sklearn.base import clone

    regressors: list[Regressor | None] = [None] * int(policy.action_space.n)
    for action in np.unique(data.actions).tolist():
        rows = np.flatnonzero(data.actions == action)
        regressor = clone(prototype)
        unset_names = (name for name, value in regressor.get_params().items() if value is None)
        regressor.set_params(**{name: seed for name in unset_names if name.endswith("random_state")})
        features = policy.compute_feature_array(map_observations(th.as_tensor, select_rows(data.observations, rows)))
        digest = joblib.hash((action, repr(regressor), features, targets[rows]))
        regressor.fit(features, targets[rows])
        # 15 hexadecimal digits fit in an int64.
        regressor.training_digest_ = int(digest[:15], 16)
        regressors[action] = regressor
    policy.set_regressors(regressors)
