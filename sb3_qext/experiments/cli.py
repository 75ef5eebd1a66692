"""The ``sb3-qext`` command."""

import argparse
import importlib
import pkgutil
import signal
import sys

from sb3_qext.experiments import commands
from sb3_qext.experiments.console import escape_unencodable_output
from sb3_qext.experiments.errors import CommandError
from sb3_qext.experiments.finalization import skip_finalization_on_success

_INTERRUPTED_EXIT_CODE = 128 + signal.SIGINT


def main() -> None:
    # A scheduler's SIGTERM triggers the same graceful shutdown as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, signal.default_int_handler)
    escape_unencodable_output()
    try:
        with skip_finalization_on_success():
            run_command(sys.argv[1:])
    except KeyboardInterrupt:
        print("Interrupted. Resume the run or sweep with `sb3-qext resume DIR`.", file=sys.stderr)
        sys.exit(_INTERRUPTED_EXIT_CODE)


def run_command(arguments: list[str]) -> None:
    try:
        _dispatch_command(arguments)
    except CommandError as error:
        sys.exit(str(error))


def _dispatch_command(arguments: list[str]) -> None:
    if arguments[:1] == ["train"]:
        from sb3_qext.experiments.sweep.hydra_app import run_hydra_app

        run_hydra_app(arguments[1:])
        return
    parser = argparse.ArgumentParser(prog="sb3-qext", description="Train and compare Q-learning agents.")
    parsers = parser.add_subparsers(dest="command", required=True)
    parsers.add_parser("train", help="Train one agent or a sweep. The remaining arguments are passed to Hydra.")
    for _, name, _ in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{name}")
        command_parser = parsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(command_parser)
        command_parser.set_defaults(run_command=command.run_command)
    # Only a command's parser supports `parse_intermixed_args`, which allows an option between two KEY=VALUE.
    selected_parser = parsers.choices.get(next(iter(arguments), ""))
    parsed = selected_parser.parse_intermixed_args(arguments[1:]) if selected_parser else parser.parse_args(arguments)
    parsed.run_command(parsed)
