"""``references.json``: the returns of policies that do not learn, which the report draws as reference lines."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean

from sb3_qext.experiments.storage.run_directory import report_read_errors, write_json

REFERENCES_NAME = "references.json"


@dataclass(frozen=True)
class Reference:
    """The episodes of one policy on one task, with the seeds of the runs' final evaluation.

    :param name: ``random``, or the dotted path of a controller.
    :param task: Equal to `RunRecord.task`.
    :param overrides: The ``env`` and ``eval`` overrides that differ between the runs of ``task``. The reference
        applies to the runs that have all of them.
    :param curve_returns: The returns with the episode seeds of the learning curves. Empty if ``eval.episodes=0``.
    """

    name: str
    task: str
    overrides: list[str]
    episode_returns: list[float]
    curve_returns: list[float] = field(default_factory=list)

    @property
    def mean_return(self) -> float:
        return fmean(self.episode_returns)

    @property
    def mean_curve_return(self) -> float:
        """The value to compare with learning curves. All curves share the sampling error of their fixed episodes."""
        return fmean(self.curve_returns or self.episode_returns)


def read_references(directory: Path) -> list[Reference]:
    if not (file := directory / REFERENCES_NAME).exists():
        return []
    with report_read_errors(directory):
        return [_parse_reference(**entry) for entry in json.loads(file.read_bytes())["references"]]


def add_references(directory: Path, references: Iterable[Reference]) -> None:
    """Replace the stored references that have the same name, task and overrides, and keep the others."""
    merged = {
        (reference.name, reference.task, *reference.overrides): asdict(reference)
        for reference in (*read_references(directory), *references)
    }
    write_json(directory / REFERENCES_NAME, {"references": list(merged.values())})


def _parse_reference(
    name: str, task: str, overrides: list[str], episode_returns: list[float], curve_returns: Sequence[float] = ()
) -> Reference:
    if not episode_returns:
        raise ValueError(f"the reference {name!r} in {REFERENCES_NAME} has no episode_returns")
    return Reference(
        str(name),
        str(task),
        list(map(str, overrides)),
        list(map(float, episode_returns)),
        list(map(float, curve_returns)),
    )
