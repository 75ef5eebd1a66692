import json
import threading

import pytest
import wandb
import wandb_workspaces.reports.v2 as wr

from sb3_qext.experiments.report.wandb_blocks import Project, build_blocks
from sb3_qext.experiments.report.wandb_merge import compute_fingerprint, merge_blocks
from tests.experiments.report.fake_reports_server import FakeReportsServer
from tests.experiments.report.synthetic_runs import (
    MARKUP,
    OFFSETS,
    SWEEP,
    add_run,
    add_runs_with_markup,
    build_report,
    record_commands,
    run_report_command,
)

PROJECT = Project("team", "paper")
USER_PARAGRAPH = {"type": "paragraph", "children": [{"text": "A comment", "strong": True}]}
USER_PANEL = {"__id__": "user-panel", "viewType": "Unknown panel type", "config": {"a": None}}


@pytest.fixture
def server(monkeypatch):
    with FakeReportsServer() as fake_server:
        threading.Thread(target=fake_server.serve_forever, args=[0.05], daemon=True).start()
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setenv("WANDB_BASE_URL", fake_server.url)
        monkeypatch.setenv("WANDB_API_KEY", "7" * 40)
        yield fake_server
        wandb.teardown()
        fake_server.shutdown()


def add_logged_run(command, seed, final=1.0, project="paper", **options):
    logged = {"wandb_id": f"{command.split()[0]}{seed}", "wandb_project_url": f"http://127.0.0.1/lab/{project}"}
    add_run(command, seed, final, **logged, **options)


def list_grids(blocks):
    return [block["metadata"] for block in blocks if block["type"] == "panel-grid"]


def get_run_ids_by_run_set(grid):
    return {run_set["name"]: run_set["filters"]["filters"][0]["value"] for run_set in grid["runSets"]}


def build_current_blocks(**options):
    report = build_report(**options)
    run_projects = {run.name: PROJECT for run in report.runs if run.record.wandb_id}
    return build_blocks(report, PROJECT, run_projects, "figures", ["report/effects"])


def test_report_is_published_and_update_preserves_user_blocks(server, capsys):
    for seed in range(2):
        add_logged_run("dqn", seed, 10 + seed)
        add_logged_run("double_dqn", seed, 20 + seed, project="older" if seed else "paper")
    add_logged_run("dqn", 7, status="failed")
    run_report_command("--wandb")
    url = capsys.readouterr().out.rpartition("W&B Report: ")[2].strip()
    (view,) = server.views.values()
    assert url == f"{server.url}/lab/paper/reports/sweep--{view['id']}"
    spec = json.loads(view["spec"])
    figures, curves = list_grids(spec["blocks"])
    assert [(run_set["name"], run_set.get("project", {}).get("name")) for run_set in curves["runSets"]] == [
        ("dqn", None),
        ("double_dqn", None),
        ("double_dqn", "older"),
    ]
    assert get_run_ids_by_run_set(curves)["dqn"] == ["dqn0", "dqn1"]
    assert curves["runSets"][0]["grouping"] == [{"section": "config", "name": "variant.value"}]
    plot = curves["panelBankSectionConfig"]["panels"][0]["config"]
    assert (plot["xAxis"], plot["metrics"]) == ("global_step", ["eval/mean_reward"])
    (figures_run,) = get_run_ids_by_run_set(figures)["Figures"]
    images = [data for path, data in server.files.items() if path.startswith(f"/{figures_run}/media/images/report/")]
    assert [image[1:4] for image in images] == [b"PNG"] * len(figures["panelBankSectionConfig"]["panels"]) != []
    assert r"| double\_dqn | 2 | 20.5 [" in "".join(block.get("content", "") for block in spec["blocks"])
    assert sum(isinstance(block, wr.PanelGrid) for block in wr.Report.from_url(url).blocks) == 2

    spec["blocks"].insert(3, USER_PARAGRAPH)
    curves["panelBankSectionConfig"]["panels"].append(USER_PANEL)
    view |= {"spec": json.dumps(spec | {"width": "readable"}), "displayName": "Our paper"}
    add_logged_run("dqn", 2, 12)
    run_report_command("--wandb")
    (updated,) = server.views.values()
    assert (updated["id"], updated["name"], updated["displayName"]) == (view["id"], view["name"], "Our paper")
    new = json.loads(updated["spec"])
    assert (len(new["blocks"]), new["blocks"][3], new["width"]) == (len(spec["blocks"]), USER_PARAGRAPH, "readable")
    assert get_run_ids_by_run_set(list_grids(new["blocks"])[1])["dqn"] == ["dqn0", "dqn1", "dqn2"]
    assert list_grids(new["blocks"])[1]["panelBankSectionConfig"]["panels"][2:] == [USER_PANEL]
    assert "| dqn | 3 | 11.0 [" in updated["spec"]
    assert "| dqn | 2 |" not in updated["spec"]


