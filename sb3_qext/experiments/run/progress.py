"""Writes ``progress.csv``. SB3's writer cannot append after a resume, and does not add a column atomically."""

import csv
import time
from contextlib import suppress
from numbers import Integral, Real
from pathlib import Path

from stable_baselines3.common.logger import KVWriter, filter_excluded_keys

from sb3_qext.files import replace_file_atomically

# A failed rewrite blocks training while `retry_while_in_use` retries, so the next attempt is delayed.
_REWRITE_DELAY_SECONDS = 120

type Row = dict[str, float | str]


class ProgressWriter(KVWriter):
    """``rows`` contains the numbers and strings that have been written."""

    def __init__(self, path: Path) -> None:
        self.rows: list[Row] = []
        self._path = path
        self._columns: list[str] = []
        self._written_row_count = 0
        self._next_rewrite_time = 0.0

    def restore_rows(self, rows: list[Row]) -> None:
        self.rows = list(rows)
        self._rewrite_file(durable=False)

    def write(self, key_values: dict[str, object], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        entries = sorted(filter_excluded_keys(key_values, key_excluded, "csv").items())
        row = {key: _convert_to_builtin(value) for key, value in entries if isinstance(value, Real | str)}
        self.rows.append(row)
        pending_rows = self.rows[self._written_row_count :]
        # On Windows, a spreadsheet locks the file while it is open. The pending rows are written with a later row.
        with suppress(PermissionError):
            if not any(pending.keys() - self._columns for pending in pending_rows):
                self._write_rows(self._path, pending_rows, self._columns, mode="a")
                self._written_row_count = len(self.rows)
            elif time.monotonic() >= self._next_rewrite_time:
                self._next_rewrite_time = time.monotonic() + _REWRITE_DELAY_SECONDS
                self._rewrite_file(durable=False)
                self._next_rewrite_time = 0.0

    def flush_to_disk(self) -> None:
        self._rewrite_file(durable=True)

    def close(self) -> None:
        """The file is open only while a row is written."""

    def _rewrite_file(self, *, durable: bool) -> None:
        columns = list(dict.fromkeys(key for row in self.rows for key in row))
        with replace_file_atomically(self._path, durable=durable) as temporary_file:
            self._write_rows(temporary_file, self.rows, columns, mode="w")
        self._columns, self._written_row_count = columns, len(self.rows)

    def _write_rows(self, path: Path, rows: list[Row], columns: list[str], mode: str) -> None:
        with path.open(mode, encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            if mode == "w":
                writer.writeheader()
            writer.writerows(rows)


def _convert_to_builtin(value: Real | str) -> float | str:
    """NumPy scalars are slow to serialize. Converting through ``str`` keeps a float32's short decimal form."""
    if isinstance(value, str):
        return value
    return int(value) if isinstance(value, Integral) else float(str(value))
