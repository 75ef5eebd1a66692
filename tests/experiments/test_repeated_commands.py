import json
import shutil
from pathlib import Path

from sb3_qext.experiments.cli import run_command
from sb3_qext.experiments.report.loading import load_runs
from tests.experiments.helpers import IN_PROCESS_OVERRIDES, TOY_ENV_OVERRIDE, list_runs, read_record, resume, train

SHORT_RUN = [TOY_ENV_OVERRIDE, "total_timesteps=4", "eval.episodes=0"]


def test_sweep_matches_jobs_by_settings_and_recreates_deleted_run(capsys):
    sweep = train(*IN_PROCESS_OVERRIDES, *SHORT_RUN)
    train(*IN_PROCESS_OVERRIDES, *SHORT_RUN, "recipe.gamma=0.993,0.9", "threads=1", "log_every=40")
    assert "Running 1 jobs" in capsys.readouterr().out.partition("Sweep directory")[2]
    shutil.rmtree(list_runs(sweep)[0])
    train(*IN_PROCESS_OVERRIDES, *SHORT_RUN, "recipe.gamma=0.993,0.9")
    assert [run.name[0] for run in list_runs(sweep)] == ["1", "2"]
    assert [read_record(run)["status"] for run in list_runs(sweep)] == ["finished"] * 2


def test_run_without_checkpoint_restarts_and_archives_files(capsys):
    run = train(TOY_ENV_OVERRIDE, "total_timesteps=20")
    original_files = {name: (run / name).read_bytes() for name in ("best_model.zip", "progress.csv")}
    (run / "run.json").write_text(json.dumps(read_record(run) | {"status": "interrupted"}))
    resume(run)
    assert "has no checkpoint and restarts" in capsys.readouterr().out
    assert {name: (run / "attempt-1" / name).read_bytes() for name in original_files} == original_files
    assert read_record(run)["status"] == "finished"


def test_report_follows_symlinks_and_lists_resume_with_new_episode():
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/run", Path("elsewhere"))
    resumes = [{"step": 20, "new_episodes_because": "it cannot be saved"}]
    (run / "run.json").write_text(json.dumps(read_record(run) | {"resumes": resumes}))
    Path("paper").mkdir()
    Path("paper/linked").symlink_to(run.absolute())
    Path("paper/loop").symlink_to(Path("paper").absolute())
    runs, left_out = load_runs(Path("paper"))
    assert ([run.name for run in runs], left_out) == (["linked"], [])
    run_command(["report", "paper"])
    assert "resumed in 1 of its runs with a new episode" in Path("paper/report.html").read_text(encoding="utf-8")
