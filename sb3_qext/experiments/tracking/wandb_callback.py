"""W&B logging for ``learn`` in a user's script."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import wandb
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter

from sb3_qext.agents.core.arguments import get_inherited_argument_names
from sb3_qext.agents.core.learn_scope import make_learn_exit_stack
from sb3_qext.checks import COUNT
from sb3_qext.experiments.config.redaction import Redactor
from sb3_qext.experiments.console import quote_argument
from sb3_qext.experiments.tracking.wandb_logs import (
    archive_unsynced_logs,
    find_offline_logs,
    format_pattern,
    get_log_directory,
    print_sync_command,
)
from sb3_qext.experiments.tracking.wandb_settings import (
    build_run_settings,
    generate_run_id,
    get_global_settings,
    get_root_directory,
)
from sb3_qext.experiments.tracking.wandb_writer import STEP_KEY, WandbWriter, select_numbers
from sb3_qext.wandb_artifacts import MODEL_FILE_NAME

# With more logs, the command that uploads them has a wildcard.
MAX_LISTED_LOGS = 3
_UNLOGGED_ARGUMENTS = {"env", "policy", "dataset", "device", "verbose", "tensorboard_log"}
# WANDB_RUN_ID names one run, so only the first `learn` of a process takes it.
_used_run_ids: set[str] = set()


class _RunArguments(NamedTuple):
    """The callback's arguments under their names in ``wandb.Settings``. None is unspecified."""

    project: str | None
    entity: str | None
    run_group: str | None
    run_name: str | None
    run_tags: tuple[str, ...] | None
    mode: str | None
    root_dir: str | None


class _CallbackState(TypedDict):
    run_id: str | None
    rows: NotRequired[list[str] | None]
    was_online: NotRequired[bool]


