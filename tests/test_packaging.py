import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_wheel_lists_every_package():
    """An editable install would hide an omission. Automatic discovery cannot map `conf/` into the package."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]["packages"]
    expected = {".".join(file.parent.relative_to(ROOT).parts) for file in ROOT.glob("sb3_qext/**/*.py")}
    assert set(listed) == expected | {"sb3_qext.conf"}
