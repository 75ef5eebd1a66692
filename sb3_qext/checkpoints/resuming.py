"""Finishes a checkpointed run without the script that started it."""

from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_qext.agents.core.base_agent import BaseAgent
from sb3_qext.agents.serialization.class_names import import_object
from sb3_qext.agents.serialization.object_builder import ObjectBuilder
from sb3_qext.agents.serialization.schedules import SampledSchedule
from sb3_qext.checkpoints.agent_settings import DERIVED_SCHEDULE_NAMES
from sb3_qext.checkpoints.callback import ResumeCallback
from sb3_qext.checkpoints.directory import CheckpointDirectory
from sb3_qext.checkpoints.errors import CheckpointError
from sb3_qext.checkpoints.objects.restorer import SavedNodes, Secrets
from sb3_qext.checkpoints.objects.tracker import load_value


def resume(
    folder: str | PathLike[str],
    env: GymEnv | str | None = None,
    callback: MaybeCallback = None,
    *,
    progress_bar: bool = False,
    secrets: Mapping[str, str] | None = None,
    allow_changes: Collection[str] = (),
    trusted: bool = False,
    **load_kwargs: object,
) -> Any:
    """Finish the run that a `ResumeCallback` checkpointed in ``folder``, and return its model, of the run's class.

    :param env: Built as the run's env was, wrappers included.
    :param callback: The run's other callbacks.
    :param allow_changes: As for `ResumeCallback`.
    :param trusted: As for `ResumeCallback`, and for the model's ``load``.
    :param load_kwargs: For the model's ``load``, such as ``device``, fitted Q-iteration's ``dataset``, or a
        ``learning_rate`` schedule that this script's functions do not define.
    """
    directory, secrets, checkpoint = CheckpointDirectory(Path(folder).expanduser()), secrets or {}, None
    if directory.path.is_dir():
        with directory.acquire_lock():
            checkpoint = directory.open_newest(secrets, trusted=trusted)
    if checkpoint is None:
        raise CheckpointError(
            f"There is no checkpoint in {folder}. Pass the directory that `ResumeCallback` was given."
        )
    if not directory.initial_model_file.exists():
        raise CheckpointError(f"{directory.initial_model_file} is missing. Run the script that started the run again.")
    run = checkpoint.read_part("run")
    schedules = run["settings"]["schedules"]
    # A file is read as data. A Minari id is not loaded automatically, since loading it imports what its metadata names.
    if (dataset := run["dataset"]) is not None and (trusted or dataset == "random" or Path(dataset).is_file()):
        load_kwargs.setdefault("dataset", dataset)
    try:
        if "learning_rate" in schedules and "learning_rate" not in load_kwargs:
            load_kwargs["learning_rate"] = _rebuild_schedule("learning_rate", schedules, secrets, trusted)
        env = maybe_make_env(env, 0) if isinstance(env, str) else env
        agent_class = _find_agent_class(run["class"], trusted)
        model = agent_class.load(directory.initial_model_file, env=env, trusted=trusted, **load_kwargs)  # type: ignore[arg-type]
        for name in DERIVED_SCHEDULE_NAMES:
            schedule = getattr(model, name, None)
            if isinstance(getattr(schedule, "value_schedule", schedule), SampledSchedule):
                setattr(model, name, _rebuild_schedule(name, schedules, secrets, trusted))
    except ValueError as error:
        raise CheckpointError(f"The run in {folder} cannot be resumed with these arguments: {error}") from error
    if not isinstance(callback, list):
        callback = [callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)]
    options = {name: run["options"][name] for name in ("every", "save_env")}
    resume_callback = ResumeCallback(folder, secrets=secrets, allow_changes=allow_changes, trusted=trusted, **options)
    resume_callback._restores_step_zero = True
    return model.learn(run["total_timesteps"], [resume_callback, *callback], progress_bar=progress_bar, **run["learn"])


def _find_agent_class(name: str, trusted: bool) -> type[BaseAgent]:
    builder = ObjectBuilder(trusted=trusted)
    # sb3_qext's classes are stored without a module, and are imported when they are first used.
    cls = import_object(name) if name.isidentifier() else builder.resolve_name(name, expected_base=BaseAgent)
    builder.raise_if_unavailable("it")
    if not (isinstance(cls, type) and issubclass(cls, BaseAgent)):
        raise ValueError(f"`{name}` is not the class of an sb3_qext agent.")
    return cls


def _rebuild_schedule(name: str, schedules: Mapping[str, SavedNodes], secrets: Secrets, trusted: bool) -> object:
    """Build the schedule from this script's own code, since the samples in the model's file only approximate it."""
    try:
        return load_value(schedules[name], {}, secrets, trusted=trusted)
    except (KeyError, ValueError) as error:
        raise ValueError(f"pass the run's schedule as `{name}=...`, since {str(error).removesuffix('.')}.") from None
