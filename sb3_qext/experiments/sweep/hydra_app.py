"""Runs ``sb3-qext train`` as a Hydra application."""

import sys
from argparse import Namespace
from pathlib import Path

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path_from_sources, get_args_parser
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.utils import UNSAFE_DISABLE_EXECUTION_CHECKS

from sb3_qext.experiments.config.overrides import get_override_key, quote_override
from sb3_qext.experiments.config.settings import register_schema
from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.sweep.task import run_task
from sb3_qext.extras import format_install_hint

_CONFIG_PATH = "pkg://sb3_qext.conf"
_CONFIG_NAME = "config"
_PLUGIN_BY_OVERRIDE = {
    "hydra/launcher=slurm": "submitit",
    "hydra/launcher=submitit_local": "submitit",
    "hydra/launcher=submitit_slurm": "submitit",
}


def run_hydra_app(arguments: list[str]) -> None:
    """:param arguments: The command line after ``train``."""
    register_schema()
    options = get_args_parser().parse_intermixed_args(arguments)
    if not options.shell_completion:
        quoted = {override: quote_override(override) for override in options.overrides}
        options.overrides = [quoted[override] for override in options.overrides]
        arguments = [quoted.get(argument, argument) for argument in arguments]
    _check_plugins_installed(options.overrides)
    if _config_requests_multirun(options):
        arguments = ["-m", *arguments]
    # The configs are the user's own code, and a _target_ may name any module, so there is no allowlist.
    decorate = hydra.main(_CONFIG_PATH, _CONFIG_NAME, execution_whitelist=UNSAFE_DISABLE_EXECUTION_CHECKS)
    original_argv = sys.argv
    # Hydra reads its arguments from sys.argv only.
    sys.argv = [original_argv[0], *arguments]
    try:
        decorate(run_task)()
    finally:
        sys.argv = original_argv


def _check_plugins_installed(overrides: list[str]) -> None:
    """Hydra would report only that a config of the plugin is missing."""
    for override in overrides:
        module_name = _PLUGIN_BY_OVERRIDE.get(override)
        if module_name and not any(module_name in plugin.__module__ for plugin in Plugins.instance().discover()):
            raise UsageError(format_install_hint(module_name))


def _config_requests_multirun(options: Namespace) -> bool:
    """Hydra reads ``hydra.mode`` from the command line and the primary config only, not from an experiment file."""
    keys = set(map(get_override_key, options.overrides))
    if options.multirun or "hydra.mode" in keys:
        return False
    if not (options.config_dir or options.config_path or keys & {"experiment", "hydra.searchpath"}):
        return False
    sources = [options.config_path or _CONFIG_PATH]
    if options.config_dir:
        sources.append(f"file://{Path(options.config_dir).absolute()}")
    loader = ConfigLoaderImpl(create_config_search_path_from_sources(sources))
    try:
        config = loader.load_configuration(options.config_name or _CONFIG_NAME, options.overrides, RunMode.MULTIRUN)
    except HydraException:
        # In MULTIRUN mode Hydra reports this same error. In RUN mode it would first reject any sweep override.
        return True
    return config.hydra.mode == RunMode.MULTIRUN
