"""A W&B run as an output of SB3's logger. No W&B error stops training."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from numbers import Real
from pathlib import Path
from typing import Self

import wandb
from stable_baselines3.common.logger import KVWriter

from sb3_qext.experiments.console import quote_argument
from sb3_qext.experiments.tracking.wandb_settings import get_global_settings, override_global_settings
from sb3_qext.wandb_artifacts import ARTIFACT_SCHEME

STEP_KEY = "global_step"
_UPLOAD_TIMEOUT_SECONDS = 600
_LOGGING_DISABLED_MESSAGE = "so training continues without W&B"


def select_numbers(key_values: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in key_values.items() if isinstance(value, Real)}


class WandbWriter(KVWriter):
    """Forwards the logger's numbers and MP4 paths to the run that `start_run` or `attach_run` gives it.

    :param redact: Removes secrets from W&B's error messages.
    """

    def __init__(self, redact: Callable[[str], str]) -> None:
        self.run: wandb.Run | None = None
        """None if ``wandb.init`` failed offline too."""
        self.owns_run = False
        self.project_url: str | None = None
        """None unless the run is online."""
        self.last_step = 0
        self.has_missing_rows = False
        """Whether `send_missing_rows` sends anything. Offline, the rows that the server has are unknown."""
        self._redact = redact
        self._name = "the run"
        self._mode: str | None = None
        self._has_failed = False
        self._uploaded_step = -1
        self._keys_with_axis: set[str] = set()

    def start_run(
        self, settings: wandb.Settings, config: dict[str, object], run_id: str | None, *, resume: bool
    ) -> None:
        """:param run_id: None leaves the id, and whether to resume, to ``WANDB_RUN_ID`` and ``WANDB_RESUME``."""
        self.owns_run, self._mode = True, settings.mode
        self._name = settings.run_name or run_id or self._name
        if run_id is not None:
            # WANDB_RESUME=must would fail for a new id.
            allows_resume = resume or get_global_settings().resume is not None
            settings = settings.model_copy(update={"run_id": run_id, "resume": "allow" if allows_resume else None})
        with self._catch_wandb_errors(_LOGGING_DISABLED_MESSAGE):
            self.run = self._init_with_offline_fallback(settings, config)
            self.run.define_metric("*", step_metric=STEP_KEY)
            self._read_upload_state(self.run, resume)

    def attach_run(self, run: wandb.Run, config: dict[str, object], *, resume: bool) -> None:
        """Log to a run that the user opened and will finish. Its own config values and axes are kept."""
        self._name = run.name or run.id
        with self._catch_wandb_errors(_LOGGING_DISABLED_MESSAGE):
            self.run = run
            run.config.setdefaults(config)
            self._read_upload_state(run, resume)

    def _init_with_offline_fallback(self, settings: wandb.Settings, config: dict[str, object]) -> wandb.Run:
        """If the server is unreachable within ``init_timeout``, log offline."""
        try:
            return wandb.init(settings=settings, config=config, reinit="create_new")
        except wandb.errors.CommError as error:
            self._print_error("so it logs offline", error)
        # W&B's process still holds the id of the attempt.
        wandb.setup().ensure_service().inform_finish(str(settings.run_id or get_global_settings().run_id))
        self._mode = "offline"
        return wandb.init(settings=settings.model_copy(update={"mode": "offline"}), config=config, reinit="create_new")

    def _read_upload_state(self, run: wandb.Run, resume: bool) -> None:
        if run.settings.mode == "online":
            self.project_url, self.has_missing_rows = run.project_url, True
            if resume:
                self._uploaded_step = run.summary.get(STEP_KEY, -1)

    def write(self, key_values: dict[str, object], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        self.last_step = step
        # A resumed run repeats the steps between its checkpoint and the crash, which the server may have already.
        if self.run is None or self._has_failed or step <= self._uploaded_step:
            return
        with self._catch_wandb_errors(_LOGGING_DISABLED_MESSAGE):
            row = select_numbers(key_values) | {
                key: wandb.Video(str(value), format="mp4")
                for key, value in key_values.items()
                if isinstance(value, Path) and value.suffix == ".mp4"
            }
            if not self.owns_run:
                for key in sorted(row.keys() - self._keys_with_axis):
                    self.run.define_metric(key, step_metric=STEP_KEY)
                self._keys_with_axis.update(row)
            self.run.log({STEP_KEY: step} | row)

    def send_missing_rows(self, rows: Iterable[tuple[int, dict[str, object]]]) -> None:
        """Send the ``(step, row)`` pairs from before a checkpoint that the server has not received."""
        if self.has_missing_rows:
            for step, row in rows:
                self.write(row, {}, step)

    def update_summary(self, metrics: dict[str, object]) -> None:
        if self.run is not None and not self._has_failed:
            with self._catch_wandb_errors("so its summary is missing"):
                self.run.summary.update(metrics)

    def upload_model(self, files: Iterable[Path], metadata: dict[str, object]) -> str | None:
        """Log ``files`` as a new version of the artifact ``model-RUN_ID``. Online, return its reference."""
        if self.run is None or self.run.disabled or self._has_failed:
            return None
        with self._catch_wandb_errors("so its model artifact is missing"):
            artifact = wandb.Artifact(re.sub(r"[^\w.-]", "-", f"model-{self.run.id}"), type="model", metadata=metadata)
            for file in files:
                artifact.add_file(str(file))
            self.run.log_artifact(artifact)
            if self.project_url is not None:
                # W&B reports a failed upload only here.
                artifact.wait(timeout=_UPLOAD_TIMEOUT_SECONDS)
                return f"{ARTIFACT_SCHEME}//{artifact.qualified_name}"
        return None

    def close(self) -> None:
        """Does nothing: the run stays open after the logger is closed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # Not `with run`, which prints the traceback unredacted.
        if self.run is not None and self.owns_run:
            # Without the option, `wandb sync` skips the log of an online run.
            command = f"wandb sync --include-online {quote_argument(self.run.settings.sync_dir)}"
            with self._catch_wandb_errors(f"so upload the rest with `{command}`"):
                self.run.finish(exit_code=0 if error_type is None else 1)

    @contextmanager
    def _catch_wandb_errors(self, consequence: str) -> Iterator[None]:
        try:
            # W&B prints, and sends telemetry even for an offline run, unless the process's settings disable both.
            with override_global_settings(silent=True, mode=self._mode) if self.owns_run else nullcontext():
                yield
        except Exception as error:
            self._has_failed = True
            self._print_error(consequence, error)

    def _print_error(self, consequence: str, error: Exception) -> None:
        cause = self._redact(str(error)).partition("\n")[0]
        print(f"Logging {self._name} to W&B failed, {consequence}. {cause}", file=sys.stderr, flush=True)
