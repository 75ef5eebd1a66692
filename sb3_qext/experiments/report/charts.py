"""The data of each line chart. ``figures`` draws them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sb3_qext.experiments.report.aggregation import ScoreAggregator
from sb3_qext.experiments.report.run_groups import RunGroup, Trend
from sb3_qext.experiments.report.statistics import Band, compute_standard_error_band

_POOLED_POINT_COUNT = 41
_MAX_THRESHOLDS = 81
_TIME_LABEL = "Training time (s)"
# An axis is logarithmic if its largest value is this many times the typical one.
_LOG_SCALE_RATIO = 20


@dataclass(frozen=True)
class Line:
    name: str
    x: np.ndarray
    y: Band
    is_dashed: bool = False


@dataclass(frozen=True)
class Chart:
    """A line chart.

    :param reference_levels: Horizontal lines, by name.
    :param is_stepped: Whether each value holds until the next x.
    :param x_linear_limit: If set, the x axis is logarithmic beyond this magnitude. Likewise ``y_linear_limit``.
    """

    key: str
    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    reference_levels: Mapping[str, float] = field(default_factory=dict)
    marker: str = ""
    is_stepped: bool = False
    x_linear_limit: float | None = None
    y_linear_limit: float | None = None

    @property
    def line_names(self) -> list[str]:
        return list(dict.fromkeys(line.name for line in self.lines))


def build_task_curves(
    key: str, task: str, groups: Sequence[RunGroup], reference_levels: Mapping[str, float]
) -> list[Chart]:
    step_lines = [_build_mean_line(group, "return") for group in groups]
    time_lines = [
        replace(line, x=group.interpolate_curves("seconds", line.x).mean(axis=1))
        for group, line in zip(groups, step_lines, strict=True)
        if group.has_curves("seconds")
    ]
    chart = Chart(key, task, _get_step_label(groups), "Return", step_lines, reference_levels)
    return _build_step_and_time_charts(chart, time_lines)


def build_pooled_curves(aggregator: ScoreAggregator, variants: Sequence[str]) -> list[Chart]:
    """Tasks with different budgets are aligned by the fraction of the budget."""
    groups_by_variant = {
        variant: {task: aggregator.groups_by_variant[variant][task] for task in aggregator.pooled_tasks}
        for variant in variants
    }
    budgets = {
        task: max(groups[task].get_step_range("return")[1] for groups in groups_by_variant.values()) or 1.0
        for task in aggregator.pooled_tasks
    }
    if len(set(budgets.values())) == 1:
        x_label = _get_step_label([group for groups in groups_by_variant.values() for group in groups.values()])
        x_max = max(budgets.values())
    else:
        x_label, x_max = "Percent of each task's steps", 100
    step_lines, time_lines = [], []
    for variant, groups in groups_by_variant.items():
        starts, ends = np.transpose(
            [np.divide(groups[task].get_step_range("return"), budgets[task]) for task in groups]
        )
        if starts.max() > ends.min():
            continue
        fractions = np.linspace(starts.max(), ends.min(), _POOLED_POINT_COUNT)
        steps = {task: fractions * budget for task, budget in budgets.items()}
        scores = aggregator.estimate_iqm_curve(variant, steps)
        step_lines.append(Line(variant, fractions * x_max, scores))
        if all(group.has_curves("seconds") for group in groups.values()):
            seconds = [group.interpolate_curves("seconds", steps[task]).mean(axis=1) for task, group in groups.items()]
            time_lines.append(Line(variant, np.mean(seconds, axis=0), scores))
    chart = Chart("pooled", f"{len(budgets)} tasks", x_label, "IQM of normalized score", step_lines)
    return _build_step_and_time_charts(chart, time_lines)


def build_profile_chart(aggregator: ScoreAggregator, variants: Sequence[str], *, is_normalized: bool) -> Chart:
    """The x axis spans every run. It turns logarithmic if outliers would compress the other runs to a few pixels."""
    scores_by_variant = {variant: np.concatenate(aggregator.get_scores(variant, "final")) for variant in variants}
    all_scores = np.concatenate(list(scores_by_variant.values()))
    margin = 0.03 * np.ptp(all_scores) or 0.5
    linear_limit = _choose_linear_limit(np.abs(all_scores).max(), np.median(np.abs(all_scores)))
    start = all_scores.min() - (margin if linear_limit is None else 0.1 * max(linear_limit, abs(all_scores.min())))
    lines = []
    for variant, scores in scores_by_variant.items():
        # A profile changes only at a run's score.
        jumps = np.unique(scores)
        jumps = jumps[np.linspace(0, len(jumps) - 1, min(len(jumps), _MAX_THRESHOLDS)).round().astype(int)]
        thresholds = np.array([start, *jumps, all_scores.max() + margin])
        lines.append(Line(variant, thresholds, aggregator.estimate_profile(variant, thresholds)))
    x_label = "Final normalized score τ" if is_normalized else "Final return τ"
    y_label = "Fraction of runs above τ"
    return Chart(
        "profiles", "Performance profiles", x_label, y_label, lines, is_stepped=True, x_linear_limit=linear_limit
    )


def build_value_chart(key: str, task: str, groups: Sequence[RunGroup]) -> Chart:
    """Chart the predicted Q-value and, dashed, the actual discounted return."""
    predicted_lines = [_build_mean_line(group, "predicted_q") for group in groups]
    return_lines = [_build_mean_line(group, "discounted_return") for group in groups]
    dashed_lines = [replace(line, y=Band.from_values(line.y.value), is_dashed=True) for line in return_lines]
    max_prediction, max_return = (
        max(np.abs(line.y.value).max(initial=1) for line in lines) for lines in (predicted_lines, return_lines)
    )
    return Chart(
        f"{key}-estimates",
        f"{task}: predicted Q and discounted return",
        _get_step_label(groups),
        "Predicted Q; return (dashed)",
        [*predicted_lines, *dashed_lines],
        y_linear_limit=_choose_linear_limit(max_prediction, max_return),
    )


def build_trend_chart(key: str, setting: str, trends: Mapping[str, Trend]) -> Chart:
    """Chart the mean bias over training against a setting."""
    lines = []
    for name, groups in trends.items():
        values = sorted(groups)
        points = [compute_standard_error_band(groups[value].compute_areas("bias")) for value in values]
        band = Band(*np.transpose([(point.value, point.low, point.high) for point in points]))
        lines.append(Line(name, np.array(values), band))
    return Chart(key, f"Bias against {setting}", setting, "Mean bias", lines, marker="o")


def _choose_linear_limit(max_magnitude: float, typical_magnitude: float) -> float | None:
    if 0 < _LOG_SCALE_RATIO * typical_magnitude < max_magnitude:
        return 10 ** np.floor(np.log10(typical_magnitude))
    return None


def _build_step_and_time_charts(step_chart: Chart, time_lines: Sequence[Line]) -> list[Chart]:
    charts = [
        replace(step_chart, key=f"{step_chart.key}-steps"),
        replace(step_chart, key=f"{step_chart.key}-time", x_label=_TIME_LABEL, lines=time_lines),
    ]
    return [chart for chart in charts if chart.lines]


def _build_mean_line(group: RunGroup, curve_name: str) -> Line:
    steps = group.select_steps(curve_name)
    return Line(group.name, steps, compute_standard_error_band(group.interpolate_curves(curve_name, steps)))


def _get_step_label(groups: Sequence[RunGroup]) -> str:
    counts_iterations = {group.runs[0].record.results.get("step_unit") == "iteration" for group in groups}
    return " or ".join("iterations" if flag else "environment steps" for flag in sorted(counts_iterations)).capitalize()
