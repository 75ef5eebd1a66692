"""Times `sb3-qext report` on 2,000 synthetic runs, split over tasks, variants and seeds in several ways.

python benchmarks/report_speed.py
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from sb3_qext import recipe
from sb3_qext.experiments.storage.run_directory import RunDirectory, RunRecord

# Task count, variant count, seed count.
SHAPES = [(57, 7, 5), (5, 8, 50), (1, 200, 10), (10, 64, 3), (200, 2, 5), (1, 1000, 2), (1, 2, 1000)]
OPTIONS = ("double", "dueling", "noisy", "prioritized", "munchausen", "layer_norm", "clip", "wide", "deep", "soft")
ROW_COUNT = 200


def write_sweep(directory: Path, task_count: int, variant_count: int, seed_count: int) -> None:
    """Write a grid of boolean options, with files as large as those of 200,000 steps of training."""
    rng = np.random.default_rng(0)
    steps = np.arange(ROW_COUNT + 1) * 1000
    filler_lines = pd.DataFrame(rng.random((len(steps), 18))).add_prefix("train/").to_csv(index=False).splitlines()
    arguments = recipe("classic_control")
    for number, (seed, task, variant) in enumerate(
        itertools.product(range(seed_count), range(task_count), range(variant_count))
    ):
        options = {name: bool(variant >> bit & 1) for bit, name in enumerate(OPTIONS)}
        strength = 1 + 0.3 * options["double"] + 0.1 * options["dueling"] - 0.2 * options["noisy"]
        level = (task + 1) * 100 * (strength + rng.normal(0, 0.15))
        returns = level * (1 - np.exp(-steps / 5e4 * strength) + rng.normal(0, 0.04, len(steps)))
        seconds = steps / 2000 * (1 + 0.3 * sum(options.values()))
        results = {"final_return": level, "train_seconds": seconds[-1], "compiled": True, "scored_on": "evaluation"}
        overrides = sorted(f"algo.{name}=true" for name, is_enabled in options.items() if is_enabled)
        run = RunDirectory(directory / f"{number}-dqn-seed{seed}")
        run.create(
            RunRecord("dqn", overrides, f"Task{task}-v0", seed, "finished", results=results),
            {"algo": options, "recipe": arguments, "env": {"id": f"Task{task}-v0"}, "seed": seed},
        )
        lines = ["time/total_timesteps,time/train_seconds,eval/mean_reward"]
        lines += [f"{step},{seconds[row]},{'' if row % 5 else returns[row]}" for row, step in enumerate(steps)]
        run.progress_file.write_text("\n".join(map(",".join, zip(lines, filler_lines, strict=True))))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Tasks | Variants | Seeds | Runs | Seconds | CPU seconds | Page, MB |")
    for task_count, variant_count, seed_count in SHAPES:
        with tempfile.TemporaryDirectory() as directory:
            write_sweep(Path(directory), task_count, variant_count, seed_count)
            start, cpu_start = time.perf_counter(), sum(os.times()[2:4])
            subprocess.run(
                [sys.executable, "-m", "sb3_qext", "report", directory], check=True, stdout=subprocess.DEVNULL
            )
            seconds, cpu_seconds = time.perf_counter() - start, sum(os.times()[2:4]) - cpu_start
            megabytes = Path(directory, "report.html").stat().st_size / 1e6
        run_count = task_count * variant_count * seed_count
        measurements = f"{seconds:.1f} | {cpu_seconds:.1f} | {megabytes:.1f}"
        print(f"| {task_count} | {variant_count} | {seed_count} | {run_count:,} | {measurements} |", flush=True)


if __name__ == "__main__":
    main()