def test_deleted_report_is_recreated_and_upload_error_keeps_page(server, capsys, monkeypatch):
    monkeypatch.setattr("sb3_qext.experiments.report.wandb_report._upload_figures", lambda *_: "figures")
    add_run(wandb_id="offline", config={"wandb.project": "paper", "wandb.entity": None})
    (SWEEP / "report.wandb.json").write_text(json.dumps({"id": "deleted", "project": PROJECT, "blocks": {}}))
    server.is_read_only = True
    with pytest.raises(SystemExit, match=r"to W&B failed.*permission denied.*written to .*report.html"):
        run_report_command("--wandb")
    assert (SWEEP / "report.html").exists()
    server.is_read_only = False
    run_report_command("--wandb")
    assert list(server.views) == [json.loads((SWEEP / "report.wandb.json").read_text())["id"]] != ["deleted"]
    assert "1 run did not log online" in capsys.readouterr().err


def test_missing_login_is_reported_after_page_is_written(server, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    add_run()
    with pytest.raises(SystemExit, match="needs a login"):
        run_report_command("--wandb")
    assert (SWEEP / "report.html").exists()


def test_merge_updates_collapsed_blocks_and_keeps_edited_blocks():
    add_logged_run("dqn", 0)
    failed = add_run(seed=1, status="failed")
    old = build_current_blocks()
    published = {key: compute_fingerprint(block) for key, block in old.items()}
    edited = json.loads(json.dumps(old))
    edited["verdict"]["children"][0]["text"] += " We think."
    edited["heading of toy"]["collapsedChildren"] = [
        edited.pop("curves of toy"),
        edited.pop("results of toy"),
        USER_PARAGRAPH,
    ]
    edited["left-out-heading"]["collapsedChildren"] = [edited.pop("left-out"), USER_PARAGRAPH]
    failed.update_record(status="finished")
    add_logged_run("dqn", 0, task="new")
    new = build_current_blocks()

    merged = merge_blocks(list(edited.values()), published, new)
    collapsed = new["heading of toy"] | {
        "collapsedChildren": [new["curves of toy"], new["results of toy"], USER_PARAGRAPH]
    }
    assert new["results of toy"] != old["results of toy"]
    assert merged[:3] == [new["answer-heading"], edited["verdict"], new["verdict"]]
    assert merged[-5:] == [
        collapsed,
        USER_PARAGRAPH,
        *(new[f"{part} of new"] for part in ("heading", "curves", "results")),
    ]
    assert "left out" not in json.dumps(merged)


def test_merge_keeps_user_panel_of_removed_task():
    add_logged_run("dqn", 0)
    grid = build_current_blocks()["curves of toy"]
    published = {"curves of toy": compute_fingerprint(grid)}
    assert merge_blocks([grid], published, {}) == []
    grid["metadata"]["panelBankSectionConfig"]["panels"].append(USER_PANEL)
    (kept,) = list_grids(merge_blocks([grid], published, {}))
    assert (kept["panelBankSectionConfig"]["panels"], list(get_run_ids_by_run_set(kept))) == ([USER_PANEL], ["dqn"])


def test_group_runs_limit_covers_every_run(monkeypatch):
    monkeypatch.setattr("sb3_qext.experiments.report.wandb_blocks._DEFAULT_GROUP_RUNS_LIMIT", 3)
    for seed in range(2):
        add_logged_run("dqn", seed)
        add_logged_run("double_dqn", seed)
    panels = build_current_blocks()["curves of toy"]["metadata"]["panelBankSectionConfig"]["panels"]
    assert [(panel["config"]["groupRunsLimit"], panel["config"]["limit"]) for panel in panels] == [(4, 2)] * 2


def test_blocks_contain_verdicts_labels_baseline_and_seed_command():
    for task, gain in {"a": 50, "b": 1}.items():
        for seed, offset in enumerate(OFFSETS):
            add_logged_run("dqn", seed, 10 + offset, task=task)
            add_logged_run("double_dqn", seed, 10 + gain + offset, task=task)
    record_commands("experiment=mine")
    options = {"baseline": "double_dqn", "labels": ["dqn=DQN", "double_dqn=Double"], "goals": ["a=30"]}
    blocks, report = build_current_blocks(**options), build_report(**options)
    assert blocks["verdict"]["children"][0]["text"] == " ".join(report.findings)
    assert report.findings[0].startswith("DQN is worse than Double in final return and area under curve on a")
    for task, verdict in {"a": "worse", "b": "inconclusive"}.items():
        row = blocks[f"effects on {task}"]["content"].splitlines()[2].split(" | ")
        assert (row[0], row[1], row[6]) == ("| DQN", "Double", verdict)
    assert list(get_run_ids_by_run_set(blocks["curves of a"]["metadata"])) == ["DQN", "Double"]
    assert "| Double | 5 | 5 | 5 |" in blocks["goal of a"]["content"]
    assert blocks["seed-commands"]["content"].startswith("    sb3-qext train -m experiment=mine 'seed=range(5,")


def test_blocks_escape_markup_in_names():
    add_runs_with_markup()
    blocks = build_current_blocks()
    assert blocks[f"heading of {MARKUP}"]["children"][0]["text"] == MARKUP
    assert get_run_ids_by_run_set(blocks["curves of plain"]["metadata"]) == {f"_{MARKUP}": ["a'b"] * 5}
    assert r"\<script\>" in blocks["aggregates"]["content"]
    assert r"\|\[x\]\(y\)" in blocks["aggregates"]["content"]
