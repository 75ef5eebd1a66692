"""Chooses which variants to compare."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from sb3_qext.experiments.report.aggregation import ScoreAggregator
from sb3_qext.experiments.report.run_groups import RunGroup
from sb3_qext.experiments.report.variants import AGENT_CLASS_KEY, DISABLED_VALUES, UNSET, find_differing_keys, group_by

_DISABLED_OPTIONS = {("algo.distribution", "scalar"), ("algo.n_steps", "1")}
_MAX_LISTED_KEYS = 2
_MIN_AVERAGED_PAIRS = 3


@dataclass(frozen=True)
class Pair:
    """:param changes: For each setting that differs, its value in ``baseline`` and in ``variant``."""

    baseline: str
    variant: str
    changes: dict[str, tuple[str, str]]

    @property
    def is_single_change(self) -> bool:
        return len(self.changes) <= _MAX_LISTED_KEYS and AGENT_CLASS_KEY not in self.changes

    def describe_changes(self) -> str:
        if self.is_single_change:
            return ", ".join(f"{key}: {before} → {after}" for key, (before, after) in self.changes.items())
        return "another agent class" if AGENT_CLASS_KEY in self.changes else f"{len(self.changes)} settings differ"


@dataclass(frozen=True)
class Contrast:
    """One pair of variants, or the mean over disjoint pairs that make the same change in a grid."""

    pairs: list[Pair]

    @property
    def variant(self) -> str:
        return self.pairs[0].variant if len(self.pairs) == 1 else self._format_settings(side=1)

    @property
    def baseline(self) -> str:
        return self.pairs[0].baseline if len(self.pairs) == 1 else self._format_settings(side=0)

    @property
    def description(self) -> str:
        return self.pairs[0].describe_changes() if len(self.pairs) == 1 else f"mean of {len(self.pairs)} pairs"

    def _format_settings(self, side: int) -> str:
        return " ".join(f"{key}={values[side]}" for key, values in self.pairs[0].changes.items())


def find_contrasts(aggregator: ScoreAggregator, baseline: str | None) -> list[Contrast]:
    """Compare every variant with ``baseline``, or if that is None, with the variant that lacks its change."""
    if baseline is None:
        names = _find_ablation_pairs(aggregator)
    else:
        others = (variant for variant in aggregator.groups_by_variant if variant != baseline)
        names = [(baseline, variant) for variant in others if aggregator.find_common_tasks(baseline, variant)]

    def get_averaging_key(pair: Pair) -> Hashable:
        if not pair.is_single_change:
            return pair.baseline, pair.variant
        tasks = aggregator.find_common_tasks(pair.baseline, pair.variant)
        agent_class = aggregator.groups_by_variant[pair.baseline][tasks[0]].settings.get(AGENT_CLASS_KEY)
        return pair.describe_changes(), tasks, agent_class

    contrasts = []
    for pairs in group_by((_build_pair(aggregator, *pair) for pair in names), get_averaging_key).values():
        # The permutation test needs two separate sets of runs.
        are_disjoint = len({name for pair in pairs for name in (pair.baseline, pair.variant)}) == 2 * len(pairs)
        if len(pairs) >= _MIN_AVERAGED_PAIRS and are_disjoint:
            contrasts.append(Contrast(pairs))
        else:
            contrasts += [Contrast([pair]) for pair in pairs]
    return contrasts


def _find_ablation_pairs(aggregator: ScoreAggregator) -> list[tuple[str, str]]:
    """Return (baseline, variant) pairs. A variant with no neighbor is paired with the most compared variant."""
    groups_by_variant = aggregator.groups_by_variant
    order = {variant: index for index, variant in enumerate(groups_by_variant)}
    pairs: dict[frozenset[str], tuple[str, str]] = {}
    for groups in aggregator.groups_by_task.values():
        tuning_pairs = list(_find_tuning_pairs(groups))
        tuning_variants = {variant for pair in tuning_pairs for variant in pair}
        neighbors = (pair for pair in _find_neighbors(groups, order) if not tuning_variants.issuperset(pair))
        for pair in (*tuning_pairs, *neighbors):
            pairs.setdefault(frozenset(pair), pair)
    pair_counts = Counter(variant for pair in pairs for variant in pair)
    candidates = sorted(groups_by_variant, key=lambda variant: -pair_counts[variant])
    for unpaired in (variant for variant in groups_by_variant if not pair_counts[variant]):
        partners = (
            other for other in candidates if other != unpaired and aggregator.find_common_tasks(unpaired, other)
        )
        if (partner := next(partners, None)) is not None:
            task = aggregator.find_common_tasks(unpaired, partner)[0]
            groups = [groups_by_variant[name][task] for name in (partner, unpaired)]
            keys = find_differing_keys([group.settings for group in groups])
            baseline, variant = sorted(groups, key=lambda group: _rank_as_baseline(group, keys))
            pairs.setdefault(frozenset((unpaired, partner)), (baseline.name, variant.name))
    return list(pairs.values())


def _find_tuning_pairs(groups: Sequence[RunGroup]) -> Iterator[tuple[str, str]]:
    """Yield the pairs that a study's validation tests: each tuned algo with its defaults, and with the other algos."""
    runs = (run for group in groups for run in group.runs if run.tuning_role)
    for study_runs in group_by(runs, lambda run: run.path.parent).values():
        tuned, default = (
            {run.record.algo: run.label for run in study_runs if run.tuning_role == role}
            for role in ("tuned", "default")
        )
        yield from ((default[algo], label) for algo, label in tuned.items() if default.get(algo, label) != label)
        yield from combinations(dict.fromkeys(tuned.values()), 2)


