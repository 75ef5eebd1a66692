"""Converts the class paths in pickles to the names that `class_names` resolves."""

_RENAMED_CLASSES: dict[str, str] = {}
_MOVED_MODULES = {
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "cloudpickle.cloudpickle_fast": "cloudpickle.cloudpickle",
}
# `DQN` builds its own quantile network, so sb3-contrib need not be installed.
_CONTRIB_POLICIES = {
    f"sb3_contrib.qrdqn.policies:{contrib_name}": f"stable_baselines3.dqn.policies:{name}"
    for contrib_name, name in (("QRDQNPolicy", "DQNPolicy"), ("CnnPolicy",) * 2, ("MultiInputPolicy",) * 2)
}


def migrate_class_path(path: str) -> str:
    """:param path: ``"module:name"``. sb3_qext's classes are identified by name, regardless of their module."""
    module, _, name = path.partition(":")
    if module.startswith("sb3_qext."):
        return _RENAMED_CLASSES.get(name, name)
    if module.startswith("gym.spaces."):
        module = module.replace("gym", "gymnasium", 1)
    return _CONTRIB_POLICIES.get(path, f"{_MOVED_MODULES.get(module, module)}:{name}")
