"""The callback that checkpoints a run, and resumes it when the same script is run again."""

import time
import uuid
import weakref
from collections.abc import Collection, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_qext.agents.core.base_agent import BaseAgent
from sb3_qext.agents.core.learn_scope import make_learn_exit_stack
from sb3_qext.agents.serialization.class_names import get_qualified_name
from sb3_qext.checkpoints import agent_state
from sb3_qext.checkpoints.agent_settings import (
    SettingsTracker,
    describe_structure,
    list_agent_objects,
    list_run_objects,
)
from sb3_qext.checkpoints.archive import CheckpointReader, Signer
from sb3_qext.checkpoints.callback_state import CallbackTracker
from sb3_qext.checkpoints.checkpoint_schedule import CheckpointSchedule
from sb3_qext.checkpoints.directory import CheckpointDirectory
from sb3_qext.checkpoints.env_state import EnvTracker
from sb3_qext.checkpoints.errors import CheckpointError
from sb3_qext.checkpoints.partial_rollout import continue_partial_rollout
from sb3_qext.checkpoints.random_state import get_global_random_state
from sb3_qext.checkpoints.restoration import Restoration, ResumeOptions
from sb3_qext.checkpoints.setting_checks import require_no_differences
from sb3_qext.checkpoints.signals import DeferredSignals, defer_env_worker_signals
from sb3_qext.checks import COUNT, FLAG, NONE
from sb3_qext.files import replace_file_atomically

# The id of the last checkpointed `learn` call that each model has returned from.
_last_call_ids = weakref.WeakKeyDictionary[BaseAgent, str]()


