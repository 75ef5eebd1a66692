"""The subset of W&B's server API that the tests need, on loopback."""

import gzip
import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class FakeWandbServer(ThreadingHTTPServer):
    """``runs`` maps a run's id to what the client sent about it."""

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = defaultdict(lambda: {"history": []})
        self.received_text = ""
        self.artifacts = FakeArtifactStore(self.url)

    def resolve_query(self, query, variables):
        if (response := self.artifacts.resolve_query(query, variables)) is not None:
            return response
        if "upsertBucket" in query:
            self.runs[variables["name"]].update({key: value for key, value in variables.items() if value is not None})
            project = {"id": "1", "name": variables["project"], "entity": {"id": "1", "name": "team"}}
            return {
                "upsertBucket": {"bucket": {"id": variables["name"], "name": variables["name"], "project": project}}
            }
        if "RunResumeStatus" in query:
            return {
                "model": {"id": "1", "name": variables["project"], "bucket": self.get_resume_status(variables["name"])}
            }
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "1", "entity": "team", "username": "user"}, "serverInfo": {"features": []}}

    def get_resume_status(self, run_id):
        if run_id not in self.runs:
            return None
        history = self.runs[run_id]["history"]
        return {
            "id": run_id,
            "name": run_id,
            "summaryMetrics": json.dumps({key: value for row in history for key, value in row.items()}),
            "historyLineCount": len(history),
            "historyTail": json.dumps([json.dumps(row) for row in history[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "config": "{}",
            "tags": [],
            "wandbConfig": json.dumps({"t": 1}),
        }

    def receive_file_stream(self, run_id, body):
        rows = (body.get("files") or {}).get("wandb-history.jsonl", {}).get("content", [])
        self.runs[run_id]["history"] += map(json.loads, rows)
        if body.get("complete"):
            self.runs[run_id]["exit_code"] = body["exitcode"]


class FakeArtifactStore:
    """An artifact's id is its index in ``versions``. ``files`` maps a URL path to the uploaded bytes."""

    def __init__(self, url):
        self.url = url
        self.versions = []
        self.files = {}
        self.rejects_uploads = False

    def resolve_query(self, query, variables):
        operation = re.search(r"(?:query|mutation) (\w+)", query)
        match operation and operation[1]:
            case "ArtifactType":
                return {"project": {"artifact": None}}
            case "CreateArtifact" if self.rejects_uploads:
                raise PermissionError("storage quota exceeded")
            case "CreateArtifact":
                self.versions.append(variables["input"])
                artifact = {"id": str(len(self.versions) - 1), "state": "PENDING", "artifactSequence": {}}
                return {"createArtifact": {"artifact": artifact}}
            case "CreateArtifactManifest":
                file = {"id": "1", "uploadUrl": self.get_url(variables["artifactID"], "manifest"), "uploadHeaders": []}
                return {"createArtifactManifest": {"artifactManifest": {"id": variables["artifactID"], "file": file}}}
            case "CreateArtifactFiles":
                nodes = [
                    {
                        "uploadUrl": self.get_url(file["artifactID"], file["name"]),
                        "artifact": {"id": file["artifactID"]},
                    }
                    for file in variables["input"]["artifactFiles"]
                ]
                return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}
            case "CommitArtifact":
                return {"commitArtifact": {"artifact": {"id": variables["artifactID"], "digest": ""}}}
            case "ArtifactByID":
                return {"artifact": self.get_membership(int(variables["id"]))["artifact"]}
            case "ArtifactMembershipByName":
                index = self.find_version(*variables["name"].split(":"))
                return {
                    "project": {"artifactCollectionMembership": None if index is None else self.get_membership(index)}
                }
            case "FetchArtifactManifest":
                return {
                    "artifact": {"currentManifest": {"file": {"directUrl": self.get_url(variables["id"], "manifest")}}}
                }
            case "GetArtifactMembershipFileUrls":
                index = self.find_version(variables["collection"], variables["alias"])
                nodes = [
                    {"__typename": "File", "name": name, "directUrl": self.get_url(index, name)}
                    for name in json.loads(self.files[f"/storage/{index}/manifest"])["contents"]
                ]
                page_info = {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}
                files = {"pageInfo": page_info, "edges": [{"node": node} for node in nodes]}
                collection = {"__typename": "ArtifactSequence", "artifactMembership": {"files": files}}
                return {"project": {"artifactCollection": collection}}
        return None

    def get_url(self, index, name):
        return f"{self.url}/storage/{index}/{name}"

    def list_indices(self, name):
        return [index for index, version in enumerate(self.versions) if version["artifactCollectionName"] == name]

    def find_version(self, name, alias):
        indices = self.list_indices(name)
        return indices[-1 if alias == "latest" else int(alias.removeprefix("v"))] if indices else None

    def get_membership(self, index):
        version = self.versions[index]
        name = version["artifactCollectionName"]
        project = {"id": "1", "internalId": "1", "name": version["projectName"], "entity": {"name": "team"}}
        collection = {"__typename": "ArtifactSequence", "name": name, "project": project}
        shared = {
            "versionIndex": self.list_indices(name).index(index),
            "createdAt": "2027-01-01T00:00:00",
            "aliases": [],
        }
        artifact = shared | dict.fromkeys(["description", "historyStep", "commitHash", "updatedAt"])
        artifact |= {"__typename": "Artifact", "id": str(index), "artifactSequence": collection, "state": "COMMITTED"}
        artifact |= {"artifactType": {"name": version["artifactTypeName"]}, "metadata": version.get("metadata")}
        artifact |= {"digest": version["digest"], "digestAlgorithm": version.get("digestAlgorithm")}
        artifact |= {"ttlDurationSeconds": -2, "ttlIsInherited": False, "tags": [], "size": 1, "fileCount": 1}
        membership = {"__typename": "ArtifactCollectionMembership", "id": str(index), "artifactCollection": collection}
        return shared | membership | {"artifact": artifact}


@contextmanager
def serve_fake_wandb(port=0):
    with FakeWandbServer(port) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(name="server")
def start_server(monkeypatch):
    """A fake server that this process is logged in to."""
    monkeypatch.delenv("WANDB_MODE")
    with serve_fake_wandb() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "7" * 40)
        yield server


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        text = (gzip.decompress(raw) if self.headers.get("Content-Encoding") == "gzip" else raw).decode(errors="ignore")
        self.server.received_text += text
        response = {}
        if self.path.endswith("/graphql"):
            body = json.loads(text)
            try:
                response = {"data": self.server.resolve_query(body["query"], body.get("variables") or {})}
            except PermissionError as error:
                response = {"data": None, "errors": [{"message": str(error)}]}
        elif self.path.endswith("/file_stream"):
            self.server.receive_file_stream(self.path.split("/")[-2], json.loads(text))
        self.send_payload(json.dumps(response).encode())

    def do_PUT(self):
        self.server.artifacts.files[self.path] = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_payload(b"")

    def do_GET(self):
        self.send_payload(self.server.artifacts.files.get(self.path, b""))

    def send_payload(self, payload):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *_):
        pass
