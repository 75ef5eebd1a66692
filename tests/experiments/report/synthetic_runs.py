"""Writes run directories with synthetic results, and builds reports from them."""

import json
import re
from html import unescape
from pathlib import Path

import numpy as np
import yaml

from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.report.content import Report
from sb3_qext.experiments.storage.run_directory import RunDirectory, RunRecord, write_json

SWEEP = Path("sweep")
DEFAULT_OPTIONS = {"_target_": "sb3_qext.DQN", "double": False, "dueling": False, "noisy": False, "n_steps": 1}
ALGOS = {
    "double_dqn": {"double": True},
    "n_step_dqn": {"n_steps": 3},
    "rainbow": {"double": True, "dueling": True, "noisy": True, "n_steps": 3},
    "no_noisy": {"double": True, "dueling": True, "n_steps": 3},
    "no_n_step": {"double": True, "dueling": True, "noisy": True},
    "softmax_dqn": {"_target_": "my_methods.SoftmaxDQN", "temperature": 0.1},
}
MARKUP = '=1+1 <script>document.title="$\\bad{$"</script>{{ 7 * 7 }} 50% & a_b #^~|[x](y)'
# Per-seed offsets. Five seeds are enough for a significant result.
OFFSETS = np.array([-2.0, -1, 0, 1, 2])


def add_run(command="dqn", seed=0, final=1.0, *, task="toy", config=None, columns=None, sweep=SWEEP, **fields):
    """Write a finished run whose learning curve rises from 0 to ``final``.

    :param command: An algo and its overrides.
    :param config: The settings that config files would add, by dotted key.
    :param columns: Further or replaced columns of progress.csv.
    :param fields: Fields of the run record.
    """
    algo, *overrides = command.split()
    options = {"_target_": "stable_baselines3.PPO"} if algo == "ppo" else DEFAULT_OPTIONS | ALGOS.get(algo, {})
    settings = {"algo": dict(options), "recipe": {"gamma": 0.9}, "seed": seed}
    overridden = {key: yaml.safe_load(value) for key, value in (override.split("=") for override in overrides)}
    for dotted_key, value in ((config or {}) | overridden).items():
        *parents, name = dotted_key.split(".")
        node = settings
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    results = {"final_return": final, "train_seconds": 12.0, "compiled": True, "scored_on": "evaluation"}
    results |= fields.pop("results", {})
    fields = {"algo": algo, "overrides": overrides, "status": "finished", "is_baseline": algo == "ppo", **fields}
    record = RunRecord(task=task, seed=seed, results=results, **fields)

    directory = RunDirectory(Path(sweep, f"{len(list(Path(sweep).glob('*-run')))}-run"))
    # Faster than `RunDirectory.create`, which signs the config and flushes it to disk.
    directory.path.mkdir(parents=True)
    directory.record_file.write_text(json.dumps(vars(record)))
    directory.config_file.write_text(yaml.dump(settings, Dumper=yaml.CSafeDumper, sort_keys=False))
    progress = {"time/total_timesteps": [0, 10], "time/train_seconds": [0, 12], "eval/mean_reward": [0, final or 0]}
    progress |= columns or {}
    rows = [progress, *zip(*np.broadcast_arrays(*progress.values()), strict=True)]
    directory.progress_file.write_text("\n".join(",".join(map(str, row)) for row in rows))
    return directory


def add_runs(command, finals, **options):
    return [add_run(command, seed, float(final), **options) for seed, final in enumerate(finals)]


def add_runs_with_markup():
    for task in (MARKUP, "plain"):
        add_runs("dqn", 3 + OFFSETS, task=task, algo=f"_{MARKUP}", config={"note": MARKUP}, wandb_id="a'b")
        add_runs("dqn", 13 + OFFSETS, task=task, algo=MARKUP, config={"note": "-2+3"})
    add_run(seed=9, status="failed", error=f"[{MARKUP}\n\x1b[0m")


def record_commands(*commands, sweep=SWEEP):
    write_json(Path(sweep, "sweep.json"), {"runs": [], "commands": [command.split() for command in commands]})


def build_report(*directories, **options):
    return Report([Path(directory) for directory in directories or [SWEEP]], **options)


def run_report_command(*options):
    """Return the page's HTML."""
    run_command(["report", str(SWEEP), *options])
    return (SWEEP / "report.html").read_text(encoding="utf-8")


def parse_html_table(html, key):
    """Return the text of the cells in a table's body."""
    body = html.partition(f'<table id="{key}"')[2].partition("</table>")[0].partition("<tbody>")[2]
    rows = [re.findall(r"<t[hd]\b[^>]*>(.*?)</t[hd]>", row, re.S) for row in body.split("<tr")[1:]]
    return [[" ".join(unescape(re.sub("<[^>]+>", "", cell)).split()) for cell in row] for row in rows]


def format_rows(table):
    """Return the cells as the page shows them, without the cost of rendering its charts."""
    return [line[2:-2].replace("\\", "").split(" | ") for line in table.to_markdown().splitlines()[2:]]
