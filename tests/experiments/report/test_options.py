"""``--baseline``, ``--label`` and ``--exclude``, reference policies, and ``load_results``."""

import pytest

import sb3_qext
from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.storage.references import Reference, add_references
from tests.experiments.report.synthetic_runs import (
    SWEEP,
    add_run,
    add_runs,
    build_report,
    parse_html_table,
    run_report_command,
)

TUNED_VARIANT = "dqn recipe.gamma=0.5"


@pytest.fixture(autouse=True)
def _add_sweep(project_directory):
    for command, finals in {"dqn": [1, 2], TUNED_VARIANT: [3, 4], "double_dqn": [5, 7]}.items():
        add_runs(command, finals)


def test_command_applies_baseline_labels_exclusions_and_references():
    references = [Reference("random", "toy", [], [0.0, 1.0]), Reference("my.pid", "toy", [], [6.0])]
    add_references(SWEEP, [*references, Reference("random", "other", [], [9.0])])
    labels = [f"--label={TUNED_VARIANT}=DQN (γ=0.5)", "--label=dqn=DQN", "--label=toy=Toy task", "--label=my.pid=PID"]
    html = run_report_command("--baseline", TUNED_VARIANT, "--exclude", "double*", "--goal", "2", *labels)
    ((comparison, final_return, _),) = parse_html_table(html, "effects")
    assert comparison.startswith("DQN vs. DQN (γ=0.5)")
    assert final_return.startswith("inconclusive −2.00")
    assert "baseline: DQN (γ=0.5)" in html
    assert parse_html_table(html, "left-out") == [
        [name, "double_dqn", "excluded", "It matches --exclude double*."] for name in ("4-run", "5-run")
    ]
    assert parse_html_table(html, "task-1-Toy-task-references") == [["random", "2", "0.50"], ["PID", "1", "6.00"]]
    assert [row[2] for row in parse_html_table(html, "task-1-Toy-task-goal")] == ["1", "2"]


def test_references_are_found_below_directory_and_can_be_excluded():
    add_references(SWEEP, [Reference(name, "toy", ["env.kwargs.size=3"], [2.0]) for name in ("random", "my.pid")])
    report = build_report(SWEEP.parent, exclude_patterns=["my.*"])
    assert [chart.reference_levels for chart in report.sections[0].curves] == [{"random env.kwargs.size=3": 2}] * 2
    assert [row[1:3] for row in report.exclusions_table.rows] == [["my.pid", "excluded"]]


def test_reference_line_uses_episodes_of_learning_curves():
    add_references(SWEEP, [Reference("random", "toy", [], [2.0], curve_returns=[3.0, 5.0])])
    section = build_report().sections[0]
    assert section.curves[0].reference_levels == {"random": 4}
    assert section.references["random"].mean_return == 2


def test_baseline_and_label_accept_algo_with_single_variant():
    add_runs("ppo recipe.n_steps=512", [1, 2])
    rows = build_report(baseline="ppo", labels=["ppo=PPO"]).comparison_table.rows
    assert {row[1] for row in rows} == {"PPO"}
    add_runs("ppo recipe.n_steps=256", [1, 2])
    with pytest.raises(UsageError, match="--baseline 'ppo' matches no variant"):
        build_report(baseline="ppo")


def test_baseline_accepts_label():
    rows = build_report(baseline="Double", labels=["double_dqn=Double"]).comparison_table.rows
    assert [row[:2] for row in rows] == [[TUNED_VARIANT, "Double"], ["dqn", "Double"]]


@pytest.mark.parametrize(
    ("pattern", "expected_count"), [("dqn", 2), ("dqn*", 4), ("3-run", 1), ("maze", 1), ("dqn net=[4]", 1)]
)
def test_exclude_matches_variant_task_or_directory(pattern, expected_count):
    add_run("rainbow", task="maze")
    if "net" in pattern:
        add_run("dqn net=[4]")
    assert len(build_report(exclude_patterns=[pattern]).excluded_runs) == expected_count


def test_duplicate_of_excluded_run_is_included():
    add_run("dqn", seed=0, final=9)
    report = build_report(exclude_patterns=["0-run"])
    assert [run.final_return for run in report.runs if run.variant == "dqn"] == [2, 9]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "duble_dqn"}, "--baseline 'duble_dqn' matches no variant.*Did you mean 'double_dqn'"),
        ({"baseline": "dqn", "exclude_patterns": ["dqn"]}, "--baseline 'dqn' matches no variant with a finished run"),
        ({"exclude_patterns": ["duble_dqn"]}, "--exclude 'duble_dqn' matches no .*Did you mean 'double_dqn'"),
        ({"labels": ["duble_dqn=A"]}, "--label 'duble_dqn' matches no .*Did you mean 'double_dqn'"),
        ({"labels": ["dqn"]}, "expects VARIANT=TEXT"),
        ({"labels": ["dqn= "]}, "has no text"),
        ({"labels": ["double_dqn=dqn"]}, "Labels must differ"),
    ],
)
def test_invalid_option_raises_usage_error(options, message):
    with pytest.raises(UsageError, match=message):
        build_report(**options)


def test_load_results_returns_row_per_run_with_differing_settings():
    add_run(seed=5, status="failed")
    with pytest.warns(UserWarning, match=r"omitted these runs: 6-run \(failed\)"):
        results = sb3_qext.load_results("sweep")
    assert results.to_dict("list") == {
        "variant": ["dqn", "dqn", TUNED_VARIANT, TUNED_VARIANT, "double_dqn", "double_dqn"],
        "task": ["toy"] * 6,
        "seed": [0, 1] * 3,
        "final_return": [1, 2, 3, 4, 5, 7],
        "algo.double": [False] * 4 + [True] * 2,
        "recipe.gamma": [0.9, 0.9, 0.5, 0.5, 0.9, 0.9],
    }


def test_load_results_with_curves_returns_row_per_evaluation():
    columns = {"time/total_timesteps": [0, 5, 9], "time/train_seconds": [0, 1, 3], "eval/mean_reward": ["1", "", "8"]}
    add_run("rainbow", final=6, sweep="other", columns=columns)
    results = sb3_qext.load_results(SWEEP, "other", include_curves=True)
    assert len(results) == 14
    rainbow = results.query("variant == 'rainbow'")[["timesteps", "train_seconds", "mean_return", "final_return"]]
    assert rainbow.to_numpy().tolist() == [[0, 0, 1, 6], [9, 3, 8, 6]]


def test_load_results_rejects_missing_directory():
    with pytest.raises(FileNotFoundError, match="no runs in missing"):
        sb3_qext.load_results("missing")
    with pytest.raises(TypeError, match="at least one sweep directory"):
        sb3_qext.load_results()
