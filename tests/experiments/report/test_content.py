"""The comparisons of a report, and the numbers in its findings, tables and charts."""

import itertools
import shlex
from pathlib import Path

import numpy as np
import pytest

from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.report.export import list_tables
from sb3_qext.experiments.report.normalization import OBSERVED_SOURCE
from sb3_qext.experiments.report.run_data import Curve
from sb3_qext.experiments.report.seed_commands import build_seed_commands
from sb3_qext.experiments.report.tuning_roles import write_tuning_roles
from sb3_qext.experiments.storage.run_directory import write_json
from tests.experiments.helpers import IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, train
from tests.experiments.report.synthetic_runs import (
    OFFSETS,
    SWEEP,
    add_run,
    add_runs,
    build_report,
    format_rows,
    parse_html_table,
    record_commands,
    run_report_command,
)


def summarize_comparisons(table):
    """Return each row's variant, baseline, change, and the difference and verdict of the final return."""
    return [(*row[:3], row[5].value, row[6]) for row in table.rows]


def test_leave_one_out_ablation_compares_against_variant_without_component():
    for algo, level in {"dqn": 10, "rainbow": 100, "no_noisy": 130, "no_n_step": 99.5}.items():
        add_runs(algo, level + OFFSETS)
    report = build_report()
    assert summarize_comparisons(report.comparison_table) == [
        ("rainbow", "no_n_step", "algo.n_steps: 1 → 3", 0.5, "inconclusive"),
        ("rainbow", "no_noisy", "algo.noisy: false → true", -30, "worse"),
        ("rainbow", "dqn", "4 settings differ", 90, "better"),
    ]
    assert report.findings[:2] == [
        "rainbow is better than dqn in final return and area under curve (5 seeds).",
        "rainbow is worse than no_noisy in final return and area under curve (5 seeds).",
    ]
    assert report.findings[2].startswith("With 5 seeds, 2 of 6 tests are inconclusive")


def test_additions_and_swept_values_compare_against_default_variant():
    levels = {"double_dqn": 40, "dqn recipe.gamma=0.5": -10, "dqn recipe.gamma=0.7": 0, "dqn": 10, "n_step_dqn": 70}
    for command, level in levels.items():
        add_run(command, final=level)
    assert [row[1:4] for row in summarize_comparisons(build_report().comparison_table)] == [
        ("dqn", "algo.n_steps: 1 → 3", 60),
        ("dqn", "algo.double: false → true", 30),
        ("dqn", "recipe.gamma: 0.9 → 0.7", -10),
        ("dqn", "recipe.gamma: 0.9 → 0.5", -20),
    ]


def test_grid_averages_each_option_over_its_pairs():
    gains = {"double": 10, "dueling": 0.25, "noisy": -20}
    for flags in itertools.product([False, True], repeat=3):
        overrides = [f"algo.{name}={str(flag).lower()}" for name, flag in zip(gains, flags, strict=True)]
        add_runs(" ".join(["dqn", *overrides]), np.dot(flags, list(gains.values())) + OFFSETS[:4])
    report = build_report()
    assert summarize_comparisons(report.comparison_table) == [
        ("algo.double=true", "algo.double=false", "mean of 4 pairs", 10, "better"),
        ("algo.dueling=true", "algo.dueling=false", "mean of 4 pairs", 0.25, "inconclusive"),
        ("algo.noisy=true", "algo.noisy=false", "mean of 4 pairs", -20, "worse"),
    ]
    assert sorted(row[2].value for row in report.pairs_table.rows) == [-20] * 4 + [0.25] * 4 + [10] * 4
    assert format_rows(report.improvement_table)[0] == ["algo.double=true", "algo.double=false", "1.00"]


