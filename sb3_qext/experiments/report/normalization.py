"""Normalizes the scores of different tasks to one scale."""

import csv
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.report.run_groups import RunGroup

OBSERVED_SOURCE = "the observed returns"
_COLUMN_NAMES = (
    {"task", "game", "env", "environment", "envid", "taskid", "id", "name"},
    {"low", "lower", "lowest", "min", "minimum", "random", "worst"},
    {"high", "higher", "highest", "max", "maximum", "human", "expert", "best"},
)
_MISSPELLING_SIMILARITY = 0.8


@dataclass(frozen=True)
class Scale:
    """The returns that normalize to 0 and to 1, and their source.

    :param row_name: The task's name as a reference file spells it.
    """

    low: float
    high: float
    source: str
    row_name: str = field(default="", compare=False)

    def normalize_returns(self, returns: np.ndarray) -> np.ndarray:
        return (returns - self.low) / (self.high - self.low or 1.0)


IDENTITY_SCALE = Scale(0.0, 1.0, "not normalized")


def choose_scales(groups_by_task: Mapping[str, Sequence[RunGroup]], reference_file: Path | None) -> dict[str, Scale]:
    """Prefer ``reference_file``, then recorded reference scores, then the observed range. One task needs no scale."""
    file_scales = _match_reference_scores(groups_by_task, reference_file) if reference_file else {}
    return {
        task: file_scales.get(task)
        or _get_recorded_scale(groups)
        or (_compute_observed_scale(groups) if len(groups_by_task) > 1 else IDENTITY_SCALE)
        for task, groups in groups_by_task.items()
    }


def list_task_aliases(task: str, group: RunGroup) -> list[str]:
    """Return the canonical names that select ``task``, the most specific first.

    Tasks are named like ``cartpole (CartPole-v1)``: the env config, and the env id or game.
    """
    recorded_name = group.runs[0].record.task
    env_config, _, env_name = recorded_name.partition(" (")
    env_ids = [group.settings.get(key, "null") for key in ("env.game", "env.id")]
    env_ids = [env_id for env_id in env_ids if env_id != "null"] + [env_name.removesuffix(")") or env_config]
    local_ids = [env_id.rpartition(":")[2] for env_id in env_ids]
    aliases = (task, recorded_name, *env_ids, *local_ids, *map(_strip_env_id, env_ids), env_config)
    return list(filter(None, map(canonicalize_name, aliases)))


def canonicalize_name(name: str) -> str:
    """Remove case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).casefold()


def _match_reference_scores(groups_by_task: Mapping[str, Sequence[RunGroup]], file: Path) -> dict[str, Scale]:
    scales = read_reference_scores(file)
    aliases = {task: list_task_aliases(task, groups[0]) for task, groups in groups_by_task.items()}
    matched = {
        task: scale
        for task, names in aliases.items()
        if (scale := next((scales[name] for name in names if name in scales), None))
    }
    matched_rows = {scale.row_name for scale in matched.values()}
    unused_names = [name for name, scale in scales.items() if scale.row_name not in matched_rows]
    for task in (task for task in aliases if task not in matched):
        for alias in aliases[task]:
            if close_matches := get_close_matches(alias, unused_names, n=1, cutoff=_MISSPELLING_SIMILARITY):
                raise UsageError(
                    f"{file} has no row for the task {task!r}, and its row {scales[close_matches[0]].row_name!r} "
                    "matches no task. Correct that name, or add a row for the task."
                )
    if groups_by_task and not matched:
        raise UsageError(f"{file} names none of the tasks, which are: {', '.join(groups_by_task)}.")
    return matched


def _get_recorded_scale(groups: Sequence[RunGroup]) -> Scale | None:
    for run in (run for group in groups for run in group.runs):
        if scores := run.record.results.get("reference_scores"):
            return Scale(scores["random"], scores["human"], "random and human scores")
    return None


def _compute_observed_scale(groups: Sequence[RunGroup]) -> Scale:
    # The curves count too. Otherwise, with similar final returns, noise would span the entire scale.
    returns_by_run = [
        np.append(run.curves["return"].values, run.final_return) for group in groups for run in group.runs
    ]
    minima, high = [returns.min() for returns in returns_by_run], max(returns.max() for returns in returns_by_run)
    # The median, since one outlier would compress all other scores of the task to nearly 1.
    low = float(np.median(minima))
    return Scale(low if low < high else min(minima), high, OBSERVED_SOURCE)


def _strip_env_id(env_id: str) -> str:
    """Remove the module, the namespace and the version."""
    return re.sub(r"^.*[:/]|(NoFrameskip|Deterministic)?-v\d+$", "", env_id)


def read_reference_scores(file: Path) -> dict[str, Scale]:
    """Return a scale for each row of a CSV file, by canonical task name."""
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeError as error:
        raise UsageError(f"{file} is not UTF-8 text. Save it as CSV UTF-8.") from error
    header_number, delimiter, columns = _find_header(lines, file)
    column_count = len(next(csv.reader([lines[header_number - 1]], delimiter=delimiter)))
    scales: dict[str, Scale] = {}
    game_scales: dict[str, Scale] = {}
    for line_number, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), start=1):
        if line_number <= header_number or not any(cell.strip() for cell in cells):
            continue
        location = f"{file}, line {line_number}"
        if len(cells) <= max(columns) or any(cell.strip() for cell in cells[column_count:]):
            raise UsageError(f"{location} has {len(cells)} cells, but the header has {column_count}.")
        name, low, high = (cells[column].strip() for column in columns)
        scale = Scale(
            _parse_number(low, delimiter, location), _parse_number(high, delimiter, location), file.name, name
        )
        if not canonicalize_name(name) or scale.low >= scale.high:
            raise UsageError(f"{location} needs a task name, and a low score below the high score.")
        if scales.setdefault(canonicalize_name(name), scale) != scale:
            raise UsageError(f"{location} gives {name} different scores than an earlier line.")
        # Only for Atari, since versions of other envs may have different returns.
        if re.search(r"^ALE/|NoFrameskip|Deterministic", name):
            game_scales[canonicalize_name(_strip_env_id(name))] = scale
    return game_scales | scales


def _find_header(lines: Sequence[str], file: Path) -> tuple[int, str, list[int]]:
    """Return the header's line number, the delimiter, and the column indices of the task, low and high."""
    for line_number, line in enumerate(lines, start=1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter))
            words = [re.sub("(score|return|reward|(?<=.)name)s?", "", canonicalize_name(cell)) for cell in cells]
            matches = [[column for column, word in enumerate(words) if word in names] for names in _COLUMN_NAMES]
            if all(matches):
                if len(matches[1]) > 1 or len(matches[2]) > 1:
                    raise UsageError(f"{file}, line {line_number} has several low or high columns. Keep one of each.")
                return line_number, delimiter, [columns[0] for columns in matches]
    raise UsageError(f"{file} needs a header with three columns: task, low and high (or game, random and human).")


def _parse_number(text: str, delimiter: str, location: str) -> float:
    digits = text.replace("−", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}" if delimiter != ";" else r"[-+]?[1-9]\d{0,2}[.,]\d{3}", digits):
        raise UsageError(
            f"{location}: {text} may have a decimal or a thousands separator. Omit the separator, or write 4 decimals."
        )
    if match := re.fullmatch(r"[-+]?[1-9]\d{0,2}([,.' \xa0\u202f])\d{3}(\1\d{3})*(?!\1)[.,]\d+", digits):
        digits = digits.replace(match[1], "")
    try:
        value = float(digits.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise UsageError(f"{location}: {text!r} is not a finite number, such as -1234.5.")
    return value