class _RunHistory(KVWriter):
    """The rows of one run. Checkpoints hold them, so that a resumed run can send those lost in a crash."""

    def __init__(self, rows: list[str] | None, *, was_online: bool = False, is_restored: bool = False) -> None:
        self.rows = rows
        """JSON, which takes less memory than dicts. None if the restored checkpoint has no rows."""
        self.was_online = was_online
        self.is_restored = is_restored

    def write(self, key_values: dict[str, object], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        if self.rows is not None:
            self.rows.append(json.dumps([step, select_numbers(key_values)], default=float))

    def close(self) -> None:
        """Does nothing: the history is kept after the logger is closed."""


class WandbLoggingCallback(BaseCallback):
    """Sends every number of SB3's logger to a W&B run, by ``global_step``. An outage of W&B never stops training.

    If the script has opened a run with ``wandb.init``, the rows go to that run, unless an argument here differs from
    the run's. Otherwise each ``learn`` that starts from step 0 is a run of its own, and one that continues from a later
    step, as under `ResumeCallback`, continues the same run. The arguments that are not listed mean what they do in
    ``wandb.init``, and default to W&B's environment variables.

    :param project: By default ``WANDB_PROJECT``, or else ``"sb3-qext"``.
    :param config: Merged into the model's settings in the run's config. Secrets in either are redacted.
    :param mode: ``"online"``, ``"offline"``, ``"disabled"`` or ``"auto"``, which is online with a login. By default,
        ``WANDB_MODE`` or else ``"auto"``.
    :param folder: The parent of W&B's ``wandb`` directory, whose logs ``wandb sync`` can upload. By
        default ``WANDB_DIR``, or else the working directory.
    :param log_every: Env steps between two rows, in addition to those that ``learn``'s ``log_interval`` writes.
    :param log_model: Whether to log the model as the artifact ``model-RUN_ID`` when ``learn`` returns. If the run is
        online, ``model_reference`` is then the ``wandb-artifact://`` path that ``load`` accepts.
    """

    def __init__(
        self,
        project: str | None = None,
        *,
        entity: str | None = None,
        group: str | None = None,
        name: str | None = None,
        tags: Sequence[str] | None = None,
        config: Mapping[str, object] | None = None,
        mode: str | None = None,
        folder: str | os.PathLike[str] | None = None,
        log_every: int = 1000,
        log_model: bool = False,
    ) -> None:
        super().__init__()
        COUNT.check("log_every", log_every)
        self.run_id: str | None = None
        self.model_reference: str | None = None
        self._config = dict(config or {})
        self._arguments = _RunArguments(
            project=project,
            entity=entity,
            run_group=group,
            run_name=name,
            run_tags=tags if tags is None else (tags,) if isinstance(tags, str) else tuple(tags),
            mode=None if mode == "auto" else mode,
            root_dir=None if folder is None else str(Path(folder).expanduser().absolute()),
        )
        self._root_directory = Path(self._arguments.root_dir or get_root_directory(Path()))
        self._mode = mode or os.environ.get("WANDB_MODE") or "auto"
        self._log_every = log_every
        self._log_model = log_model
        self._history = _RunHistory([])
        if self._find_open_run() is None:
            # Raises now for an invalid argument.
            self._build_settings()

    def _build_settings(self) -> wandb.Settings:
        arguments = self._arguments
        return build_run_settings(
            project=arguments.project,
            entity=arguments.entity,
            group=arguments.run_group,
            tags=arguments.run_tags,
            mode=self._mode,
            name=arguments.run_name,
            root_directory=self._root_directory,
        )

    def _find_open_run(self) -> wandb.Run | None:
        if (run := wandb.run) is None:
            return None
        settings = run.settings
        matches = all(value in (None, getattr(settings, name)) for name, value in self._arguments._asdict().items())
        return run if matches else None

    def state_dict(self) -> _CallbackState:
        rows = self._history.rows
        return {"run_id": self.run_id, "rows": rows and list(rows), "was_online": self._history.was_online}

    def load_state_dict(self, state: _CallbackState) -> None:
        # A checkpoint is restored again at the first rollout, when the run may have started.
        if getattr(self, "_writer", None) is None:
            self.run_id, rows = state["run_id"], state.get("rows")
            self._history = _RunHistory(
                rows and list(rows), was_online=state.get("was_online", False), is_restored=True
            )

    def _on_training_start(self) -> None:
        self._writer: WandbWriter | None = None
        self._cleanup = make_learn_exit_stack()
        if self.num_timesteps == 0:
            self.run_id, self._history = None, _RunHistory([])

    def _on_rollout_start(self) -> None:
        # Not in _on_training_start: a ResumeCallback later in the list restores run_id after that.
        if self._writer is not None:
            return
        config = _describe_model(self.model) | self._config
        redactor, history = Redactor(config), self._history
        self._writer = writer = self._cleanup.enter_context(WandbWriter(redactor.redact_text))
        self._cleanup.callback(setattr, self, "_writer", None)
        if (run := self._find_open_run()) is None:
            self._start_run(writer, redactor.redact_config(config))
        else:
            writer.attach_run(run, redactor.redact_config(config), resume=history.is_restored)
            writer.has_missing_rows |= run.id != self.run_id
        if writer.run is not None:
            self.run_id = writer.run.id
        if history.is_restored:
            writer.send_missing_rows(map(json.loads, history.rows or []))
        history.is_restored = False
        history.was_online |= writer.project_url is not None
        writer.last_step = self.model.num_timesteps
        for output in (history, writer):
            self.logger.output_formats.append(output)
            self._cleanup.callback(self.logger.output_formats.remove, output)

    def _start_run(self, writer: WandbWriter, config: dict[str, object]) -> None:
        run_id, history = self.run_id, self._history
        if run_id is None:
            configured_id = get_global_settings().run_id
            if configured_id is None or configured_id in _used_run_ids:
                self.run_id = generate_run_id()
            else:
                _used_run_ids.add(configured_id)
            writer.start_run(self._build_settings(), config, self.run_id, resume=False)
            return
        can_rewrite = history.is_restored and history.rows is not None and not history.was_online
        rewrites_log = can_rewrite and archive_unsynced_logs(get_log_directory(self._root_directory), run_id)
        writer.start_run(self._build_settings(), config, run_id, resume=True)
        writer.has_missing_rows |= rewrites_log

    def _on_step(self) -> bool:
        last_step = self.num_timesteps if self._writer is None else self._writer.last_step
        is_due = self.num_timesteps // self._log_every > last_step // self._log_every
        # The last row is written after the last update.
        if is_due and self.num_timesteps < self.model._total_timesteps:
            self.model.dump_logs()
        return True

    def _on_training_end(self) -> None:
        with self._cleanup:
            if self._writer is None:
                return
            # SB3 does not write the metrics of the last updates.
            if self.logger.name_to_value:
                self.model.dump_logs()
            if self._log_model:
                with TemporaryDirectory() as directory:
                    self.model.save(model_file := Path(directory, MODEL_FILE_NAME))
                    self.model_reference = self._writer.upload_model([model_file], {STEP_KEY: self.num_timesteps})
            if (run := self._writer.run) is not None and self._writer.owns_run and run.settings.mode == "offline":
                _print_upload_hint(Path(run.settings.sync_dir), run.id)


def _describe_model(model: BaseAlgorithm) -> dict[str, object]:
    """Return the run's config as JSON values. ``model`` may be one of SB3's, which has no ``get_settings``."""

    def convert_value(value: object) -> object:
        # Not `repr`, which could include a secret.
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        return getattr(value, "__name__", type(value).__name__)

    names = get_inherited_argument_names(type(model)) - _UNLOGGED_ARGUMENTS
    config = {"algo": type(model).__name__} | {name: value for name, value in vars(model).items() if name in names}
    config |= {"observation_space": str(model.observation_space), "action_space": str(model.action_space)}
    config |= {"n_envs": model.n_envs, "total_timesteps": model._total_timesteps}
    return json.loads(json.dumps(config, default=convert_value, skipkeys=True))


def _print_upload_hint(log: Path, run_id: str) -> None:
    """Each ``learn`` that continues a run adds a log, and ``wandb sync`` uploads them in order."""
    logs = find_offline_logs(log.parent, run_id)
    if len(logs) > MAX_LISTED_LOGS and re.fullmatch(r"[\w-]+", run_id):
        print_sync_command(format_pattern(log.parent, "offline-run-*", f"run-{run_id}.wandb"))
    else:
        print_sync_command(*map(quote_argument, logs or [log]))