def test_grid_counts_each_seed_once():
    # gamma has no effect, so the four pairs repeat the same runs. One run is missing.
    for gamma, level in {0.1: 0, 0.2: 10, 0.3: 20, 0.4: 1000}.items():
        add_runs(f"dqn recipe.gamma={gamma}", level + np.array([0, 2, 1][: 2 if gamma == 0.4 else 3]))
        add_runs(f"double_dqn recipe.gamma={gamma}", level + np.array([5, 7, 6]))
    (row,) = [row for row in build_report().comparison_table.rows if row[2] == "mean of 4 pairs"]
    assert (row[4], row[5].value, row[6]) == ("3", pytest.approx(5), "inconclusive")
    assert row[5].high == pytest.approx(5 + 2.776 * (2 / 3) ** 0.5, abs=0.01)


def test_other_agent_classes_are_labeled_by_variant_name():
    for algo, final in {"dqn": 1, "softmax_dqn": 3, "ppo": 0}.items():
        add_run(algo, final=final)
    report = build_report(baseline="dqn")
    assert [row[:3] for row in report.comparison_table.rows] == [
        ["softmax_dqn", "dqn", "another agent class"],
        ["ppo", "dqn", "another agent class"],
    ]
    assert build_report(exclude_patterns=["softmax_dqn"]).comparison_table.rows[0][:2] == ["dqn", "ppo"]
    settings = report.sections[0].settings_table
    assert settings.rows[2][settings.columns.index("algo.double")] == "unset"


def test_effect_on_one_task_gets_verdict_on_that_task_only():
    for task, gain in {"noisy": 50, "plain": 0.5, "sparse": -0.5}.items():
        add_runs("dqn", 10 + OFFSETS, task=task)
        add_runs("double_dqn", 10 + gain + OFFSETS, task=task)
    report = build_report()
    verdicts = {section.task: section.comparison_table.rows[0][6] for section in report.sections}
    assert verdicts == {"noisy": "better", "plain": "inconclusive", "sparse": "inconclusive"}
    assert report.findings[0].startswith("double_dqn is better than dqn in final return and area under curve on noisy")
    assert "the 8 tests" in report.describe_method()


def test_one_seed_gives_difference_without_interval():
    add_run("dqn", final=10)
    add_run("double_dqn", final=500)
    html = run_report_command()
    assert parse_html_table(html, "effects")[0][1] == "inconclusive +490.0 needs about 5 seeds"
    assert parse_html_table(html, "aggregates")[0] == ["double_dqn", "1", "500.0", "500.0", "250.0"]
    assert "One seed gives no interval" in html


def test_three_constant_seeds_give_no_significance_or_zero_width_interval():
    add_runs("dqn", [9] * 3)
    add_runs("double_dqn", [500] * 3)
    report = build_report()
    (finding,) = report.findings
    assert finding.startswith("No difference is established. With 3 seeds, 2 of 2 tests are inconclusive")
    assert not any("[" in cell for table in list_tables(report) for row in format_rows(table) for cell in row)
    assert report.seed_advice.startswith("About 4 seeds would decide 2 of the 2 inconclusive tests")


def test_identical_runs_are_reported_as_identical():
    add_runs("dqn", [1, 5, 3])
    add_runs("double_dqn", [1, 5, 3])
    add_runs("n_step_dqn", [5, 1, 3])
    report = build_report()
    assert {row[0]: row[6] for row in report.comparison_table.rows} == {
        "double_dqn": "identical",
        "n_step_dqn": "inconclusive",
    }
    assert report.findings[0].startswith("double_dqn and dqn are identical: every seed")


def test_capped_final_returns_are_tied_while_areas_differ():
    for algo, start in {"dqn": 100, "double_dqn": 300}.items():
        for seed, offset in enumerate(OFFSETS):
            add_run(algo, seed, 500, columns={"eval/mean_reward": [start + offset, 500]})
    assert build_report().findings == [
        "double_dqn is better than dqn in area under curve (5 seeds).",
        "All runs have the same score in 1 of 2 tests.",
    ]


