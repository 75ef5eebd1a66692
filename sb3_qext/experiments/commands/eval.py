"""Evaluate a run's model on the env that it was trained on, and optionally record a video."""

import argparse

from sb3_qext.experiments.commands import add_trusted_option, parse_path, resolve_run_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", type=parse_path, metavar="RUN", help="a run directory, or wandb-artifact://ENTITY/PROJECT/NAME:ALIAS"
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="changes to recipe.device and the env and eval settings, such as env.protocol=sticky or eval.epsilon=0.05",
    )
    parser.add_argument("--episodes", type=int, help="the number of episodes (default: the run's eval.final_episodes)")
    parser.add_argument("--best", action="store_true", help="evaluate best_model.zip instead of the final model")
    parser.add_argument("--video", type=parse_path, metavar="FILE.mp4", help="also write the first episode as a video")
    add_trusted_option(parser)


def run_command(arguments: argparse.Namespace) -> None:
    from sb3_qext.experiments.run.saved_runs import evaluate_run

    overrides = arguments.overrides
    if arguments.episodes is not None:
        overrides = [*overrides, f"eval.final_episodes={arguments.episodes}"]
    path = resolve_run_source(arguments.source)
    print(evaluate_run(path, overrides, best=arguments.best, video_file=arguments.video, trusted=arguments.trusted))
