"""Named sets of constructor arguments, shared with the command line."""

from importlib import resources
from typing import Any


def recipe(name: str) -> dict[str, Any]:
    """Return the arguments in ``conf/recipe/<name>.yaml``, as in ``DQN("MlpPolicy", env, **recipe(name))``."""
    from omegaconf import OmegaConf

    directory = resources.files("sb3_qext.conf") / "recipe"
    files = {file.name.removesuffix(".yaml"): file for file in directory.iterdir() if file.name.endswith(".yaml")}
    if name not in files:
        raise ValueError(f"There is no recipe {name!r}; choose from {', '.join(sorted(files))}.")
    config = OmegaConf.create(files[name].read_text(encoding="utf-8"))
    parents = [recipe(parent) for parent in config.pop("defaults", []) if parent != "_self_"]  # type: ignore[call-arg, arg-type]
    return OmegaConf.to_container(OmegaConf.merge(*parents, config), resolve=True)  # type: ignore[return-value]
