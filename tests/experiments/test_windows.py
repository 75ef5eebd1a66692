"""Windows' file sharing, code pages and shell, simulated."""

import io
import sys
from pathlib import Path

import pytest

from sb3_qext import files
from sb3_qext.experiments.console import escape_unencodable_output, quote_argument
from sb3_qext.experiments.run.progress import ProgressWriter


@pytest.mark.parametrize(
    ("locked_row", "expected"), [({"a": 2}, "a\n1\n2\n3\n"), ({"b": 2}, "a,b\n1,\n,2\n3,\n")], ids=["append", "rewrite"]
)
def test_progress_rows_are_buffered_while_file_is_locked(locked_row, expected, monkeypatch):
    path = Path("progress.csv")
    progress, original_open = ProgressWriter(path), Path.open

    def write_row(row):
        progress.write(row, dict.fromkeys(row, ()))

    def deny_access(*_):
        raise PermissionError

    write_row({"a": 1})
    with monkeypatch.context() as lock:
        lock.setattr(files, "FILE_IN_USE_TIMEOUT_SECONDS", 0)
        lock.setattr("sb3_qext.experiments.run.progress._REWRITE_DELAY_SECONDS", 0)
        lock.setattr(Path, "replace", deny_access)
        lock.setattr(
            Path, "open", lambda self, *a, **k: deny_access() if self == path else original_open(self, *a, **k)
        )
        write_row(locked_row)
    assert path.read_text() == "a\n1\n"
    write_row({"a": 3})
    assert path.read_text() == expected


def test_text_outside_code_page_is_escaped(monkeypatch):
    output = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output, encoding="cp1252", errors="surrogateescape"))
    escape_unencodable_output()
    print("é→", end="", flush=True)
    assert output.getvalue() == b"\xe9\\u2192"


def test_quote_argument_follows_platform_shell(monkeypatch):
    assert quote_argument("my runs") == "'my runs'"
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        quoted = [quote_argument(path) for path in (r"C:\runs", r"C:\my runs", "R&D")]
    assert quoted == [r"C:\runs", r'"C:\my runs"', '"R&D"']