def _find_neighbors(groups: Sequence[RunGroup], order: dict[str, int]) -> Iterator[tuple[str, str]]:
    """Yield the pairs that differ in one factor. Settings that always change together are one factor."""

    def encode_levels(key: str) -> tuple[int, ...]:
        levels: dict[str, int] = {}
        return tuple(levels.setdefault(group.settings.get(key, UNSET), len(levels)) for group in groups)

    keys_by_factor = group_by(find_differing_keys([group.settings for group in groups]), encode_levels)
    for factor, keys in keys_by_factor.items():
        other_factors = [levels for levels in keys_by_factor if levels is not factor]
        other_levels = [tuple(levels[index] for levels in other_factors) for index in range(len(groups))]
        for indices in group_by(range(len(groups)), other_levels.__getitem__).values():
            neighbors = [groups[index] for index in indices]
            baseline = min(
                neighbors,
                key=lambda group: (_rank_as_baseline(group, keys), _count_overrides(group), order[group.name]),
            )
            yield from ((baseline.name, group.name) for group in neighbors if group is not baseline)


def _count_overrides(group: RunGroup) -> int:
    return min(len(run.record.overrides) for run in group.runs)


def _rank_as_baseline(group: RunGroup, keys: Sequence[str]) -> tuple[bool, int]:
    """Another library's agent sorts first, and then the variant that disables most of ``keys``."""
    options = ((key, group.settings.get(key, UNSET)) for key in keys)
    disabled_count = sum(value in DISABLED_VALUES or (key, value) in _DISABLED_OPTIONS for key, value in options)
    return not group.runs[0].record.is_baseline, -disabled_count


def _build_pair(aggregator: ScoreAggregator, baseline: str, variant: str) -> Pair:
    tasks = aggregator.find_common_tasks(baseline, variant)
    before, after = (
        [aggregator.groups_by_variant[name][task].settings for task in tasks] for name in (baseline, variant)
    )
    keys = dict.fromkeys(key for settings in zip(before, after, strict=True) for key in find_differing_keys(settings))

    def format_value(settings_by_task: list[dict[str, str]], key: str) -> str:
        values = list(dict.fromkeys(settings.get(key, UNSET) for settings in settings_by_task))
        return values[0] if len(values) == 1 else f"{values[0]} (varies by task)"

    return Pair(baseline, variant, {key: (format_value(before, key), format_value(after, key)) for key in keys})
