"""States the results of the comparisons in sentences."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

from sb3_qext.experiments.report.comparisons import Comparison
from sb3_qext.experiments.report.formatting import format_count, format_seed_counts, join_phrases
from sb3_qext.experiments.report.hypothesis_tests import MAX_SEED_COUNT
from sb3_qext.experiments.report.run_groups import METRICS
from sb3_qext.experiments.report.variants import group_by

_MAX_FINDINGS = 8
_MAX_NAMED_TASKS = 4


def list_findings(comparisons: Sequence[Comparison], task_count: int) -> list[str]:
    """Return the significant results, then the identical variants, then a count of the remaining results."""
    if not comparisons:
        return ["No two variants finished on the same task, so there is nothing to compare."]
    by_contrast = list(group_by(comparisons, lambda comparison: id(comparison.contrast)).values())
    # The list is truncated, so the largest differences come first.
    by_contrast.sort(key=lambda group: -max(abs(result.difference.value) for result in group[0].results.values()))
    significant = [sentence for group in by_contrast for sentence in _describe_differences(group, task_count)]
    identical = [sentence for group in by_contrast for sentence in _describe_identical_returns(group)]
    findings = []
    for sentences in (significant, identical):
        findings += sentences[:_MAX_FINDINGS]
        if omitted_count := len(sentences[_MAX_FINDINGS:]):
            findings.append(f"The tables have {format_count(omitted_count, 'more such result')}.")

    verdicts = [(result.verdict, comparison) for comparison in comparisons for result in comparison.results.values()]
    total = format_count(len(verdicts), "test")
    if tied_count := sum(verdict == "tied" for verdict, _ in verdicts):
        findings.append(f"All runs have the same score in {tied_count:,} of {total}.")
    if inconclusive := [comparison for verdict, comparison in verdicts if verdict == "inconclusive"]:
        seeds = format_seed_counts([count for comparison in inconclusive for count in comparison.seed_counts])
        prefix = "With" if significant else "No difference is established. With"
        findings.append(
            f"{prefix} {seeds}, {len(inconclusive):,} of {total} {'is' if len(inconclusive) == 1 else 'are'} "
            "inconclusive: the observed difference may be chance, and a real one may be hidden."
        )
    return findings


def recommend_seed_count(comparisons: Sequence[Comparison]) -> tuple[int | None, str]:
    """Return the seed count that would decide the most inconclusive tests per seed, and its description."""
    results = [result for comparison in comparisons for result in comparison.results.values()]
    seed_counts = [result.required_seed_count for result in results if result.verdict == "inconclusive"]
    feasible_counts = sorted(count for count in seed_counts if count is not None)
    if not seed_counts:
        return None, ""
    if not feasible_counts:
        return None, f"Differences as small as the inconclusive ones would need over {MAX_SEED_COUNT} seeds."
    seed_count = max(feasible_counts, key=lambda count: bisect_right(feasible_counts, count) / count)
    if all(min(comparison.seed_counts) == 1 for comparison in comparisons):
        return (
            seed_count,
            f"One seed gives no interval and no test. {seed_count} seeds can establish a large difference.",
        )
    decided_count = bisect_right(feasible_counts, seed_count)
    return seed_count, (
        f"About {seed_count} seeds would decide {decided_count:,} of the "
        f"{format_count(len(seed_counts), 'inconclusive test')}, if the observed differences are real."
    )


def _describe_differences(comparisons: Sequence[Comparison], task_count: int) -> Iterator[str]:
    """:param comparisons: Those of one contrast."""
    contrast = comparisons[0].contrast
    for verdict in ("better", "worse"):
        comparisons_by_metrics, seed_counts = defaultdict(list), []
        for comparison in comparisons:
            results = comparison.results
            if metrics := [METRICS[name].lower() for name in results if results[name].verdict == verdict]:
                comparisons_by_metrics[join_phrases(metrics)].append(comparison)
                seed_counts += comparison.seed_counts
        if seed_counts:
            details = "; and ".join(
                f"in {metrics} {_describe_scope(group)}" if task_count > 1 else f"in {metrics}"
                for metrics, group in comparisons_by_metrics.items()
            )
            seeds = format_seed_counts(seed_counts)
            yield f"{contrast.variant} is {verdict} than {contrast.baseline} {details} ({seeds})."


def _describe_identical_returns(comparisons: Sequence[Comparison]) -> Iterator[str]:
    identical = [comparison for comparison in comparisons if comparison.results["final"].verdict == "identical"]
    if identical:
        contrast = identical[0].contrast
        tasks = dict.fromkeys(task for comparison in identical for task in comparison.tasks)
        scope = "" if len(identical) == len(comparisons) else f" on {join_phrases(tasks)}"
        yield (
            f"{contrast.variant} and {contrast.baseline} are identical{scope}: every seed has the same learning curve "
            "and final return. Check that the change takes effect."
        )


def _describe_scope(comparisons: Sequence[Comparison]) -> str:
    tasks = [comparison.tasks[0] for comparison in comparisons if len(comparison.tasks) == 1]
    phrases = [f"on {task}" for task in tasks] if len(tasks) <= _MAX_NAMED_TASKS else [f"on each of {len(tasks)} tasks"]
    phrases += [f"on average over {len(item.tasks)} tasks" for item in comparisons if len(item.tasks) > 1]
    return join_phrases(phrases)
