"""Restores one checkpoint into a ``learn`` call, in the three steps that SB3's order of callback events allows."""

import warnings
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass

import torch as th

from sb3_qext.agents.core.base_agent import BaseAgent
from sb3_qext.checkpoints import agent_state
from sb3_qext.checkpoints.agent_settings import SettingsTracker, describe_structure
from sb3_qext.checkpoints.archive import CheckpointReader
from sb3_qext.checkpoints.callback_state import CallbackTracker
from sb3_qext.checkpoints.directory import CheckpointDirectory
from sb3_qext.checkpoints.env_state import EnvTracker
from sb3_qext.checkpoints.objects.restorer import Secrets
from sb3_qext.checkpoints.random_state import set_global_random_state
from sb3_qext.checkpoints.setting_checks import Differences, compare_settings, require_no_differences


@dataclass(frozen=True)
class ResumeOptions:
    directory: CheckpointDirectory
    secrets: Secrets
    allowed_changes: Collection[str]
    trusted: bool


class Restoration:
    """Raises a `CheckpointError` when it is created, if the settings differ from the checkpoint's."""

    def __init__(
        self,
        model: BaseAgent,
        checkpoint: CheckpointReader,
        settings: SettingsTracker,
        env: EnvTracker | None,
        options: ResumeOptions,
    ) -> None:
        self._model, self._checkpoint, self._settings, self._options = model, checkpoint, settings, options
        run, self._state = checkpoint.read_part("run"), checkpoint.read_part("state")
        self._is_finished, self._saved_settings = run["finished"], run["settings"]
        self._env = None if self._state["env"] is None else env
        self._agent_attributes = self._state["agent"]["state"]["attributes"]
        self.partial_rollout: dict[str, int] | None = self._state["partial_rollout"]
        self.env_restore_error: str | None = None
        self._changed_settings = settings.compare(self._saved_settings)
        env_differences = self._env.compare_settings(self._state["env"]) if self._env else {}
        self._reject_differences(env_differences | self._changed_settings)
        if "total_timesteps" in self._changed_settings:
            del self._agent_attributes["_total_timesteps"]
        if "dataset" in self._changed_settings:
            self._state["agent"]["state"]["run"].pop("dataset", None)

    def restore_agent_and_env(self) -> None:
        """Step 1, before the other callbacks start, so that they start from the checkpoint's step."""
        model = self._model
        self._restore_replay_buffer()
        self._restore_setting_changes()
        self._restore_agent()
        if self._env is not None:
            self.env_restore_error, _ = self._env.restore(self._state["env"], trusted=self._options.trusted)
        # A reset would add to the statistics of a model that has finished.
        if self.env_restore_error is not None and not self._is_finished:
            agent_state.start_new_episodes(model)
            for name in agent_state.EPISODE_ATTRIBUTES:
                self._agent_attributes.pop(name, None)
            warnings.warn(
                f"The env starts a new episode at step {model.num_timesteps:,}, so this run will differ from an "
                f"uninterrupted one: {self.env_restore_error}.",
                stacklevel=2,
            )

    def restore_at_training_start(self, callbacks: CallbackTracker, cleanup: ExitStack) -> None:
        """Step 2, after the setup of ``learn``, which has run as for a new run. Step 3 reports the errors."""
        self._restore_setting_changes()
        self._model.load_state_dict({"attributes": self._agent_attributes})
        # Rounding depends on the number of threads.
        cleanup.callback(th.set_num_threads, th.get_num_threads())
        th.set_num_threads(self._state["thread_count"])
        callbacks.restore(self._state["callbacks"], trusted=self._options.trusted)
        set_global_random_state(self._state["random"])

    def complete_restoration(self, callbacks: CallbackTracker) -> None:
        """Step 3, once every callback has started. It reverts what they changed a second time by starting again."""
        model, state, trusted = self._model, self._state, self._options.trusted
        if getattr(model, "replay_buffer", None) is not self._restored_buffer:
            self._restore_replay_buffer()
        differences = self._compare_structure() | self._replay_buffer_errors | self._restore_setting_changes()
        differences |= self._restore_agent()
        if self._env is not None and self.env_restore_error is None:
            differences |= self._env.restore(state["env"], trusted=trusted)[1]
        elif self._env is not None and self._is_finished:
            model._last_obs = None
        elif self._env is not None and model.action_noise is not None:
            model.action_noise.reset()
        differences |= callbacks.restore(state["callbacks"], trusted=trusted)
        # The weights are all that a finished run needs.
        self._reject_differences({k: v for k, v in differences.items() if not self._is_finished or k == "policy"})
        if callbacks.unrestored_helpers and not self._is_finished:
            warnings.warn(
                f"The run resumes without {', '.join(sorted(callbacks.unrestored_helpers))}: checkpoint format 1 does "
                "not record its attribute name. To restore it, create it in the callback's `_init_callback`.",
                stacklevel=2,
            )
        set_global_random_state(state["random"])
        self._match_backend()

    def _reject_differences(self, differences: Differences) -> None:
        require_no_differences(differences, self._options.allowed_changes, self._options.directory.path)

    def _compare_structure(self) -> Differences:
        return compare_settings(describe_structure(self._model), self._state["structure"])

    def _restore_setting_changes(self) -> Differences:
        return self._settings.restore_changes(
            self._saved_settings, self._changed_settings, trusted=self._options.trusted
        )

    def _restore_agent(self) -> Differences:
        # A callback may be about to replace the optimizer or a layer, as it did in the checkpointed run.
        differences, saved = self._compare_structure(), self._state["agent"]
        if "policy" in differences:
            saved = saved | {"state": {"attributes": self._agent_attributes}}
        with_optimizer = "optimizer" not in differences or "policy" in differences
        return agent_state.restore_agent(
            self._model, saved, self._options.secrets, with_optimizer=with_optimizer, trusted=self._options.trusted
        )

    def _restore_replay_buffer(self) -> None:
        options = self._options
        self._restored_buffer = getattr(self._model, "replay_buffer", None)
        self._replay_buffer_errors: Differences = {}
        if "replay_buffer" not in self._compare_structure():
            self._replay_buffer_errors = agent_state.restore_replay_buffer(
                self._model, self._checkpoint, options.directory.frames, options.secrets, trusted=options.trusted
            )

    def _match_backend(self) -> None:
        """Compiled and eager code round differently."""
        is_compiled = getattr(self._model, "compiled", False)
        is_same_device = self._state["device"] == self._model.device.type
        if self._is_finished or not is_same_device or is_compiled == self._state["compiled"]:
            return
        if is_compiled:
            self._model._learner = None  # type: ignore[attr-defined]
        else:
            warnings.warn("The run was compiled and resumes eagerly, so its rounding will differ.", stacklevel=2)
