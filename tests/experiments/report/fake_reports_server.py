"""A fake W&B server on loopback, with the API that a Report and its figures run need."""

import base64
import gzip
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FakeReportsServer(ThreadingHTTPServer):
    """``views`` holds the Reports by id, ``runs`` the runs by id, and ``files`` the uploads by path."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.views, self.runs, self.files = {}, {}, {}
        self.created_count = 0
        self.is_read_only = False

    def execute_query(self, query, variables):
        if "upsertView" in query:
            if self.is_read_only:
                return {"errors": [{"message": "permission denied"}]}
            return {"data": {"upsertView": {"view": self._upsert_view(variables)}}}
        return {"data": self._build_response_data(query, variables)}

    def _upsert_view(self, variables):
        project = {"name": variables["projectName"], "entityName": variables["entityName"]}
        self.created_count += variables["id"] is None
        key = variables["id"] or base64.b64encode(f"View:{self.created_count}".encode()).decode()
        self.views[key] = variables | {"id": key, "project": project}
        return self.views[key]

    def _build_response_data(self, query, variables):
        if "SpecificReport" in query:
            return {"view": self.views.get(variables["reportId"])}
        if "ProjectInternalId" in query:
            return {"project": {"id": "1", "internalId": f"id of {variables['projectName']}"}}
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            run = self.runs.setdefault(name, variables)
            project = {"id": "1", "name": run["project"], "entity": {"id": "1", "name": run["entity"]}}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if "createRunFiles" in query:
            files = [
                {"name": name, "uploadUrl": f"{self.url}/{variables['run']}/{name}"} for name in variables["files"]
            ]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        user = {"id": "1", "entity": "team", "username": "user", "name": "", "email": "", "admin": False, "flags": "{}"}
        user |= {"deletedAt": None, "teams": {"edges": []}, "apiKeys": {"edges": []}}
        return {"viewer": user, "serverInfo": {"features": []}}


class _RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._read_body()
        request = json.loads(body) if self.path.endswith("/graphql") else None
        self._send_json(self.server.execute_query(request["query"], request.get("variables") or {}) if request else {})

    def do_PUT(self):
        self.server.files[self.path] = self._read_body()
        self._send_json({})

    def _read_body(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(raw) if self.headers.get("Content-Encoding") == "gzip" else raw

    def _send_json(self, response):
        payload = json.dumps(response).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *arguments):
        pass
