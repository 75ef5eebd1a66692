"""Which runs are usable, and which of them form one variant."""

import json
import pickle
import shutil
import sys
from pathlib import Path, PureWindowsPath

import pytest

from sb3_qext.experiments.report.loading import format_run_name, load_runs
from sb3_qext.experiments.report.run_groups import group_runs
from tests.experiments.report.synthetic_runs import (
    SWEEP,
    add_run,
    add_runs,
    build_report,
    parse_html_table,
    run_report_command,
)


def count_runs(*directories):
    groups_by_task = group_runs(load_runs(*map(Path, directories or [SWEEP]))[0])
    return {task: {group.name: len(group.runs) for group in groups} for task, groups in groups_by_task.items()}


def test_variant_name_has_distinguishing_overrides():
    for gamma in (0.5, 0.99):
        add_runs(f"dqn algo.double=true recipe.gamma={gamma} total_timesteps=10", [1, 2])
    assert count_runs() == {"toy": {f"dqn algo.double=true recipe.gamma={gamma}": 2 for gamma in (0.5, 0.99)}}


def test_device_does_not_split_variant():
    add_run("dqn recipe.device=cpu", 0)
    add_run("dqn recipe.device=auto", 1)
    add_run("dqn", 2, config={"algo.device": "cuda:1"})
    assert count_runs() == {"toy": {"dqn": 3}}


def test_task_dependent_settings_do_not_split_variant():
    for algo in ("dqn", "rainbow"):
        add_run(algo, task="easy", config={"recipe.gamma": 0.5, "total_timesteps": 10})
        add_run(f"{algo} total_timesteps=99", task="hard", sweep="other")
    add_run("dqn recipe.gamma=0.1", task="tuned")
    add_run("rainbow recipe.gamma=0.2", task="tuned")
    assert count_runs(SWEEP, "other") == {task: {"dqn": 1, "rainbow": 1} for task in ("easy", "tuned", "hard")}


def test_variant_name_is_kept_on_task_without_other_variants():
    add_run("dqn recipe.gamma=0.5", task="both")
    add_run("dqn recipe.gamma=0.6", task="both")
    add_run("dqn recipe.gamma=0.6", task="one")
    assert count_runs()["one"] == {"dqn recipe.gamma=0.6": 1}


def test_variant_name_has_override_exclusive_to_its_algo():
    add_run("dqn")
    add_run("rainbow recipe.gamma=0.5")
    assert list(count_runs()["toy"]) == ["dqn", "rainbow recipe.gamma=0.5"]


def test_equal_settings_from_different_commands_form_one_variant():
    add_run("dqn algo.double=true", seed=0)
    add_run("double_dqn recipe.gamma=0.9", seed=1)
    add_run("double_dqn checkpoint.every=5 eval.video_every=9 threads=2", seed=2, config={"wandb.group": "x"})
    assert count_runs() == {"toy": {"double_dqn": 3}}


def test_edited_config_file_creates_new_variant():
    add_run(seed=0, config={"recipe.gamma": 0.001})
    add_run(seed=1, config={"recipe.gamma": 0.01})
    add_run(seed=2, config={"recipe.gamma": 0.01, "recipe.tau": 0.5})
    assert list(count_runs()["toy"]) == [
        "dqn recipe.gamma=0.001 recipe.tau=unset",
        "dqn recipe.gamma=0.01 recipe.tau=unset",
        "dqn recipe.gamma=0.01 recipe.tau=0.5",
    ]


def test_run_without_newer_keys_is_grouped_with_variant():
    add_run(seed=0)
    add_run(seed=1, config={"env.game": None, "env.protocol": "standard", "algo.new": False, "eval.new": 3})
    add_run("dqn recipe.max_grad_norm=null")
    assert count_runs() == {"toy": {"dqn": 2, "dqn recipe.max_grad_norm=null": 1}}


def test_format_1_run_is_grouped_with_variant_with_explicit_defaults():
    defaults = {"normalize_rewards": False, "noise_sigma": 0.5, "epsilon_greedy": "auto", "noise_interval": 1}
    config = {f"recipe.{name}": value for name, value in defaults.items()}
    add_run(seed=0, format_version=1)
    add_run(seed=1, config=config)
    add_run(seed=2, config=config | {"recipe.noise_sigma": 0.3})
    assert count_runs() == {"toy": {"dqn recipe.noise_sigma=0.5": 2, "dqn recipe.noise_sigma=0.3": 1}}


def test_setting_interpolated_from_seed_does_not_split_variant():
    for seed in (0, 1, 10):
        add_run(seed=seed, config={"env.kwargs.layout": f"maze-{seed}"})
    assert count_runs() == {"toy": {"dqn": 3}}


def test_protocol_is_part_of_task_name():
    for protocol in ("sticky", "noops"):
        add_run(f"dqn env.game=Pong env.protocol={protocol}", task="atari (Pong)")
    assert count_runs() == {f"atari (Pong) env.protocol={protocol}": {"dqn": 1} for protocol in ("sticky", "noops")}


