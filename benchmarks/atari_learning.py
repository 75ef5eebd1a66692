"""Pong, MinAtar and Atari-100k: trains the missing runs in DIRECTORY, prints the scores and draws the curves.

    python benchmarks/atari_learning.py runs/atari --figure docs/images/atari.png

One seed of each run takes under three hours on one core in all. The script can be interrupted and resumed.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

MINATAR_GAMES = ("Breakout", "Asterix", "SpaceInvaders")
# For each panel, the overrides of each of its curves.
PANELS = {
    "Pong": {"n-step double dueling PER": ["experiment=pong"]},
    **{
        f"Atari-100k {game}": {"DER": ["env=atari100k", "algo=der", f"env.game={game}", "eval.episodes=3"]}
        for game in ("Qbert", "Freeway")
    },
    **{
        f"MinAtar {game}": {
            algo: ["env=minatar", f"env.game={game}", f"algo={algo.lower()}"] for algo in ("DQN", "Rainbow")
        }
        for game in MINATAR_GAMES
    },
}


def train_and_read_results(run_directory: Path, overrides: list[str]) -> tuple[dict, pd.DataFrame]:
    def read_record() -> dict:
        return json.loads((run_directory / "run.json").read_text())

    if not run_directory.exists() or read_record()["status"] != "finished":
        command = ["train", *overrides, "wandb.mode=disabled", f"output_dir={run_directory}"]
        subprocess.run([sys.executable, "-m", "sb3_qext", *command], check=True)
    return read_record()["results"], pd.read_csv(run_directory / "progress.csv", index_col="time/total_timesteps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--figure", type=Path, default=Path("atari.png"))
    arguments = parser.parse_args()

    figure, axes = plt.subplots(2, 3, figsize=(11, 6), layout="constrained")
    for (title, curves), panel in zip(PANELS.items(), axes.flat, strict=True):
        for name, overrides in curves.items():
            results, progress = train_and_read_results(
                arguments.output_directory / f"{title} {name}".replace(" ", "-"), overrides
            )
            training, evaluation = progress["rollout/ep_rew_mean"].dropna(), progress["eval/mean_reward"].dropna()
            (line,) = panel.plot(evaluation.index / 1000, evaluation, marker=".", label=name)
            panel.plot(training.index / 1000, training, color=line.get_color(), linestyle=":")
            final_returns = pd.Series(results["final_episode_returns"])
            print(
                f"{title}, {name}: final {final_returns.mean():.1f} ± {final_returns.std():.1f}, "
                f"training {training.iloc[-1]:.1f}, {results['train_seconds'] / 60:.0f} minutes"
            )
        panel.set(title=title, xlabel="thousand steps", ylabel="score")
        panel.legend(frameon=False)
    figure.suptitle("Solid: evaluation. Dotted: the last 100 training episodes.", fontsize="medium")
    figure.savefig(arguments.figure, dpi=100)


if __name__ == "__main__":
    main()
