"""The settings of a W&B run. Unspecified values come from W&B's environment variables and files."""

import hashlib
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import wandb
from wandb.sdk import wandb_setup
from wandb.sdk.lib import wbauth

type Mode = Literal["online", "offline", "disabled"]

DEFAULT_PROJECT = "sb3-qext"
# W&B's defaults are 90 seconds and no timeout.
INIT_TIMEOUT_SECONDS, FINISH_TIMEOUT_SECONDS = 15.0, 120.0
# The service rejects a longer group, and the client does not check.
MAX_NAME_LENGTH = 128
_MODE_ALIASES = {"dryrun": "offline", "run": "online"}


def get_global_settings() -> wandb.Settings:
    """Unlike ``wandb.setup``, this does not start W&B's service process."""
    return wandb_setup.singleton().settings


@contextmanager
def override_global_settings(**overrides: object) -> Iterator[None]:
    """For the parts of W&B that read the process's settings and ignore the run's."""
    settings = get_global_settings()
    original_values = {name: getattr(settings, name) for name in overrides}

    def apply_values(values: dict[str, object]) -> None:
        settings.update_from_dict(values)
        wandb.termsetup(settings, None)

    apply_values(overrides)
    try:
        yield
    finally:
        apply_values(original_values)


def has_credentials() -> bool:
    """``wandb.login`` returns False while a run is open, and contacts the server unless the process is silenced."""
    try:
        host = get_global_settings().base_url
        return wbauth.authenticate_session(host=host, source="sb3-qext", prompt=False, update_session=False) is not None
    except wandb.errors.AuthenticationError:
        # A malformed key. `wandb.init` reports it, and the run then logs offline.
        return True


def resolve_mode(requested: str) -> Mode:
    """Resolved here, because ``wandb.init`` prompts for a missing login."""
    mode = _MODE_ALIASES.get(requested, requested)
    if mode not in ("auto", "online", "offline", "disabled"):
        raise ValueError(f"wandb.mode must be auto, online, offline or disabled, got {requested!r}.")
    if mode == "auto":
        # As set by the commands `wandb offline` and `wandb disabled`.
        configured = get_global_settings().mode
        mode = _MODE_ALIASES.get(configured, configured)
    if mode in ("offline", "disabled"):
        return "offline" if mode == "offline" else "disabled"
    if has_credentials():
        return "online"
    if requested != "auto":
        raise ValueError("wandb.mode=online needs a login. Run `wandb login`, or use wandb.mode=offline.")
    return "offline"


def shorten_name(name: str | None) -> str | None:
    """Truncate ``name`` to `MAX_NAME_LENGTH`, with a hash that keeps different names different."""
    if name is None or len(name) <= MAX_NAME_LENGTH:
        return name
    suffix = f"-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:10]}"
    return name[: MAX_NAME_LENGTH - len(suffix)] + suffix


def get_root_directory(default: Path) -> Path:
    """Return the directory in which W&B creates its own ``wandb`` directory."""
    return Path(os.environ.get("WANDB_DIR") or default).expanduser().absolute()


def build_run_settings(
    *,
    project: str | None,
    entity: str | None,
    group: str | None,
    tags: Sequence[str] | None,
    mode: str,
    name: str | None,
    root_directory: Path,
) -> wandb.Settings:
    """Raise a ValueError for an invalid mode, project or tag. ``wandb.init`` fills in the values that are None."""
    defaults = get_global_settings()
    try:
        return wandb.Settings(
            mode=resolve_mode(mode),
            project=project or defaults.project or DEFAULT_PROJECT,
            entity=entity or None,
            run_group=shorten_name(group or defaults.run_group),
            run_tags=None if tags is None else tuple(tags),
            run_name=shorten_name(name or defaults.run_name),
            root_dir=str(root_directory),
            silent=True,
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", INIT_TIMEOUT_SECONDS)),
            finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", FINISH_TIMEOUT_SECONDS)),
            finish_timeout_raises=True,
            # The console and the metadata, which quotes the command line, may both hold secrets.
            console="off",
            x_disable_meta=True,
        )
    except wandb.errors.UsageError as error:
        raise ValueError(str(error)) from None


def generate_run_id() -> str:
    return uuid.uuid4().hex[:12]
