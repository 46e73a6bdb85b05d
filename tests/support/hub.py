"""A stand-in for the Hugging Face hub, on loopback. It serves folders, and notes every file that is downloaded."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/[^/]+/?(.*))?", path)
        if not route or route[1] not in self.server.models:
            return self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        name, verb, file = route.groups()
        folder = self.server.models[name]
        files = {str(entry.relative_to(folder)): entry for entry in folder.rglob("*") if entry.is_file()}
        if verb == "resolve":
            return self._send_file(file, files.get(file))
        if verb == "tree":
            listed = {entry: path for entry, path in files.items() if entry.startswith(file)}
            body = [{"type": "file", "path": entry, "size": 1, "oid": _digest(path)} for entry, path in listed.items()]
        else:
            body = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": entry} for entry in files]}
        return self._reply(200, json.dumps(body).encode(), {})

    do_HEAD = do_GET

    def _send_file(self, name, path):
        if not path:
            return self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            self.server.downloads.append(name)
        return self._reply(200, path.read_bytes(), {"ETag": _digest(path)})

    def _reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, monkeypatch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.models = {}
        self.downloads = []
        self._monkeypatch = monkeypatch

    def publish(self, folder):
        """Returns its name."""
        self.models[f"tests/{folder.name}"] = folder
        return f"tests/{folder.name}"

    @property
    def downloaded_weights(self):
        return [name for name in self.downloads if name.endswith((".safetensors", ".bin"))]

    def go_offline(self):
        """As HF_HUB_OFFLINE=1 does."""
        self._monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@contextmanager
def local_hub(monkeypatch, cache):
    """The hub's client in this process talks to it, and starts with an empty cache."""
    with Hub(monkeypatch) as hub:
        address = f"http://127.0.0.1:{hub.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
