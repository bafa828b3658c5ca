"""A stand-in for the Hugging Face hub on loopback, which keeps each commit of the models pushed to it."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if server.refuses:
            return self.send(401, {"error": "Invalid credentials"})
        if self.path == "/api/repos/create":
            name = "{organization}/{name}".format(**(asked := json.loads(body)))
            server.created.setdefault(name, asked)
            return self.send(200, {"url": f"{server.address}/{name}"})
        if "/preupload/" in self.path:
            listed = json.loads(body)["files"]
            modes = [{"path": one["path"], "uploadMode": "regular", "shouldIgnore": False} for one in listed]
            return self.send(200, {"files": modes})
        if found := re.match("/api/models/(.+)/commit/", self.path):
            lines = (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file")
            commit = server.commit(found[1], {one["path"]: base64.b64decode(one["content"]) for one in lines})
            return self.send(
                200, {"commitUrl": f"{server.address}/{found[1]}/commit/{commit}", "commitOid": commit}
            )
        return self.send(200, {})

    def do_GET(self):
        if (name := self.path.removeprefix("/api/models/")) in self.server.created:
            asked = self.server.created[name]
            return self.send(
                200, {"id": name, "private": asked.get("private") or asked.get("visibility") == "private"}
            )
        if not (found := re.match("/(.+)/resolve/([^/]+)/([^?]+)", self.path)):
            return self.send(404, {}, [("X-Error-Code", "EntryNotFound")])
        if not (commits := self.server.models.get(found[1])):
            return self.send(404, {}, [("X-Error-Code", "RepoNotFound")])
        commit = [*commits][-1] if found[2] == "main" else found[2]
        if (content := commits[commit].get(found[3])) is None:
            return self.send(404, {}, [("X-Error-Code", "EntryNotFound"), ("X-Repo-Commit", commit)])
        return self.send(
            200, content, [("X-Repo-Commit", commit), ("ETag", hashlib.sha1(content).hexdigest())]
        )

    do_HEAD = do_GET

    def send(self, status, body, headers=()):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for header in [("Content-Length", str(len(content))), *headers]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def log_message(self, *unused):
        pass


class HubServer(ThreadingHTTPServer):
    def commit(self, name, files):
        commits = self.models.setdefault(name, {})
        commits[commit := f"{len(commits) + 1:040x}"] = files
        return commit

    def publish(self, name, folder):
        return self.commit(name, {path.name: path.read_bytes() for path in folder.iterdir()})


@contextmanager
def serving_hub(monkeypatch, cache):
    with HubServer(("127.0.0.1", 0), Hub) as server:
        server.models, server.created, server.refuses = {}, {}, False
        server.address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": server.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.address)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it remembers its endpoint
        monkeypatch.setenv("HF_TOKEN", "not-a-real-token")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
