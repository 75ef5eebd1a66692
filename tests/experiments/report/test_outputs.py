"""The page in a real browser, and the exported files."""

import os
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

from sb3_qext.experiments.report.charts import Chart, Line
from sb3_qext.experiments.report.export import build_task_renderers
from sb3_qext.experiments.report.figures import InlineChartRenderer
from sb3_qext.experiments.report.statistics import Band, Estimate
from sb3_qext.experiments.report.table import Table
from tests.experiments.report.synthetic_runs import (
    MARKUP,
    SWEEP,
    add_run,
    add_runs,
    add_runs_with_markup,
    build_report,
    record_commands,
    run_report_command,
)


def find_chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    if path := os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None):
        return path
    pytest.fail(
        f"This test needs one of {names} on PATH, or its path in CHROMIUM. Install it with "
        "`sudo apt-get install chromium` (Debian), `sudo dnf install chromium` (Fedora) or "
        "`brew install --cask chromium` (macOS)."
    )


def list_svg_texts(document):
    return [text.text for text in ElementTree.fromstring(document).iter("{http://www.w3.org/2000/svg}text")]


def make_chart(final_value, **options):
    values = np.array([0.0, final_value])
    return Chart("key", "", "x", "y", [Line("a", values, Band(values, values - 1, values + 1))], **options)


def test_page_renders_offline_at_desktop_and_phone_width():
    chromium = find_chromium()
    add_runs_with_markup()
    add_runs("rainbow", [2, 3], task="plain")
    record_commands(MARKUP)
    run_report_command()
    url = (SWEEP / "report.html").absolute().as_uri()
    requests, errors = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", errors.append)
        page.on("pageerror", errors.append)
        page.goto(url)
        assert (requests, errors) == ([url], [])
        assert page.title() == "sweep · sb3-qext report"
        assert page.locator("script").count() == 0
        assert page.locator("#aggregates tbody th").all_inner_texts() == [MARKUP, f"_{MARKUP}"]
        assert page.locator("#tasks summary").first.inner_text() == MARKUP
        assert page.locator(".findings li").first.inner_text().startswith(f"{MARKUP} is better than _{MARKUP}")
        assert "<script>" in page.locator("pre").inner_text()
        assert "1 run left out" in page.locator("#findings").inner_text()

        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
            boxes = [chart.bounding_box() for chart in page.locator(".charts svg").all()]
            assert len(boxes) == 7
            assert all(box["width"] > 280 and box["height"] > 180 for box in boxes)
            zero, interval = (page.locator(f"#effects .better .bar {tag}").first.bounding_box() for tag in "us")
            assert zero["x"] < interval["x"] < interval["x"] + interval["width"]

        assert page.locator("#task-2-plain-results .bar i").count() == 12
        seed_panels = page.locator(".panels").first
        assert not seed_panels.is_visible()
        page.get_by_text("Every seed").first.click()
        assert seed_panels.is_visible()
        assert seed_panels.locator("polyline").count() == 10
        page.get_by_role("link", name="Runs left out").click()
        assert page.locator("#left-out").bounding_box()["y"] < 800


def test_inline_chart_is_independent_of_previous_charts():
    renderer = InlineChartRenderer({})
    renderer.render_svg(make_chart(1e6, x_linear_limit=1, y_linear_limit=1, reference_levels={"goal": -1e9}))
    assert renderer.render_svg(make_chart(3)) == InlineChartRenderer({}).render_svg(make_chart(3))


def test_y_axis_includes_reference_levels():
    labels = list_svg_texts(InlineChartRenderer({}).render_svg(make_chart(1, reference_levels={"goal": 100})))
    assert labels[-2:] == ["100", "y"]


def test_export_writes_figures_and_tables_with_escaped_names():
    add_runs("dqn", [1, 2, 3], task=MARKUP, algo=f"_{MARKUP}")
    add_runs("double_dqn", [4, 5, 7], task=MARKUP, algo=MARKUP)
    add_run(seed=9, status="failed")
    run_report_command("--export", "paper", "--goal", "3")
    directory = Path("paper")
    assert all(re.fullmatch(r"[\w-]+\.\w+", file.name, re.ASCII) for file in directory.iterdir())
    stems = {
        suffix: {re.sub("task-1-.*-", "task-", file.stem) for file in directory.glob(f"*.{suffix}")}
        for suffix in ("pdf", "svg", "csv", "tex")
    }
    common = {"effects", "aggregates", "improvement", "task-results"}
    assert stems["pdf"] == stems["svg"] == common | {"profiles", "task-steps", "task-time"}
    assert stems["csv"] == stems["tex"] == common | {"runs", "left-out", "task-goal", "task-settings"}
    assert (directory / "effects.pdf").read_bytes().startswith(b"%PDF")
    for file in (directory / "aggregates.svg", *directory.glob("*-steps.svg")):
        assert f"_{MARKUP}".replace(" ", "") in "".join(list_svg_texts(file.read_bytes())).replace(" ", "")
    results = pd.read_csv(*directory.glob("*-results.csv"))
    assert results["Variant"].tolist() == [f"_{MARKUP}", f"'{MARKUP}"]
    assert results["Final return"].tolist() == pytest.approx([2, 16 / 3], rel=1e-12)
    assert results["Final return high"][0] == pytest.approx(4.4841, abs=1e-4)


def test_multi_task_report_has_comparison_figure_per_task():
    for task in ("a", "b"):
        add_run("dqn", task=task)
        add_run("double_dqn", final=2, task=task)
    render_figure = build_task_renderers(build_report())["task-2-b-effects"]
    assert {"double_dqn", "Difference in mean return on b vs. dqn"} <= set(list_svg_texts(render_figure("svg")))


def test_table_escapes_text_in_csv_latex_and_markdown():
    rows = [["[a_b] 5% & \\x{$}", Estimate(-1.5, -2, 1)], ["@sum|<i>\n", Estimate(0.25)], ["-0.5", Estimate(np.inf)]]
    table = Table("key", "", ["=name", "score"], rows)
    assert table.to_csv().splitlines() == [
        "'=name,score,score low,score high",
        "[a_b] 5% & \\x{$},-1.5,-2.0,1.0",
        "'@sum|<i> ,0.25,,",
        "-0.5,,,",
    ]
    assert table.to_latex().splitlines()[4:6] == [
        r"{[}a\_b] 5\% \& \textbackslash{}x\{\$\} & $-$1.50 [$-$2.00, 1.00] \\",
        r"@sum\textbar{}\textless{}i\textgreater{}  & 0.25 \\",
    ]
    assert table.to_markdown().splitlines()[3] == r"| \@sum\|\<i\>  | 0.25 |"


def test_narrow_interval_is_not_rounded_to_zero_width():
    estimate = Estimate(500, 499.996, 500.0)
    assert Table("key", "", ["score"], [[estimate]]).format_interval(estimate, 0) == "[499.9960, 500.0000]"
