"""Finish a run or a sweep from its checkpoints."""

import argparse

from sb3_qext.experiments.commands import add_trusted_option, parse_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=parse_path, metavar="DIR", help="the directory of a sweep or of one run")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="recipe.device, and the settings that config.yaml shows as <redacted>",
    )
    parser.add_argument("--jobs", type=int, help="the number of parallel jobs (default: limited by cores and memory)")
    add_trusted_option(parser)


def run_command(arguments: argparse.Namespace) -> None:
    from sb3_qext.experiments.sweep.resume import resume_directory

    resume_directory(arguments.directory.absolute(), arguments.overrides, arguments.jobs, trusted=arguments.trusted)
