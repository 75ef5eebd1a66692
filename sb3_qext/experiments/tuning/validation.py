"""Compares the best settings with the defaults, and the algos with each other, on seeds that the search never used."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

import numpy as np

from sb3_qext.experiments.report.hypothesis_tests import Sample, Stratum, compare_samples
from sb3_qext.experiments.storage.run_directory import RunDirectory


class ValidationReturns(NamedTuple):
    """The final returns by seed. A run that did not finish has NaN."""

    tuned: list[float]
    default: list[float]


def read_final_return(run: RunDirectory) -> float:
    record = run.read_record()
    final_return = record.results["final_return"] if record.status == "finished" else None
    return math.nan if final_return is None else final_return


def format_comparison(returns_by_algo: Mapping[str, ValidationReturns], seeds: range) -> str:
    """All comparisons are tested as one family. A side with a failed run gets no verdict."""
    returns = {
        f"{side} {algo}": values for algo, sides in returns_by_algo.items() for side, values in sides._asdict().items()
    }
    lines = [f"Final return on {len(seeds)} fresh seeds ({seeds[0]} to {seeds[-1]}), as mean (lowest to highest):"]
    label_width = max(map(len, returns))
    lines += [f"  {label:<{label_width}}  {_summarize_returns(values)}" for label, values in returns.items()]
    pairs = [(f"tuned {algo}", f"default {algo}") for algo in returns_by_algo]
    pairs += [(f"tuned {second}", f"tuned {first}") for first, second in combinations(returns_by_algo, 2)]
    samples = {
        (label, baseline): Sample([Stratum(np.array([returns[label]]), np.array([returns[baseline]]))], np.ptp(pooled))
        for label, baseline in pairs
        if np.isfinite(pooled := [*returns[label], *returns[baseline]]).all()
    }
    results = dict(zip(samples, compare_samples(list(samples.values())), strict=True))
    for pair in pairs:
        description = results[pair][0].describe() if pair in results else "No verdict, because runs failed."
        if pair in results and returns[pair[0]] == returns[pair[1]]:
            description = "The final returns are identical on every seed."
        if pair in results and pair[1].startswith("default"):
            advice = {"worse": " Keep the defaults.", "better": ""}
            description += advice.get(results[pair][0].verdict, " These runs do not show that tuning helped.")
        lines.append(f"{pair[0].capitalize()} against {pair[1]}: {description}")
    return "\n".join(lines)


def _summarize_returns(returns: Sequence[float]) -> str:
    if failure_count := sum(not math.isfinite(value) for value in returns):
        return f"{failure_count} of {len(returns)} runs failed"
    return f"{fmean(returns):.2f} ({min(returns):.2f} to {max(returns):.2f})"
