"""Evaluate a random policy or your own controller on a sweep's tasks and seeds, for the report's reference lines."""

import argparse

from sb3_qext.experiments.commands import add_trusted_option, parse_path
from sb3_qext.experiments.console import quote_argument
from sb3_qext.experiments.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=parse_path, metavar="DIR", help="the directory of a sweep or of one run")
    parser.add_argument(
        "policies",
        nargs="+",
        metavar="POLICY",
        help="random, or the dotted path of a function from an observation to an action, such as my_module.controller. "
        "A class is instantiated for each episode and then called. A parameter named action_mask receives the mask. "
        "KEY=VALUE gives a setting that config.yaml shows as <redacted>",
    )
    add_trusted_option(parser)


def run_command(arguments: argparse.Namespace) -> None:
    names = [policy for policy in arguments.policies if "=" not in policy]
    secrets = [policy for policy in arguments.policies if "=" in policy]
    if not names:
        raise UsageError("Expected at least one POLICY: random, or a dotted path such as my_module.controller.")

    from sb3_qext.experiments.run.reference_policies import evaluate_references

    for line in evaluate_references(arguments.directory, names, secrets, trusted=arguments.trusted):
        print(line, flush=True)
    print(f"Report with: sb3-qext report {quote_argument(arguments.directory)}")
