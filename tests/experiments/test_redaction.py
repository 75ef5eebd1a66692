from pathlib import Path

import pytest

from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.config.redaction import REDACTED, Redactor
from tests.experiments.helpers import IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, read_record, train


@pytest.mark.parametrize("name", ["api_key", "apiKey", "HF_TOKEN", "password", "client-secret", "Authorization"])
def test_secret_value_is_redacted_in_all_keys(name):
    config = {"kwargs": {name: "s3cr3t", "copies": ["x-s3cr3t-y"]}}
    assert Redactor(config).redact_config(config) == {"kwargs": {name: REDACTED, "copies": [f"x-{REDACTED}-y"]}}


def test_non_secret_settings_with_similar_names_are_kept():
    config = {"max_tokens": 5, "tokenizer": "bpe", "door_key": "red", "author": "me", "use_token": True, "token": None}
    config |= {"secret_length": 4, "pad_token": 50256, "token_share": 0.123456}
    assert Redactor(config).redact_config(config) == config


def test_numeric_secrets_are_redacted():
    config = {"password": 1234, "api_key": 12345678}
    assert Redactor(config).redact_config(config) == dict.fromkeys(config, REDACTED)


def test_escaped_secret_override_is_redacted():
    run = train(TOY_ENV_OVERRIDE, r"env.kwargs.api_token=c2VjcmV0dG9rZW4\=", "total_timesteps=1")
    assert f"env.kwargs.api_token={REDACTED}" in read_record(run)["overrides"]
    assert "c2VjcmV0" not in (run / "run.json").read_text()


def test_sweep_over_secret_is_rejected():
    with pytest.raises(SystemExit, match=r"differ only in env\.kwargs\.api_token"):
        train(*IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, "env.kwargs.api_token=first-one,second-one")


def test_url_secrets_are_redacted():
    config = {"url": "https://me:pa55word@sim.invalid/run?size=3&access_token=abcdef"}
    assert Redactor(config).redact_config(config) == {
        "url": f"https://me:{REDACTED}@sim.invalid/run?size=3&access_token={REDACTED}"
    }


def test_short_secret_matches_only_at_word_boundaries():
    assert Redactor({"password": "art"}).redact_text("CartPole password=art") == f"CartPole password={REDACTED}"


@pytest.mark.parametrize("mode", [[], IN_PROCESS_OVERRIDES], ids=["run", "sweep"])
def test_files_and_console_output_contain_no_secrets(mode, monkeypatch, capfd):
    monkeypatch.setenv("SIM_API_KEY", "from-the-shell")
    secrets = ["+env.kwargs.api_token=typed-by-hand", "env.kwargs.note='Bearer ${oc.env:SIM_API_KEY}'"]
    with pytest.raises(SystemExit) as failure:
        train(*mode, TOY_ENV_OVERRIDE, *secrets, "env.kwargs.event=fail", "wandb.mode=offline")
    run_command(["report", "out"])

    files = [file for file in Path().rglob("*") if file.is_file()]
    assert {".wandb", ".html", ".yaml", ".txt"} <= {file.suffix for file in files}
    written = {file: file.read_bytes().decode(errors="ignore") for file in files}
    written["terminal"] = "".join([*capfd.readouterr(), str(failure.value)])
    assert REDACTED in written["terminal"]
    assert [name for name, text in written.items() if "typed-by-hand" in text or "from-the-shell" in text] == []


def test_usage_error_redacts_env_arguments():
    with pytest.raises(SystemExit, match="unexpected keyword") as error:
        train("env.id=CartPole-v1", "env.kwargs.password=typed-by-hand")
    assert "typed-by-hand" not in str(error.value)