@pytest.mark.parametrize("tasks", [["a"], ["a", "b", "c"]])
def test_intervals_stay_within_observed_returns(tasks):
    for task in tasks:
        add_runs("dqn", [500, 500, 200], task=task)
        add_runs("double_dqn", [0, 500, 10], task=task)
    report = build_report()
    maximum = 1 if report.is_normalized else 500
    for table, low, high in [
        (report.aggregates_table, 0, maximum),
        (report.comparison_table, -maximum, maximum),
        (report.improvement_table, 0, 1),
        (report.sections[0].results_table, 0, 500),
    ]:
        cells = [cell for column in table.estimates.values() for cell in column if cell.has_interval]
        assert cells
        assert all(low <= cell.low < cell.high <= high for cell in cells)
    for chart in report.curves or report.sections[0].curves:
        assert all(line.y.low.min() >= 0 and line.y.high.max() <= maximum + 1e-9 for line in chart.lines)
    assert ("Median" in report.aggregates_table.columns) == (len(tasks) == 3)


def test_improvement_interval_includes_one_half_when_test_is_inconclusive():
    # One outlier makes the test of the means inconclusive, while the bootstrap interval excludes 0.5.
    add_runs("dqn", np.arange(20))
    add_runs("double_dqn", [-1000, *(np.arange(19) + 15)])
    report = build_report()
    probability = report.improvement_table.rows[0][2]
    assert (report.comparison_table.rows[0][6], probability.low) == ("inconclusive", 0.5)
    assert probability.value > 0.9


@pytest.mark.parametrize(("outlier", "linear_limit"), [(20, None), (1e6, 100)])
def test_profile_axis_spans_every_run(outlier, linear_limit):
    add_runs("dqn", [500, 499, 498, 497, outlier])
    add_runs("double_dqn", [500, 500, 499, 498, 497])
    (chart,) = build_report().profiles
    line = chart.lines[0]
    assert outlier in line.x
    assert line.y.value == pytest.approx([1, 0.8, 0.6, 0.4, 0.2, 0, 0])
    assert chart.x_linear_limit == linear_limit


@pytest.mark.parametrize(("initial_returns", "expected_low"), [([-10, -20, -5000], -20), ([8, 8, 3], 3)])
def test_observed_scale_ignores_outlier_unless_range_would_be_empty(initial_returns, expected_low):
    add_run(task="other")
    for seed, initial_return in enumerate(initial_returns):
        add_run(seed=seed, final=8, columns={"eval/mean_reward": [initial_return, 8]})
    scale = build_report().aggregator.scales["toy"]
    assert (scale.low, scale.high) == (expected_low, 8)


def test_tasks_are_normalized_before_pooling():
    for task, size in {"small": 1, "large": 1000}.items():
        add_runs("dqn", [0.25 * size] * 3, task=task)
        add_runs("double_dqn", [size] * 3, task=task, columns={"time/total_timesteps": [0, 10 * size]})
    add_runs("dqn", [0] * 3, task="constant")
    add_runs("double_dqn", [0] * 3, task="constant")
    report = build_report()
    assert summarize_comparisons(report.comparison_table)[0][3:] == (0.75, "better")
    assert summarize_comparisons(report.sections[1].comparison_table)[0][3:] == (750, "inconclusive")
    assert format_rows(report.scales_table)[1] == ["large", "0.00", "1,000", OBSERVED_SOURCE]
    assert list(report.list_pooling_notes()) == ["Not pooled, since every return on them is the same: constant."]
    step_line, time_line = (chart.lines[1] for chart in report.curves)
    assert (step_line.x[20], step_line.y.value[20], time_line.x[20]) == pytest.approx((50, 0.5, 6))


def test_variant_with_missing_tasks_is_not_pooled():
    for task in ("a", "b", "c"):
        add_run("dqn", final=1, task=task)
        add_run("double_dqn", final=2, task=task)
    add_run("n_step_dqn", final=4, task="a")
    report = build_report()
    assert report.aggregator.ranking == ["double_dqn", "dqn"]
    assert list(report.list_pooling_notes()) == ["Not pooled here, since they lack a run on some task: n_step_dqn."]
    assert [row[0] for row in report.comparison_table.rows] == ["double_dqn"]
    assert [row[0] for row in report.sections[0].comparison_table.rows] == ["n_step_dqn", "double_dqn"]


