"""Compare the runs of one or more sweeps in an HTML page."""

import argparse

from sb3_qext.experiments.commands import parse_path
from sb3_qext.experiments.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directories", type=parse_path, nargs="+", metavar="DIR", help="the directory of a sweep or of one run"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=parse_path,
        metavar="FILE",
        help="the page to write (default: report.html in the first DIR)",
    )
    parser.add_argument(
        "--baseline",
        metavar="VARIANT",
        help="compare every variant with this one (default: each with the variant that lacks its change)",
    )
    for option, metavar, description in (
        ("--label", "VARIANT=TEXT", "show a variant, task or reference policy under another name"),
        ("--exclude", "PATTERN", "leave out the runs whose variant, task or directory matches this glob"),
        ("--goal", "[TASK=]RETURN", "the return to reach (default: the env's reward_threshold)"),
    ):
        parser.add_argument(option, action="append", default=[], metavar=metavar, help=f"{description}; repeatable")
    parser.add_argument(
        "--reference-scores", type=parse_path, metavar="CSV", help="each task's low and high score, for normalization"
    )
    parser.add_argument(
        "--export",
        type=parse_path,
        metavar="DIR",
        help="also write figures as PDF and SVG, and tables as CSV and LaTeX",
    )
    parser.add_argument("--wandb", action="store_true", help="also create a W&B Report, or update this page's")


def run_command(arguments: argparse.Namespace) -> None:
    page_path = (arguments.output or arguments.directories[0] / "report.html").absolute()
    if page_path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--output must be a file name that ends in .html, got {arguments.output}.")

    from sb3_qext.experiments.report.content import Report
    from sb3_qext.experiments.report.export import export_report, write_page
    from sb3_qext.experiments.report.formatting import replace_unprintable

    report = Report(
        arguments.directories,
        reference_file=arguments.reference_scores,
        baseline=arguments.baseline,
        labels=arguments.label,
        exclude_patterns=arguments.exclude,
        goals=arguments.goal,
    )
    write_page(report, page_path)
    commands = [f"  {command}" for command in report.seed_commands]
    for line in filter(None, [*report.findings, *report.list_warnings(), report.seed_advice, *commands]):
        print(replace_unprintable(line))
    print(f"Report: {page_path}", flush=True)
    if arguments.export:
        export_report(report, arguments.export)
        print(f"Figures and tables: {arguments.export.absolute()}", flush=True)
    if arguments.wandb:
        from sb3_qext.experiments.report.wandb_report import publish_report

        print(f"W&B Report: {publish_report(report, page_path)}")
