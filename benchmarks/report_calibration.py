"""Measures how often a report claims a difference between equal variants, and how often it finds a real one.

    python benchmarks/report_calibration.py

Each trial simulates the runs of a sweep and tests the report's hypotheses: every variant against the baseline, in
final return and area under the curve, on each task and averaged over tasks. It writes report_calibration.csv.
"""

import argparse
import csv
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sb3_qext.experiments.report.hypothesis_tests import SIGNIFICANCE_LEVEL, Sample, Stratum, compute_adjusted_p_values

type Transform = Callable[[np.ndarray, np.random.Generator], np.ndarray]

# Each maps a run's standard normal latent score to its final return.
DISTRIBUTIONS: dict[str, Transform] = {
    "normal": lambda latent, rng: latent,
    "bimodal": lambda latent, rng: (latent > 0) + 0.03 * rng.normal(size=latent.shape),
    "capped": lambda latent, rng: np.minimum(latent, 0.0),
    "binary": lambda latent, rng: (latent > 0).astype(float),
}
# The correlation of the area under the curve with the latent score.
AREA_CORRELATION = 0.6


class Design(NamedTuple):
    """``effect_size`` is in standard deviations of the latent score. Variant i has it on task i − 1 only."""

    distribution: str
    seed_count: int
    task_count: int
    variant_count: int
    effect_size: float = 0.0


def simulate_scores(design: Design, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return scores of shape ``[variant, task, metric, seed]``, and the ``[variant, task]`` mask of real effects."""
    has_effect = np.eye(design.variant_count, design.task_count, k=-1, dtype=bool) & (design.effect_size > 0)
    latent, noise = rng.normal(size=(2, design.variant_count, design.task_count, design.seed_count))
    area = AREA_CORRELATION * latent + np.sqrt(1 - AREA_CORRELATION**2) * noise
    shift = design.effect_size * has_effect[..., None]
    # Centered on the threshold, so that the baseline of a large effect is neither always solved nor at the cap.
    offset = design.effect_size / 2 * has_effect.any(axis=0)[:, None]
    scores = np.stack([DISTRIBUTIONS[design.distribution](latent + shift - offset, rng), area + shift - offset], axis=2)
    return scores / np.ptp(scores, axis=(0, 2, 3), keepdims=True), has_effect


def find_significant_tests(scores: np.ndarray) -> np.ndarray:
    """Return a mask of shape ``[variant − 1, scope, metric]``. Several tasks add a last scope, their average."""
    samples = []
    for variant_scores in scores[1:]:
        strata = list(map(Stratum, variant_scores, scores[0], strict=True))
        samples += [Sample([stratum]) for stratum in strata] + ([Sample(strata)] if len(strata) > 1 else [])
    return (compute_adjusted_p_values(samples) <= SIGNIFICANCE_LEVEL).reshape(len(scores) - 1, -1, 2)


def measure_rates(design: Design, trial_count: int) -> tuple[float, float | None]:
    """Return the fraction of reports with any false claim, and the fraction of real effects found on their task."""
    rng = np.random.default_rng([list(DISTRIBUTIONS).index(design.distribution), *design[1:4], int(design.effect_size)])
    false_claim_count, detections = 0, []
    for _ in range(trial_count):
        scores, has_effect = simulate_scores(design, rng)
        is_claimed = find_significant_tests(scores).any(axis=-1)
        is_real = np.column_stack([has_effect[1:], has_effect[1:].any(axis=1)])[:, : is_claimed.shape[1]]
        false_claim_count += (is_claimed & ~is_real).any()
        detections += is_claimed[:, : design.task_count][has_effect[1:]].tolist()
    return false_claim_count / trial_count, np.mean(detections) if detections else None


def list_designs() -> list[Design]:
    null_designs = itertools.product(DISTRIBUTIONS, (3, 5, 10), (1, 3), (2, 4, 8), [0.0])
    # Three of four variants each help on one of three tasks, as in the demo.
    demo_designs = itertools.product(("normal", "bimodal", "capped"), (5, 6, 8, 10), [3], [5], (2.0, 3.0))
    single_designs = itertools.product(["normal"], (3, 4, 5, 10), [1], (2, 8), (2.0, 4.0))
    return list(itertools.starmap(Design, [*null_designs, *demo_designs, *single_designs]))


def get_trial_count(design: Design, base_count: int) -> int:
    if design.effect_size:
        return base_count // 2
    # These designs are the fastest: one comparison, with 252 permutations.
    return 5 * base_count if design[1:4] == (5, 1, 2) else base_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=2000, help="the base trial count per design")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_suffix(".csv"))
    arguments = parser.parse_args()
    with arguments.output.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*Design._fields, "trial_count", "false_claim_rate", "power"])
        for design in list_designs():
            trial_count = get_trial_count(design, arguments.trials)
            rates = ["" if rate is None else f"{rate:.4f}" for rate in measure_rates(design, trial_count)]
            writer.writerow([*design, trial_count, *rates])
            print(*design, *rates, flush=True)


if __name__ == "__main__":
    main()