def test_task_tables_list_returns_and_differing_settings():
    add_runs("dqn", [100, 200, 300])
    add_runs("double_dqn", [150, 400, 500], config={"recipe.tau": 0.5})
    report = build_report()
    (section,) = report.sections
    expected = ["dqn", "3", "200.0 [0.0, 448.4]", "100.0", "300.0", "100.0 [0.0, 224.2]", "12.0", "3"]
    assert format_rows(section.results_table)[0] == expected
    assert section.settings_table.rows == [["dqn", "false", "unset"], ["double_dqn", "true", "0.5"]]
    assert report.improvement_table.rows[0][2].value == pytest.approx(7 / 9)


def test_curve_area_weights_points_by_spacing():
    assert Curve(np.array([0, 10, 40]), np.array([0, 10, 10])).area == pytest.approx((50 + 300) / 40)


def test_mean_curve_covers_steps_common_to_all_seeds():
    for seed, (steps, returns) in enumerate([([0, 20], [0, 20]), ([5, 30], [1, 6])]):
        columns = {"time/total_timesteps": steps, "rollout/ep_rew_mean": returns}
        add_run(seed=seed, columns=columns, results={"scored_on": "training"})
    add_run("double_dqn")
    report = build_report()
    line = report.sections[0].curves[0].lines[0]
    assert (line.x.tolist(), line.y.value.tolist(), line.y.high.tolist()) == ([5, 20], [3, 12], [5, 20])
    assert next(report.sections[0].list_notes()).startswith("dqn had evaluation disabled")
    assert next(report.list_warnings()).endswith("so they are not comparable.")


def test_bias_is_tabulated_and_charted_against_swept_setting():
    for noise in (1, 4):
        bias = np.array([0, 20 * noise])
        curves = {"predicted_q": bias + 15, "discounted_return": 15, "bias": bias}
        add_run(f"dqn env.kwargs.noise={noise}", columns={f"overestimation/{name}": curves[name] for name in curves})
    add_run("rainbow")
    html = run_report_command()
    assert parse_html_table(html, "task-1-toy-bias") == [
        ["dqn env.kwargs.noise=1", "35.0", "15.0", "20.0", "10.0"],
        ["dqn env.kwargs.noise=4", "95.0", "15.0", "80.0", "40.0"],
    ]
    assert "<figcaption>Bias against env.kwargs.noise" in html
    (line,) = build_report().sections[0].bias_charts[0].lines
    assert (line.name, line.x.tolist(), line.y.value.tolist()) == ("dqn", [1, 4], [10, 40])


def test_goal_table_counts_failed_runs_as_slowest():
    curves = {"dqn": [[0, 9, 9], [9, 0, 0], [0, 0, 0]], "double_dqn": [[0, 8, 2], [0, 7, 8], [0, 0, 0]]}
    for algo, seed_curves in curves.items():
        for seed, returns in enumerate(seed_curves):
            columns = {
                "time/total_timesteps": [0, 10, 20],
                "time/train_seconds": [0, 1, 3],
                "eval/mean_reward": returns,
            }
            add_run(algo, seed, returns[-1], columns=columns, results={"reward_threshold": 8})
    (section,) = build_report().sections
    assert section.goal_table.title == "Reaching a return of 8 (the env's reward_threshold)"
    assert format_rows(section.goal_table) == [
        ["dqn", "3", "1", "1", "n/a", "n/a"],
        ["double_dqn", "3", "2", "1", "20.0", "3.00"],
    ]
    assert [chart.reference_levels for chart in section.curves] == [{"goal (8)": 8}] * 2


def test_goal_option_overrides_reward_threshold():
    add_run(task="cartpole (CartPole-v1)", results={"reward_threshold": 475})
    add_run(task="maze")
    assert [section.goal and section.goal.value for section in build_report().sections] == [475, None]
    assert [section.goal.value for section in build_report(goals=["CartPole-v1=200", "-5"]).sections] == [200, -5]
    with pytest.raises(UsageError, match=r"--goal 'mace' matches no task\. Did you mean 'maze'"):
        build_report(goals=["mace=1"])
    with pytest.raises(UsageError, match="finite number, got 'maze=nan'"):
        build_report(goals=["maze=nan"])


