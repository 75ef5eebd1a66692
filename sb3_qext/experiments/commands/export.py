"""Write a trained agent's deterministic policy as an ONNX file."""

import argparse
from pathlib import Path
from typing import Any

from sb3_qext.experiments.commands import add_trusted_option, parse_path, resolve_run_source
from sb3_qext.experiments.errors import UsageError, describe_trust_option
from sb3_qext.files import find_input_path

# Inference needs no replay buffer, and some buffer classes would need the env.
_NO_REPLAY_ARGUMENTS: dict[str, object] = {"buffer_size": 1, "replay_buffer_class": None, "replay_buffer_kwargs": {}}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", type=parse_path, help="a run directory, a model's zip, or wandb-artifact://ENTITY/PROJECT/NAME:ALIAS"
    )
    parser.add_argument("--best", action="store_true", help="export the run's best model instead of the final one")
    parser.add_argument("--output", "-o", type=parse_path, help="the file to write (default: next to the zip)")
    parser.add_argument(
        "--vec-normalize", type=parse_path, metavar="FILE", help="the statistics to embed (default: the run's own)"
    )
    parser.add_argument(
        "--no-vec-normalize", dest="vec_normalize", action="store_const", const=False, help="omit the statistics"
    )
    parser.add_argument(
        "--channels-last", action=argparse.BooleanOptionalAction, help="the layout of images (default: the env's)"
    )
    parser.add_argument("--include-q-values", action="store_true", help="add the Q-values as a second output")
    add_trusted_option(parser)


def run_command(arguments: argparse.Namespace) -> None:
    from sb3_qext.experiments.config.project_directory import add_import_directory
    from sb3_qext.experiments.config.trust import authorize_run
    from sb3_qext.experiments.storage.run_directory import RunDirectory, report_read_errors

    model_file = _find_model_file(resolve_run_source(arguments.source), arguments.best)
    directory, statistics, trusted = RunDirectory(model_file.parent), arguments.vec_normalize, arguments.trusted
    is_best, class_path = model_file == directory.get_model_file(best=True), None
    if directory.record_file.exists() and model_file == directory.get_model_file(best=is_best):
        with report_read_errors(directory.path):
            config = directory.read_config()
            class_path = config["algo"]["_target_"]
            # The zip has the agent's other settings, and `load` checks those.
            unused_keys = ["env", "eval", "recipe"]
            if project_directory := authorize_run(directory, config, trusted=trusted, unused_keys=unused_keys):
                add_import_directory(project_directory)
                trusted |= directory.is_signed(model_file)
            if statistics is None and config["env"]["normalize"]:
                statistics = directory.get_statistics_file(best=is_best)
    if arguments.trusted:
        # The zip may name a class in the working directory.
        add_import_directory(Path.cwd())

    from sb3_qext.export.writing import export_onnx

    try:
        path = export_onnx(
            _load_model(model_file, class_path, use_saved_statistics=statistics is None, trusted=trusted),
            arguments.output or model_file.with_name(f"{model_file.name.removesuffix('.zip')}.onnx"),
            vec_normalize=statistics,
            channels_last=arguments.channels_last,
            include_q_values=arguments.include_q_values,
            trusted=arguments.trusted,
        )
    except (ValueError, OSError, ImportError) as error:
        raise UsageError(f"Cannot export {model_file}. {describe_trust_option(str(error))}") from error
    print(f"ONNX file: {path}")


def _find_model_file(source: Path, best: bool) -> Path:
    if source.is_dir():
        file = source / ("best_model.zip" if best else "model.zip")
        if not file.is_file():
            raise UsageError(f"There is no {file.name} in {source}. Pass the directory of one finished run, or a zip.")
        return file
    if best:
        raise UsageError(f"--best needs a run directory, and {source} is not one.")
    # SB3's `save` appends the suffix, so users often omit it.
    if (file := find_input_path(source, ".zip")).is_file():
        return file
    raise UsageError(f"{source} does not exist.")


def _load_model(file: Path, class_path: str | None, *, use_saved_statistics: bool, trusted: bool) -> Any:
    from hydra.utils import get_class

    from sb3_qext.agents.serialization.model_archive import read_model_info
    from sb3_qext.experiments.config.class_defaults import get_family

    agent_class: Any = get_class(class_path) if class_path else object
    # The run may have trained SB3's DQN, whose zip `sb3_qext.DQN` can load.
    if get_family(agent_class) is None:
        agent_class = get_class(f"sb3_qext.{read_model_info(file).base_class_name}")
    return agent_class.load(
        file,
        device="cpu",
        custom_objects=_NO_REPLAY_ARGUMENTS,
        vec_normalize=None if use_saved_statistics else False,
        trusted=trusted,
    )
