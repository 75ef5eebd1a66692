from pathlib import Path

import pytest

from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.report.normalization import OBSERVED_SOURCE, Scale, read_reference_scores
from tests.experiments.report.synthetic_runs import add_run, build_report

SCORES_FILE = Path("scores.csv")


def compute_normalized_scores(text):
    SCORES_FILE.write_text(text, encoding="utf-8")
    aggregator = build_report(reference_file=SCORES_FILE).aggregator
    return {task: aggregator.get_scores("dqn", "final", [task])[0].item() for task in aggregator.groups_by_task}


def test_scale_prefers_file_then_recorded_scores_then_observed_range():
    recorded = {"reference_scores": {"random": -20, "human": 20}}
    add_run(task="atari (Pong)", final=10, results=recorded)
    add_run(task="atari (MsPacman)", final=10, results=recorded)
    add_run(task="toy", final=10)
    assert compute_normalized_scores("game,random,human\nms_pacman,0,100") == {
        "atari (Pong)": 0.75,
        "atari (MsPacman)": 0.1,
        "toy": 1,
    }
    report = build_report(reference_file=SCORES_FILE)
    assert next(report.list_warnings()).startswith("scores.csv has no row for atari (Pong) and toy")
    text = report.describe_normalization()
    assert f"random and human scores (1 task); scores.csv (1 task); {OBSERVED_SOURCE} (1 task)" in text


@pytest.mark.parametrize(
    ("task", "name"),
    [
        ("cartpole (CartPole-v1)", "cartpole (CartPole-v1)"),
        ("cartpole (CartPole-v1)", "CartPole-v1"),
        ("cartpole (CartPole-v1)", "CARTPOLE"),
        ("my_package:Maze-v0", "Maze"),
        ("my_package:Maze-v0", "Maze-v0"),
        ("atari (MsPacman)", "Ms. Pac-Man"),
        ("atari (MsPacman)", "ALE/MsPacman-v5"),
        ("atari (MsPacman)", "MsPacmanNoFrameskip-v4"),
    ],
)
def test_task_matches_by_game_or_env_id(task, name):
    add_run(task=task, final=10)
    assert compute_normalized_scores(f"task,low,high\nCartPole-v0,0,1\n{name},0,40") == {task: 0.25}


@pytest.mark.parametrize("misspelling", ["Acrobat-v1", "Acrobot-v0", "acrobat"])
def test_misspelled_task_is_rejected_with_both_names(misspelling):
    add_run(task="cartpole (CartPole-v1)")
    add_run(task="acrobot (Acrobot-v1)")
    with pytest.raises(UsageError, match=rf"task 'acrobot \(Acrobot-v1\)', and its row '{misspelling}' matches no"):
        compute_normalized_scores(f"task,low,high\nCartPole-v1,22,500\n{misspelling},-500,-80")


def test_file_without_matching_task_is_rejected():
    add_run()
    with pytest.raises(UsageError, match="names none of the tasks, which are: toy"):
        compute_normalized_scores("task,low,high\nPong,0,1")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffTask,Low,High\r\nPong,-20.7,1400.5\r\n",
        "Atari scores;;\n;;\nGame;Random;Human\n\nPong;-20,7;1400,5\n;;\n",
        "max_score\tnote\tenv id\tMin Score\n1400.5\tx\tpong\t−20.7\n",
        '"game", "random", "human"\n"Pong", "-20.7", "1,400.5"\n',
    ],
)
def test_parser_accepts_spreadsheet_dialects(text):
    SCORES_FILE.write_text(text, encoding="utf-8", newline="")
    assert read_reference_scores(SCORES_FILE) == {"pong": Scale(-20.7, 1400.5, "scores.csv")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Pong,0,1", "needs a header"),
        ("task,min,random,high\nPong,0,1,2", "several low or high columns"),
        ("task,low,high\nPong,0", "line 2 has 2 cells"),
        ("task,low,high\nPong,-20,7,14,6", "line 2 has 5 cells"),
        ("task,low,high\nPong,0,n/a", "line 2: 'n/a' is not"),
        ("task,low,high\nPong,0,inf", "line 2: 'inf' is not"),
        ('task,low,high\nPong,0,"1,234"', "1,234 may have a decimal or a thousands"),
        ("task,low,high\nPong,1,1", "below the high score"),
        ("task,low,high\nPong,0,1\npong,0,2", "line 3 gives pong different scores"),
    ],
)
def test_invalid_file_is_rejected_with_cause(text, message):
    SCORES_FILE.write_text(text)
    with pytest.raises(UsageError, match=message):
        read_reference_scores(SCORES_FILE)