def test_seed_commands_repeat_recorded_commands_with_unused_seeds():
    sweep = SWEEP / "résumé, 1"
    add_runs("dqn", [1, 2, 3], sweep=sweep)
    add_runs("double_dqn", [4, 5, 6], sweep=sweep)
    add_run(seed=3, status="failed", sweep=sweep)
    record_commands("-m algo=dqn seed=0,1", "algo=dqn --multirun seed=2,3", "algo=x --config-dir c", sweep=sweep)
    report = build_report()
    assert report.seed_advice.startswith("About 4 seeds")
    overrides = ["seed=range(4,5)", "output_dir='sweep/résumé, 1'"]
    assert list(map(shlex.split, report.seed_commands)) == [
        ["sb3-qext", "train", "-m", "algo=dqn", *overrides],
        ["sb3-qext", "train", "-m", "algo=x", *overrides, "--config-dir", "c"],
    ]


def test_seed_command_omits_excluded_algo():
    for index, algo in enumerate(["dqn", "double_dqn", "ppo"]):
        add_run(algo, final=index)
    record_commands("-m algo=dqn,ppo,double_dqn per_algo.ppo.n_steps=8", "-m algo=ppo")
    assert build_report(exclude_patterns=["ppo*"]).seed_commands == [
        "sb3-qext train -m algo=dqn,double_dqn 'seed=range(1,5)' output_dir=sweep"
    ]


def test_tuning_report_has_short_names_validation_pairs_and_study_command():
    commands = ["ppo recipe.gamma=0.5 recipe.n_steps=8", "ppo", "dqn recipe.gamma=0.7 recipe.tau=0.1", "dqn"]
    runs = [add_run(command, final=index, sweep=SWEEP / "validation") for index, command in enumerate(commands)]
    roles = {run.path.name: role for run, role in zip(runs, ["tuned", "default"] * 2, strict=True)}
    write_tuning_roles(SWEEP / "validation", roles)
    write_json(SWEEP / "study.json", {"command": ["experiment=tune", "seed=7", "hydra.sweeper.n_validation_seeds=1"]})
    report = build_report()
    assert [(item.contrast.variant, item.contrast.baseline) for item in report.comparisons] == [
        ("tuned ppo", "default ppo"),
        ("tuned dqn", "default dqn"),
        ("tuned dqn", "tuned ppo"),
    ]
    assert report.seed_commands == [
        "sb3-qext train -m experiment=tune seed=7 hydra.sweeper.n_validation_seeds=5 output_dir=sweep"
    ]
    add_run("dqn", final=1, sweep=SWEEP / "trials")
    add_run("dqn recipe.gamma=0.7", final=2, sweep=SWEEP / "trials")
    assert build_report(SWEEP / "trials").seed_commands == []


def test_seed_command_adds_seeds_to_real_sweep():
    Path("conf/experiment").mkdir(parents=True)
    params = "{seed: range(1), algo: 'dqn,double_dqn'}"
    Path("conf/experiment/mine.yaml").write_text(f"# @package _global_\nhydra: {{sweeper: {{params: {params}}}}}")
    sweep = train(
        "experiment=mine", TOY_ENV_OVERRIDE, *IN_PROCESS_OVERRIDES, "total_timesteps=4", "--config-dir", "conf"
    )
    report = build_report(sweep)
    (command,) = build_seed_commands(report.runs, report.excluded_runs, seed_count=2)
    run_command(shlex.split(command)[1:])
    assert [run.record.seed for run in build_report(sweep).runs] == [0, 0, 1, 1]


def test_seed_command_has_placeholder_if_sweep_recorded_none():
    add_run("dqn", final=1)
    add_run("double_dqn", final=2)
    report = build_report()
    assert report.seed_advice.endswith("with its arguments in place of ORIGINAL_ARGUMENTS:")
    assert report.seed_commands == [
        "sb3-qext train -m ORIGINAL_ARGUMENTS 'seed=range(1,5)' output_dir=sweep/more-seeds"
    ]
