"""One job of a sweep as plain data: its settings, its record and its run directory."""

import copy
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any, Self, cast

from hydra.conf import HydraConf
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sb3_qext.experiments.config.class_defaults import (
    add_recorded_defaults,
    apply_class_defaults,
    is_baseline,
    remove_recipe_values,
)
from sb3_qext.experiments.config.overrides import get_override_key, parse_overrides
from sb3_qext.experiments.config.project_directory import add_import_directory
from sb3_qext.experiments.config.redaction import Redactor, flatten_config
from sb3_qext.experiments.config.saved_config import describe_differences, parse_settings, restore_secrets
from sb3_qext.experiments.config.settings import EnvSettings, Settings, check_settings, is_operational_setting
from sb3_qext.experiments.config.trust import authorize_run
from sb3_qext.experiments.config.variant_overrides import apply_variant_overrides, describe_unused_override
from sb3_qext.experiments.errors import UsageError, describe_error
from sb3_qext.experiments.storage.run_directory import (
    SWEEP_RECORD_NAME,
    RunDirectory,
    RunRecord,
    report_read_errors,
    require_empty_directory,
)

# These select the algo, the task or the seed. Any other override that affects the results defines a variant.
_NON_VARIANT_KEYS = {"algo", "env", "env.id", "env._target_", "env.game", "env.protocol", "experiment", "seed"}
# Marks the fallback values in conf/algo/dqn.yaml.
_CLASS_DEFAULT_PREFIX = "${oc.select:class_default,"
_EMPTY_RECIPE = "sb3"


@dataclass(frozen=True)
class Job:
    """``settings`` may contain secrets. ``config`` and ``record`` are redacted, and are what the job writes.

    :param launch_dir: The working directory for the job, against which its relative paths are resolved.
    :param allows_project_imports: False for a run from another user, which may use only allowlisted classes.
    :param trusted: Whether the user passed ``--trusted``, which lets the run's checkpoints and models run code.
    :param override_keys: The keys of the overrides from the command line and the sweeper.
    :param ignored_keys: Those that do not apply to this job's algo.
    """

    settings: Settings
    config: dict[str, Any]
    record: RunRecord
    redactor: Redactor
    directory: RunDirectory
    sweep_dir: Path | None
    launch_dir: str
    allows_project_imports: bool = True
    trusted: bool = False
    override_keys: frozenset[str] = frozenset()
    ignored_keys: frozenset[str] = frozenset()

    @classmethod
    def from_hydra(cls, config: DictConfig, hydra: HydraConf) -> Self:
        """Validate a composed ``config``, which has no ``hydra`` node, without building an env or an agent."""
        algo, env_choice = hydra.runtime.choices["algo"], hydra.runtime.choices["env"]
        try:
            per_algo = cast(dict[str, Any], OmegaConf.to_container(config.per_algo))
            config, overrides, ignored_keys = apply_variant_overrides(config, algo, hydra.overrides.task)
            settings = cast(Settings, OmegaConf.to_object(config))
        except OmegaConfBaseException as error:
            raise UsageError(str(error)) from error
        check_settings(settings)
        add_import_directory(hydra.runtime.cwd)
        chosen_keys = set(map(get_override_key, overrides))
        chosen_keys |= {f"recipe.{key}" for key in flatten_config(per_algo.get(algo, {}))}
        uses_baseline = False
        # An agent class that cannot be imported is reported when the job is built.
        with suppress(Exception):
            uses_baseline = is_baseline(settings)
            settings = add_recorded_defaults(_apply_defaults(settings, config, hydra, chosen_keys))
        recipe = hydra.runtime.choices["recipe"]
        if uses_baseline and "recipe" in chosen_keys and recipe != _EMPTY_RECIPE and _is_packaged("recipe", recipe):
            ignored_keys.add("recipe")
            overrides = [override for override in overrides if get_override_key(override) != "recipe"]
        is_sweep = hydra.mode == RunMode.MULTIRUN
        if ignored_keys and not is_sweep:
            raise UsageError(describe_unused_override(min(ignored_keys), [algo]))

        resolved = asdict(settings)
        del resolved["output_dir"], resolved["per_algo"]
        redactor = Redactor(resolved, str(OmegaConf.to_container(config)))
        env_name = _format_env_name(settings.env)
        record = RunRecord(
            algo=algo,
            overrides=sorted(_redact_override(line, redactor) for line in overrides if _defines_variant(line)),
            task=redactor.redact_text(f"{env_name}" if env_choice == "gym" else f"{env_choice} ({env_name})"),
            seed=settings.seed,
            launch_dir=hydra.runtime.cwd,
            secret_variables=redactor.find_secret_variables(resolved),
            is_baseline=uses_baseline,
        )
        return cls(
            settings=settings,
            config=redactor.redact_config(resolved),
            record=record,
            redactor=redactor,
            directory=RunDirectory(Path(hydra.runtime.output_dir)),
            sweep_dir=Path(hydra.runtime.cwd, hydra.sweep.dir) if is_sweep else None,
            launch_dir=hydra.runtime.cwd,
            override_keys=frozenset(map(get_override_key, hydra.overrides.task)),
            ignored_keys=frozenset(ignored_keys),
        )

    @classmethod
    def from_directory(
        cls,
        path: Path,
        secrets: Mapping[str, object] | None = None,
        trusted: bool = False,
        unused_keys: Collection[str] = (),
    ) -> Self:
        """Read the job that a run directory records. `authorize_run` describes ``trusted`` and ``unused_keys``.

        :param secrets: By dotted key, the values of the redacted settings that no environment variable supplies.
        """
        directory = RunDirectory(path.absolute())
        with report_read_errors(directory.path):
            record, config = directory.read_record(), directory.read_config()
            project_directory = authorize_run(directory, config, trusted=trusted, unused_keys=unused_keys)
            resolved = copy.deepcopy(config)
            restore_secrets(resolved, record.secret_variables, secrets or {})
            settings = parse_settings(resolved | {"output_dir": str(directory.path)})
            check_settings(settings)
        sweep_dir = directory.path.parent
        return cls(
            settings=settings,
            config=config,
            record=record,
            redactor=Redactor(resolved, " ".join(f"oc.env:{name}" for name in record.secret_variables.values())),
            directory=directory,
            sweep_dir=sweep_dir if (sweep_dir / SWEEP_RECORD_NAME).exists() else None,
            launch_dir=str(project_directory or Path.cwd()),
            allows_project_imports=project_directory is not None,
            trusted=trusted,
        )

    def has_finished(self) -> bool:
        """Raises `UsageError` if the run directory contains anything other than this job."""
        directory = self.directory
        if not directory.record_file.exists():
            require_empty_directory(directory.path)
            return False
        with report_read_errors(directory.path):
            record = directory.read_record()
            has_config = directory.config_file.exists()
            differences = describe_differences(directory.read_config(), self.config) if has_config else []
        if differences:
            raise UsageError(
                f"{directory.path} holds a run with other settings, and results are never overwritten: "
                f"{'; '.join(differences[:5])}. Choose another output_dir."
            )
        return record.status == "finished"

    def create_directory(self, wandb_group: str | None = None) -> None:
        """:param wandb_group: The group of the sweep's earlier runs."""
        group = self.config["wandb"]["group"] or wandb_group or self.wandb_group
        self.directory.create(replace(self.record, wandb_group=group), self.config)

    @property
    def wandb_group(self) -> str:
        """A recorded group is kept, even if the directory is renamed."""
        recorded = self.directory.read_record().wandb_group if self.directory.record_file.exists() else None
        return recorded or self.config["wandb"]["group"] or (self.sweep_dir or self.directory.path).resolve().name

    def enable_project_imports(self) -> None:
        """Add ``launch_dir`` to ``sys.path``, unless the run is from another user."""
        if self.allows_project_imports:
            add_import_directory(self.launch_dir)

    @contextmanager
    def report_setup_errors(self) -> Iterator[None]:
        """Convert an exception that is raised while the job is built into a `UsageError`."""
        try:
            yield
        except Exception as error:
            if os.environ.get("HYDRA_FULL_ERROR") == "1":
                raise
            message = f"Cannot run {self.record.variant} on {self.record.task}. {describe_error(error)}"
            raise UsageError(self.redactor.redact_text(message)) from None

    @contextmanager
    def open_cleanup_stack(self) -> Iterator[ExitStack]:
        """Yield the stack that closes the envs. An error in ``close`` is printed and does not change the status."""
        cleanup = ExitStack()
        try:
            yield cleanup
        finally:
            try:
                cleanup.close()
            except Exception as error:
                message = f"{self.directory.path.name}: closing an env raised {describe_error(error)}"
                print(self.redactor.redact_text(message), file=sys.stderr, flush=True)


