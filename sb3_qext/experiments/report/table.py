"""A table of text, counts and estimates, and its CSV, LaTeX and Markdown forms. Each form escapes text."""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from sb3_qext.experiments.report.formatting import replace_unprintable
from sb3_qext.experiments.report.statistics import Bounds, Estimate

type Cell = str | int | Estimate

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    # At the start of a row, these would be parsed as arguments of the preceding \\.
    "[": "{[}",
    "*": "{*}",
    "→": r"$\rightarrow$",
}


@dataclass(frozen=True)
class Table:
    """:param key: The table's HTML id and the stem of its exported files."""

    key: str
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    @cached_property
    def estimates(self) -> dict[int, list[Estimate]]:
        """The columns that hold estimates, by column index."""
        columns = enumerate(zip(*self.rows, strict=True))
        return {index: list(cells) for index, cells in columns if isinstance(cells[0], Estimate)}

    def is_numeric(self, column: int) -> bool:
        return not isinstance(self.rows[0][column], str)

    @cached_property
    def _format_specs(self) -> dict[int, str]:
        """Three significant digits for a column's largest value, and at least one decimal below 1,000."""
        specs = {}
        for column, cells in self.estimates.items():
            magnitude = max((abs(cell.value) for cell in cells if math.isfinite(cell.value)), default=0.0) or 1.0
            decimals = min(max(2 - math.floor(math.log10(magnitude)), int(magnitude < 1000)), 12)
            specs[column] = "z.2e" if magnitude >= 1e9 else f"z,.{decimals}f"
        return specs

    def format_number(self, value: float, column: int) -> str:
        return format(value, self._format_specs[column]).replace("-", "−") if math.isfinite(value) else "n/a"

    def format_interval(self, cell: Estimate, column: int) -> str:
        """Add decimals if the two ends would otherwise look equal."""
        if not cell.has_interval:
            return ""
        low, high = (self.format_number(end, column) for end in (cell.low, cell.high))
        if low == high:
            decimals = max(1 - math.floor(math.log10(cell.high - cell.low)), 0)
            low, high = (f"{end:z,.{decimals}f}".replace("-", "−") for end in (cell.low, cell.high))
        return f"[{low}, {high}]"

    def compute_axis_limits(self, column: int, reference: float | None = None) -> Bounds:
        """Return limits that contain the column's intervals and samples, and ``reference``."""
        points = [
            point for cell in self.estimates[column] for point in (cell.value, cell.low, cell.high, *cell.samples)
        ]
        points = [point for point in (*points, reference) if point is not None and math.isfinite(point)]
        margin = 0.04 * (max(points) - min(points)) or 0.5
        return min(points) - margin, max(points) + margin

    def to_csv(self) -> str:
        """At full precision, with a column for each end of an interval."""
        buffer = io.StringIO()
        writer = csv.writer(buffer)
        writer.writerow(
            _escape_csv_formula(name + suffix)
            for index, name in enumerate(self.columns)
            for suffix in (("", " low", " high") if index in self.estimates else ("",))
        )
        writer.writerows([field for cell in row for field in _list_csv_fields(cell)] for row in self.rows)
        return buffer.getvalue()

    def to_latex(self) -> str:
        """A ``tabular`` for the booktabs package."""
        rows = self._format_cells(lambda text: "".join(_LATEX_ESCAPES.get(character, character) for character in text))
        alignment = "".join("r" if self.is_numeric(column) else "l" for column in range(len(self.columns)))
        header, *lines = (" & ".join(row).replace("−", "$-$") + r" \\" for row in rows)
        preamble = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule"]
        return "\n".join([*preamble, *lines, r"\bottomrule", r"\end{tabular}", ""])

    def to_markdown(self) -> str:
        header, *rows = self._format_cells(lambda text: re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", text))
        alignment = ["---:" if self.is_numeric(column) else "---" for column in range(len(self.columns))]
        return "\n".join(f"| {' | '.join(row)} |" for row in [header, alignment, *rows])

    def _format_cells(self, escape_text: Callable[[str], str]) -> list[list[str]]:
        """Return the header and the rows as text."""

        def format_cell(cell: Cell, column: int) -> str:
            if isinstance(cell, Estimate):
                return f"{self.format_number(cell.value, column)} {self.format_interval(cell, column)}".strip()
            return escape_text(replace_unprintable(str(cell)))

        return [[format_cell(cell, column) for column, cell in enumerate(row)] for row in [self.columns, *self.rows]]


def _list_csv_fields(cell: Cell) -> list[object]:
    if isinstance(cell, Estimate):
        return [float(number) if math.isfinite(number) else "" for number in (cell.value, cell.low, cell.high)]
    return [_escape_csv_formula(cell) if isinstance(cell, str) else cell]


def _escape_csv_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate ``text``."""
    line = replace_unprintable(text)
    return f"'{line}" if re.match(r"\s*[-+=@]", line) and not re.fullmatch(r"-[\d.]+(e-?\d+)?", line) else line
