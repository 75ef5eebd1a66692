"""Loads the runs and reference policies of a report, and applies ``--exclude``, ``--label`` and ``--baseline``."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sb3_qext.experiments.report.loading import list_matchable_names, load_runs
from sb3_qext.experiments.report.name_matching import build_unknown_name_error, matches_pattern, parse_labels
from sb3_qext.experiments.report.run_data import ExcludedRun, Run
from sb3_qext.experiments.report.variants import group_by
from sb3_qext.experiments.storage.references import Reference, read_references


@dataclass(frozen=True)
class Selection:
    """Tasks, references and ``baseline`` are named by their labels.

    :param references: Their ``task`` is that of the run records.
    """

    runs: list[Run]
    excluded_runs: list[ExcludedRun]
    references: list[Reference]
    excluded_references: list[Reference]
    baseline: str | None


def select_runs(
    directories: Sequence[Path], *, exclude_patterns: Sequence[str], label_options: Sequence[str], baseline: str | None
) -> Selection:
    """Raise ``UsageError`` for an option that matches nothing, since a typo would silently change the report."""
    runs, excluded_runs = load_runs(*directories, exclude_patterns=exclude_patterns)
    references = _load_references(directories, runs)
    reference_names = [reference.name for reference in references]

    name_lists = [*map(list_matchable_names, runs), *map(_list_excluded_run_names, excluded_runs)]
    # Variants first, then tasks, then directories.
    matchable_names = [names[index] for index in range(4) for names in name_lists if index < len(names)]
    for pattern in exclude_patterns:
        if not matches_pattern(pattern, matchable_names + reference_names):
            noun = "variant, task or run directory"
            raise build_unknown_name_error("--exclude", pattern, noun, matchable_names + reference_names)
    excluded_names = {
        name for name in reference_names if any(matches_pattern(item, [name]) for item in exclude_patterns)
    }
    excluded_references = [reference for reference in references if reference.name in excluded_names]

    names = dict.fromkeys([*(run.variant for run in runs), *(run.task for run in runs), *reference_names])
    aliases = _find_algo_aliases(runs, [*matchable_names, *reference_names])
    label_parts = (option.partition("=") for option in label_options)
    labels = parse_labels([aliases.get(name, name) + separator + text for name, separator, text in label_parts], names)
    runs = [replace(run, label=labels[run.variant], task=labels[run.task]) for run in runs]
    references = [replace(item, name=labels[item.name]) for item in references if item.name not in excluded_names]
    if baseline is not None:
        label_by_name = {run.label: run.label for run in runs} | {run.variant: run.label for run in runs}
        if baseline not in label_by_name:
            baseline = aliases.get(baseline, baseline)
        if baseline not in label_by_name:
            raise build_unknown_name_error("--baseline", baseline, "variant with a finished run", label_by_name)
        baseline = label_by_name[baseline]
    return Selection(runs, excluded_runs, references, excluded_references, baseline)


def _find_algo_aliases(runs: Sequence[Run], reserved_names: Sequence[str]) -> dict[str, str]:
    """Map each algo that has a single variant to that variant's name, such as ``ppo`` to ``ppo recipe.n_steps=512``."""
    return {
        algo: algo_runs[0].variant
        for algo, algo_runs in group_by(runs, lambda run: run.record.algo).items()
        if algo not in reserved_names and len({run.variant for run in algo_runs}) == 1
    }


def _list_excluded_run_names(run: ExcludedRun) -> tuple[str, ...]:
    record_names = (run.record.variant, run.record.task) if run.record else ()
    return run.matchable_names or (*record_names, run.name, Path(run.name).name)


def _load_references(directories: Sequence[Path], runs: Sequence[Run]) -> list[Reference]:
    """Search from each of ``directories`` down to its runs. The first of several equal references is kept."""
    roots = [directory.resolve() for directory in directories]
    candidates = dict.fromkeys([*roots, *(path for run in runs for path in (*run.path.parents, run.path))])
    references: dict[tuple[str, ...], Reference] = {}
    for directory in candidates:
        if any(directory.is_relative_to(root) for root in roots):
            for reference in read_references(directory):
                references.setdefault((reference.task, reference.name, *reference.overrides), reference)
    return list(references.values())