def _apply_defaults(settings: Settings, config: DictConfig, hydra: HydraConf, chosen_keys: set[str]) -> Settings:
    """Replace the packaged values that the user did not choose with the defaults of the agent class.

    :param chosen_keys: The keys that overrides and ``per_algo`` set.
    """
    algo, recipe = hydra.runtime.choices["algo"], hydra.runtime.choices["recipe"]
    has_packaged_recipe = _is_packaged("recipe", recipe)
    if has_packaged_recipe and is_baseline(settings):
        settings = remove_recipe_values(settings, recipe, chosen_keys)
    # A packaged algo is a named variant, whose options are all fixed.
    is_named_variant = _is_packaged("algo", algo) and (algo != "dqn" or "algo" in chosen_keys)
    unresolved = cast(dict[str, object], OmegaConf.to_container(config.algo))
    unset_options = [name for name, value in unresolved.items() if str(value).startswith(_CLASS_DEFAULT_PREFIX)]
    is_default_recipe = has_packaged_recipe and "recipe" not in chosen_keys and not hydra.runtime.choices["experiment"]
    updated = apply_class_defaults(
        settings, [] if is_named_variant else unset_options, recipe if is_default_recipe else None
    )
    chosen_names = {key.split(".")[1] for key in chosen_keys if key.startswith("recipe.")}
    chosen_values = {name: value for name, value in settings.recipe.items() if name in chosen_names}
    return replace(updated, recipe=updated.recipe | chosen_values)


def _is_packaged(group: str, choice: str) -> bool:
    return files("sb3_qext.conf").joinpath(group, f"{choice}.yaml").is_file()


def _format_env_name(env: EnvSettings) -> str | None:
    if env.game is None:
        return env.id or env._target_
    return env.game if env.protocol in (None, "noop", "atari100k") else f"{env.game}, {env.protocol}"


def _redact_override(override: str, redactor: Redactor) -> str:
    """The parsed value is searched, because escape characters in the override's text could hide a secret."""
    if not redactor.secrets:
        return override.lstrip("+")
    (value,) = map(str, parse_overrides([override]).values())
    if (redacted := redactor.redact_text(value)) != value:
        return f"{get_override_key(override)}={redacted}"
    return redactor.redact_text(override.lstrip("+"))


def _defines_variant(override: str) -> bool:
    key = get_override_key(override)
    return key not in _NON_VARIANT_KEYS and not is_operational_setting(key)