def test_changed_code_splits_variant_with_warning():
    add_runs("dqn", [1, 2], code_hashes={"my_envs": "e" * 16})
    for seed, code_hash in enumerate(["a" * 16] * 3 + ["b" * 16]):
        add_run("softmax_dqn", seed, code_hashes={"my_envs": "e" * 16, "my_methods": code_hash})
    old_name, new_name = (f"softmax_dqn code.my_methods={letter * 8}" for letter in "ab")
    assert count_runs() == {"toy": {"dqn": 2, old_name: 3, new_name: 1}}
    assert next(build_report().list_warnings()).startswith("The code of my_methods differs between runs")
    assert "The code of" not in " ".join(build_report(exclude_patterns=[old_name]).list_warnings())


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"code_hashes": {"my_envs": "b"}, "task": "other"}, "The code of my_envs differs between runs"),
        ({"code_hashes": {"my_envs": "a+b"}}, "The code was edited before these runs were resumed: 1-run"),
        ({}, "Some runs of dqn recorded no code hash"),
        ({"versions": {"sb3-qext": "0.6"}}, "dqn pools runs of sb3-qext 0.5 and 0.6"),
    ],
)
def test_possibly_different_code_produces_warning(fields, expected):
    add_run(seed=0, code_hashes={"my_envs": "a"}, versions={"sb3-qext": "0.5"})
    add_run(seed=1, **fields)
    assert expected in " ".join(build_report().list_warnings())


def test_repeated_directory_counts_once_and_copy_is_duplicate():
    add_runs("dqn", [1, 2])
    assert load_runs(SWEEP, SWEEP.absolute(), SWEEP / "0-run")[1] == []
    shutil.copytree(SWEEP, "copy")
    runs, excluded_runs = load_runs(SWEEP, Path("copy"))
    assert [run.name for run in runs] == ["sweep/0-run", "sweep/1-run"]
    assert (excluded_runs[0].name, excluded_runs[0].status) == ("copy/0-run", "duplicate")
    assert "sweep/0-run" in excluded_runs[0].reason


def test_run_names_are_portable_for_windows_paths():
    first, second, other_drive = map(PureWindowsPath, (r"C:\runs\a", r"c:\Runs\b", r"D:\runs"))
    assert format_run_name(first / "0-dqn", [first]) == "0-dqn"
    assert format_run_name(second / "0-dqn", [first, second]) == "b/0-dqn"
    assert format_run_name(other_drive / "0-dqn", [first, other_drive]) == "D:/runs/0-dqn"


def test_unusable_runs_are_listed_and_not_averaged():
    add_run(seed=0, final=10.0)
    add_run(seed=0, final=999.0)
    statuses = ["failed", "running", "pending", "interrupted", "pruned"]
    for seed, status in enumerate(statuses, start=1):
        add_run(seed=seed, final=999.0, status=status)
    add_run(seed=6, final=None)
    add_run(seed=7, final=float("nan"))
    add_run(seed=8).record_file.write_text('{"format_version": 99}')
    add_run(seed=9).record_file.write_text('{"format_version": 1, "al')
    add_run(seed=10).progress_file.unlink()
    add_run(seed=11).config_file.write_text("!!python/object/apply:os.getcwd []")
    add_run(seed=12, columns={"time/total_timesteps": [10, 0]})
    (SWEEP / "sweep.json").write_text(json.dumps({"runs": ["0-run", "99-deleted"]}))

    report = build_report()
    assert [run.final_return for run in report.runs] == [10]
    rows = report.exclusions_table.rows
    assert [row[2] for row in rows] == [*statuses, *["no score"] * 2, *["unreadable"] * 5, "missing", "duplicate"]
    assert "version 99" in rows[7][3]
    assert next(report.list_warnings()).startswith("14 runs left out")


def test_sweep_without_finished_runs_gets_report(capsys):
    add_run(status="failed", error="FloatingPointError: the loss is not finite")
    (SWEEP / "sweep.json").write_text("{")
    failed, corrupt = parse_html_table(run_report_command("--export", "paper"), "left-out")
    assert failed == ["0-run", "dqn", "failed", "FloatingPointError: the loss is not finite"]
    assert corrupt[:3] == ["sweep.json", "", "unreadable"]
    assert "2 runs left out" in capsys.readouterr().out


def test_report_opens_no_model_and_imports_no_user_module():
    class MarkerPickle:
        def __reduce__(self):
            return Path.touch, (Path("unpickled").absolute(),)

    run = add_run(config={"algo._target_": "marker_module.Agent"}, launch_dir=str(Path.cwd()), format_version=1)
    Path("marker_module.py").write_text("open('imported', 'w')")
    sys.path.insert(0, str(Path.cwd()))
    for name in ("model.zip", "vecnormalize.pkl", "replay_buffer.pkl"):
        (run.path / name).write_bytes(pickle.dumps(MarkerPickle()))
    # An audit hook cannot be removed, so it is disabled through this list.
    opened_paths, is_recording = set(), [True]
    sys.addaudithook(lambda event, arguments: is_recording and event == "open" and opened_paths.add(str(arguments[0])))
    try:
        run_report_command()
    finally:
        is_recording.clear()
    assert {Path(path).name for path in opened_paths if "0-run" in path} == {"run.json", "config.yaml", "progress.csv"}
    assert not Path("unpickled").exists()
    assert not Path("imported").exists()


def test_output_option_rejects_non_html_file():
    with pytest.raises(SystemExit, match=r"ends in \.html"):
        run_report_command("--output", str(add_run().record_file))