class ResumeCallback(BaseCallback):
    """Checkpoints a run, and resumes it from the checkpoint in ``folder`` if there is one: run the same script again.

    Ctrl-C and SIGTERM write a checkpoint before they take effect. A finished run keeps one, without its replay buffer.

    :param folder: The directory for the checkpoints of this run and no other.
    :param every: Env steps between two checkpoints. By default, checkpoints take 2% of the run's time.
    :param save_env: False for an env whose state is outside its attributes, as in a simulator's own process.
    :param secrets: Text to keep out of the checkpoints, each under a name. Give the same names when resuming.
    :param allow_changes: Names of settings of the model or env that may differ from the checkpoint's. Their new
        values apply. Any other difference raises a `CheckpointError`.
    :param trusted: Allow the checkpoint to import and run any code. Without it, the checkpoint's data is restored
        into the objects that the script has built, and only known types and the script's own classes are created.
    :param verbose: 1 prints the step from which a run resumes.
    """

    model: BaseAgent

    def __init__(
        self,
        folder: str | PathLike[str],
        every: int | None = None,
        *,
        save_env: bool = True,
        secrets: Mapping[str, str] | None = None,
        allow_changes: Collection[str] = (),
        trusted: bool = False,
        verbose: int = 1,
    ) -> None:
        super().__init__(verbose)
        (NONE | COUNT).check("every", every)
        FLAG.check("save_env", save_env)
        FLAG.check("trusted", trusted)
        self.resumed_at: int | None = None
        """The step from which the last ``learn`` call resumed, if it did."""
        self.new_episodes_because: str | None = None
        """Why the env's episodes could not be restored, or None. If set, the run differs from an uninterrupted one."""
        self._directory = CheckpointDirectory(Path(folder).expanduser().absolute())
        self._step_interval, self._saves_sub_envs = every, save_env
        self._secrets = {name: secret for name, secret in (secrets or {}).items() if secret}
        allowed_changes = {allow_changes} if isinstance(allow_changes, str) else set(allow_changes)
        self._options = ResumeOptions(self._directory, self._secrets, allowed_changes, trusted)
        # `resume` builds its model without the replay buffer that the run may have started with.
        self._restores_step_zero = False

    def _set_signer(self, signer: Signer) -> None:
        """Sign each checkpoint, and trust one whose signature is valid."""
        self._directory.signer = signer

    def _init_callback(self) -> None:
        """The model is restored here, so that every other callback starts from the checkpoint's step."""
        model = self.model
        if not isinstance(model, BaseAgent):
            raise CheckpointError(
                f"`ResumeCallback` needs an sb3_qext agent, which declares its state, got `{type(model).__name__}`. "
                "For SB3's own algorithms, use SB3's `CheckpointCallback` and `load`."
            )
        self.resumed_at = self.new_episodes_because = None
        self._restoration: Restoration | None = None
        self._call_id = uuid.uuid4().hex
        self._previous_call_id: str | None = None
        self._rollout_start: tuple[int, int] | None = None
        self._has_started = False
        self._cleanup = make_learn_exit_stack()
        self._cleanup.enter_context(self._directory.acquire_lock())
        self._settings = SettingsTracker(model, self._secrets)
        self._env: EnvTracker | None = None
        # Fitted Q-iteration has an env at most to collect its dataset.
        if model.env is not None and model._last_obs is not None:
            externals = list_agent_objects(model)
            self._env = EnvTracker(model.env, externals, self._secrets, saves_sub_envs=self._saves_sub_envs)
            self._cleanup.enter_context(self._env)
        checkpoint = self._directory.open_newest(self._secrets, trusted=self._options.trusted)
        if checkpoint is not None and self._should_restore(checkpoint):
            self._restore_checkpoint(checkpoint)
        else:
            self._save_initial_model()
        self._schedule = CheckpointSchedule(self._step_interval, model.num_timesteps)
        self._has_checkpoint = self.resumed_at is not None
        self._signals = self._cleanup.enter_context(DeferredSignals())
        self._cleanup.enter_context(defer_env_worker_signals(model.env))

    def _should_restore(self, checkpoint: CheckpointReader) -> bool:
        run, last_call_id = checkpoint.read_part("run"), _last_call_ids.get(self.model)
        if last_call_id is not None and last_call_id == run["call_id"]:
            self._previous_call_id = last_call_id
        elif run["step"] > self.model.num_timesteps or self._restores_step_zero:
            if run["previous_call_id"] not in (None, last_call_id) and not self._restores_step_zero:
                raise CheckpointError(
                    f"{self._directory.path} holds the checkpoint of a later call of `learn` than this one. Finish "
                    "that call with `sb3_qext.resume`, or give each call its own directory."
                )
            return True
        elif run["step"] > 0:
            # The model has reached the checkpoint's step already, so this call continues its run.
            allowed_changes = {"total_timesteps", *self._options.allowed_changes}
            require_no_differences(self._settings.compare(run["settings"]), allowed_changes, self._directory.path)
        return False

    def _save_initial_model(self) -> None:
        path = self._directory.initial_model_file
        with self._directory.report_write_errors(), replace_file_atomically(path) as temporary_path:
            self.model.save(temporary_path)

    def _restore_checkpoint(self, checkpoint: CheckpointReader) -> None:
        run = checkpoint.read_part("run")
        options = replace(self._options, trusted=checkpoint.trusted)
        self._restoration = Restoration(self.model, checkpoint, self._settings, self._env, options)
        self.resumed_at = run["step"]
        self._call_id, self._previous_call_id = run["call_id"] or self._call_id, run["previous_call_id"]
        if self.verbose:
            status = "had already finished at" if run["finished"] else "resumes from"
            print(f"The run in {self._directory.path} {status} step {run['step']:,}.", flush=True)
        self._restoration.restore_agent_and_env()
        self.new_episodes_because = None if run["finished"] else self._restoration.env_restore_error

    def _on_training_start(self) -> None:
        externals = list_run_objects(self.model) | {"ResumeCallback": self}
        self._callbacks = CallbackTracker(
            self.locals["callback"], externals, self._secrets, self._cleanup, saves_sub_envs=self._saves_sub_envs
        )
        if self._restoration is None:
            return
        self._share_callback_objects()
        self._restoration.restore_at_training_start(self._callbacks, self._cleanup)
        if (progress := self._restoration.partial_rollout) is not None:

            def start_rollout() -> None:
                self._complete_initialization()
                timesteps, episodes = self.model.num_timesteps, self.model._episode_num
                self._rollout_start = timesteps - progress["timesteps"], episodes - progress["episodes"]

            continue_partial_rollout(self.model, progress, start_rollout, self._cleanup)  # type: ignore[arg-type]

    def _share_callback_objects(self) -> None:
        """A callback may share its objects with the env or a schedule."""
        objects = self._callbacks.list_objects()
        self._settings.add_external_objects(objects)
        if self._env is not None:
            self._env.add_external_objects(objects)

    def _complete_initialization(self) -> None:
        """Run once the callbacks after this one have started too."""
        if self._has_started:
            return
        self._has_started = True
        self._callbacks.record_baseline()
        self._share_callback_objects()
        if self._restoration is not None:
            self._restoration.complete_restoration(self._callbacks)
            self._restoration = None

    def _on_rollout_start(self) -> None:
        """The state is consistent here: every step is stored, and every update that it called for is made."""
        self._complete_initialization()
        self._rollout_start = self.model.num_timesteps, self.model._episode_num
        is_due = not self._has_checkpoint or self._schedule.is_due(self.model.num_timesteps)
        if is_due or self._signals.pending_signals:
            self._signals.cancel_timeout()
            self._write_checkpoint(is_finished=False)
            self._signals.deliver_signals()

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self._rollout_start = None

    def _on_training_end(self) -> None:
        model = self.model
        with self._cleanup:
            self._signals.cancel_timeout()
            was_only_restored = self._restoration is not None
            self._complete_initialization()
            _last_call_ids[model] = self._call_id
            if was_only_restored:
                return
            if getattr(model, "verdict", None) is not None or model.num_timesteps >= model._total_timesteps:
                self._write_checkpoint(is_finished=True)
            elif self._rollout_start is None or not hasattr(model, "collect_rollouts"):
                self._write_checkpoint(is_finished=False)
            else:
                timesteps, episodes = self._rollout_start
                progress = {"timesteps": model.num_timesteps - timesteps, "episodes": model._episode_num - episodes}
                self._write_checkpoint(is_finished=False, partial_rollout=progress)

    def _write_checkpoint(self, *, is_finished: bool, partial_rollout: dict[str, int] | None = None) -> None:
        model, start_time = self.model, time.monotonic()
        run = {
            "step": model.num_timesteps,
            "finished": is_finished,
            "call_id": self._call_id,
            "previous_call_id": self._previous_call_id,
            "class": get_qualified_name(type(model)),
            "settings": self._settings.save(),
            "total_timesteps": model._total_timesteps,
            "dataset": str(source) if isinstance(source := getattr(model, "dataset", None), str | Path) else None,
            "learn": {name: self.locals[name] for name in ("log_interval", "tb_log_name")},
            "options": {"every": self._step_interval, "save_env": self._saves_sub_envs},
        }
        state = {
            "agent": agent_state.save_agent(model, self._secrets),
            "structure": describe_structure(model),
            "partial_rollout": partial_rollout,
            "env": self._env and self._env.save(),
            "callbacks": self._callbacks.save(),
            "random": get_global_random_state(),
            "compiled": getattr(model, "compiled", False),
            "device": model.device.type,
            "thread_count": th.get_num_threads(),
        }
        parts: dict[str, object] = {"run": run, "state": state}
        if not is_finished:
            parts |= agent_state.save_replay_buffer(model, self._secrets)
        # A previous call's checkpoints may have higher step numbers.
        replaces_others = is_finished or not self._has_checkpoint
        self._directory.write_checkpoint(model.num_timesteps, parts, replaces_others=replaces_others)
        self._schedule.record_checkpoint(model.num_timesteps, duration_seconds=time.monotonic() - start_time)
        self._has_checkpoint = True
