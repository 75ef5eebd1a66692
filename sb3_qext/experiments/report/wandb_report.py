"""Publishes a report as a W&B Report, and updates that Report on later calls."""

import json
import statistics
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict
from urllib.parse import unquote, urlparse

import wandb
import wandb_workspaces.reports.v2 as wr
from wandb.sdk.lib.service.service_connection import WandbApiFailedError
from wandb_workspaces._graphql import execute_graphql
from wandb_workspaces.reports.v2 import gql

from sb3_qext.experiments.errors import CommandError, UsageError
from sb3_qext.experiments.report.content import Report
from sb3_qext.experiments.report.export import Renderer, build_summary_renderers, write_file
from sb3_qext.experiments.report.formatting import format_count, make_slug
from sb3_qext.experiments.report.run_data import Run
from sb3_qext.experiments.report.wandb_blocks import Project, build_blocks
from sb3_qext.experiments.report.wandb_merge import compute_fingerprint, merge_blocks
from sb3_qext.experiments.tracking.wandb_settings import (
    DEFAULT_PROJECT,
    MAX_NAME_LENGTH,
    generate_run_id,
    get_global_settings,
    has_credentials,
    override_global_settings,
)


class _Publication(NamedTuple):
    """The content of the state file: the Report's id and project, and the fingerprints of its generated blocks."""

    id: str
    project: Project
    blocks: dict[str, str]


class _View(TypedDict):
    """A Report in W&B's API."""

    id: str | None
    name: str
    displayName: str
    description: str
    spec: str


def publish_report(report: Report, page_path: Path) -> str:
    """Return the Report's URL. A state file beside ``page_path`` records which Report to update."""
    if not report.runs:
        raise UsageError("No run has finished, so there is nothing to publish to W&B.")
    state_file = page_path.with_suffix(".wandb.json")
    previous = _read_publication(state_file)
    if get_global_settings().mode in ("offline", "dryrun", "disabled") or not has_credentials():
        raise UsageError("--wandb needs a login. Run `wandb login`, and unset WANDB_MODE if it is offline or disabled.")
    try:
        with override_global_settings(silent=True):
            return _upload_report(report, previous, state_file)
    # wandb-workspaces raises ValueError for an unknown project.
    except (wandb.errors.Error, WandbApiFailedError, ValueError) as error:
        message = (
            f"Uploading the report to W&B failed: {str(error).strip()}. The HTML report was written to {page_path}."
        )
        raise CommandError(message) from error


def _upload_report(report: Report, previous: _Publication | None, state_file: Path) -> str:
    api = wandb.Api()
    run_projects = {run.name: _get_run_project(run, api.default_entity or "") for run in report.runs}
    project = previous.project if previous else statistics.mode(run_projects.values())
    if offline_count := sum(not run.record.wandb_project_url for run in report.runs):
        message = f"{format_count(offline_count, 'run')} did not log online. Offline runs appear after `wandb sync`."
        print(message, file=sys.stderr)
    logged_projects = {run.name: run_projects[run.name] for run in report.runs if run.record.wandb_id}
    renderers = {f"report/{key}": renderer for key, renderer in build_summary_renderers(report).items()}
    figures_run_id = _upload_figures(renderers, project, report.title)
    blocks = build_blocks(report, project, logged_projects, figures_run_id, list(renderers))

    # Read last, so that a concurrent edit is not overwritten. The view is null if the Report was deleted.
    view = execute_graphql(api, gql.view_report, {"reportId": previous.id})["view"] if previous else None
    fingerprints = previous.blocks if previous and view else {}
    view = view or _create_view(report, project)
    spec = json.loads(view["spec"])
    spec["blocks"] = merge_blocks(spec["blocks"], fingerprints, blocks)
    variables = {name: value for name, value in view.items() if name in _View.__required_keys__}
    variables |= {"entityName": project.entity, "projectName": project.name, "type": "runs", "spec": json.dumps(spec)}
    report_id = execute_graphql(api, gql.upsert_view, variables)["upsertView"]["view"]["id"]
    publication = _Publication(report_id, project, {key: compute_fingerprint(block) for key, block in blocks.items()})
    write_file(state_file, json.dumps(publication._asdict(), indent=2).encode())

    # The URL contains the title, in which a slash or a question mark would break it.
    published = _create_empty_report(project, make_slug(view["displayName"]))
    published.id = report_id
    return published.url


def _create_empty_report(project: Project, title: str) -> wr.Report:
    return wr.Report(project=project.name, entity=project.entity, title=title, width="fluid")


def _create_view(report: Report, project: Project) -> _View:
    spec = _create_empty_report(project, "")._to_model().spec
    # W&B's editor needs an initial empty paragraph.
    spec.blocks = spec.blocks[:1]
    return {
        "id": None,
        "name": generate_run_id(),
        "displayName": report.title[:MAX_NAME_LENGTH],
        "description": "Written by sb3-qext report. Blocks that you add are kept when it runs again.",
        "spec": spec.model_dump_json(by_alias=True, exclude_none=True),
    }


def _get_run_project(run: Run, default_entity: str) -> Project:
    if url := run.record.wandb_project_url:
        return Project(*map(unquote, urlparse(url).path.rstrip("/").split("/")[-2:]))
    entity, name = run.config.get("wandb.entity"), run.config.get("wandb.project")
    return Project(str(entity or default_entity), str(name or DEFAULT_PROJECT))


def _upload_figures(renderers: Mapping[str, Renderer], project: Project, title: str) -> str:
    """Log the figures in a new run, since a Report can show only logged images. Return that run's id."""
    # As in training, the console and the metadata, which includes the command line, are not uploaded.
    settings = wandb.Settings(mode="online", silent=True, console="off", x_disable_meta=True, x_disable_stats=True)
    with tempfile.TemporaryDirectory() as directory:
        files = {key: Path(directory, f"{index}.png") for index, key in enumerate(renderers)}
        for key, render_figure in renderers.items():
            files[key].write_bytes(render_figure("png"))
        with wandb.init(
            entity=project.entity,
            project=project.name,
            id=generate_run_id(),
            name=f"figures of {title}"[:MAX_NAME_LENGTH],
            # Overrides WANDB_RESUME.
            resume="allow" if get_global_settings().resume else None,
            job_type="report",
            dir=directory,
            settings=settings,
            reinit="create_new",
        ) as run:
            run.log({key: wandb.Image(str(file)) for key, file in files.items()})
        return run.id


def _read_publication(file: Path) -> _Publication | None:
    if not file.exists():
        return None
    try:
        state = json.loads(file.read_bytes())
        return _Publication(state["id"], Project(*state["project"]), dict(state["blocks"]))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{file} is corrupt ({error!r}). Delete it to create a new W&B Report.") from error
