"""Compares sb3_qext with its peers on the same workloads. Nothing else should be running.

    make speed                               # installs the peers, and runs every row
    python benchmarks/speed cartpole predict # some rows; needs the `peers` group

Each workload is a process of its own, bound to the row's cores. It starts, warms up, and then alternates with the
others. A ratio is the first workload's time over this one's, round by round.
"""

import argparse
import statistics

from measurement import Measurement, measure_workloads
from rows import ROWS


def format_result(name: str, result: Measurement, reference: Measurement, unit_count: int, unit: str) -> str:
    ratios = [baseline / actual for baseline, actual in zip(reference.seconds, result.seconds, strict=True)]
    seconds = statistics.median(result.seconds)
    speed = f"{unit_count / seconds:,.0f} {unit}/s" if unit else f"{seconds:.2f} s"
    spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    details = f"start-up {result.startup_seconds:4.1f} s   {result.update_count} updates per round"
    return f"  {name:16}{speed:>20}{spread:>28}   {details}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, help="rounds of each workload; by default from 1 to 9, by the row")
    parser.add_argument("--skip", nargs="+", default=[], metavar="WORKLOAD", help="such as SBX")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; the rows are {', '.join(ROWS)}")

    for key in arguments.rows or ROWS:
        row = ROWS[key]
        print(f"{key}: {row.title}, on {row.core_count} core{'s' * (row.core_count > 1)}", flush=True)
        workloads = {name: prepare for name, prepare in row.workloads.items() if name not in arguments.skip}
        round_count = arguments.rounds or row.round_count
        results = measure_workloads(workloads, row.unit_count, row.core_count, round_count, row.busy_core_count)
        for name, result in results.items():
            print(format_result(name, result, next(iter(results.values())), row.unit_count, row.unit), flush=True)


if __name__ == "__main__":
    main()
