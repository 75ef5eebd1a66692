"""Text in an override reaches the env, the config and the file system unchanged."""

from pathlib import Path

import pytest
import yaml

from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.config.overrides import parse_overrides, quote_override, resolve_overrides
from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.run.environments import instantiate_values
from tests.experiments.helpers import IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, list_runs, read_record, train


@pytest.mark.parametrize(
    "path",
    ["runs/résumé", "实验", "runs/lr=0.1", "R&D #2", "it's", "1.10", "run(1)", "[x]y", r"C:\Apps (x86)\é", r"\\host\a"],
)
def test_output_dir_is_parsed_as_literal_text(path):
    assert parse_overrides([f"output_dir={path}"]) == {"output_dir": path}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("naïve", "naïve"),
        ("'é,è'", "é,è"),
        ("[é, 2,[ü]]", ["é", 2, ["ü"]]),
        ("{file:C:/é,size:3}", {"file": "C:/é", "size": 3}),
        ("é/${oc.env:X,y}", "é/${oc.env:X,y}"),
        ("~/log.npz", f"{Path.home()}/log.npz"),
    ],
)
def test_text_outside_hydra_grammar_is_quoted(value, expected):
    assert parse_overrides([f"env.kwargs.note={value}"]) == {"env.kwargs.note": expected}


def test_quote_override_preserves_sweep_syntax():
    assert quote_override("note=é,2,'a,b'") == "note='é',2,'a,b'"
    assert quote_override("note=choice(é,b)") == "note=choice('é',b)"
    assert quote_override("seed=range(3)") == "seed=range(3)"


@pytest.mark.parametrize("value", ["[hunter2", "hunter2(3)", "'hunter2"])
def test_syntax_error_shows_quoted_form_without_value(value):
    with pytest.raises(UsageError, match="password='VALUE'") as error:
        quote_override(f"password={value}")
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("text", ["${size}", "${missing}", "${", r"C:\${a}", r"\\${a}", "???", r"\???", "a\\"])
def test_resolved_text_is_not_resolved_again(text):
    arguments = {"size": 8, "label": text, "nested": [{"_target_": "builtins.dict", "label": text}]}
    assert instantiate_values(arguments) == {"size": 8, "label": text, "nested": [{"label": text}]}


def test_saved_run_overrides_are_resolved_once(monkeypatch):
    monkeypatch.setenv("NOTE", "${seed}")
    overrides = ["a=${seed}", r"b='\${seed}'", "c=${oc.env:NOTE}", "d=${label}"]
    resolved = resolve_overrides(overrides, {"seed": 3, "label": "${x}"})
    assert resolved == {"a": 3, "b": "${seed}", "c": "${seed}", "d": "${x}"}


def test_sweep_and_eval_pass_same_text_to_env():
    overrides = [r"env.kwargs.seed_log='\${length}'", "env.kwargs.length=3", r"env.kwargs.note=é,\???"]
    runs = list_runs(
        train(*IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, "total_timesteps=4", *overrides, output_dir="résumé")
    )
    assert [read_record(run)["status"] for run in runs] == ["finished"] * 2
    configs = [yaml.safe_load((run / "config.yaml").read_text(encoding="utf-8")) for run in runs]
    assert [config["env"]["kwargs"]["note"] for config in configs] == ["é", "???"]
    Path("${length}").unlink()
    run_command(["eval", str(runs[1])])
    assert Path("${length}").exists()
