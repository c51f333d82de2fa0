"""A stand-in for the Hugging Face Hub on loopback. It has the routes and errors that huggingface_hub's source reads."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_dummyTokenForTheStandIn"
_API = re.compile(r"/api/datasets/(?P<name>[^/]+/[^/]+)(?:/(?P<route>revision|tree)/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/datasets/(?P<name>[^/]+/[^/]+)/(?P<route>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")


def _blob_id(content):
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()


def _error(status, code):
    return status, {"X-Error-Code": code}, json.dumps({"error": code}).encode()


class Hub:
    def __init__(self):
        self.gated, self.downloads = set(), []
        self._commits, self._branches = {}, {}
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, headers, body = hub._answer(self.command, urlsplit(self.path).path, self.headers)
                self.send_response(status)
                for name, value in (headers | {"Content-Length": str(len(body))}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

            def do_HEAD(self):
                self.do_GET()

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def commit(self, name, files, branch="main"):
        """Make `files` the whole content of the branch, and return the commit."""
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self._commits[name, commit], self._branches[name, branch] = files, commit
        return commit

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, method, path, headers):
        if not (asked := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return 404, {}, b""
        name, revision = asked["name"], unquote(asked["revision"] or "main")
        if (name, "main") not in self._branches:
            return _error(401, "RepoNotFound")
        commit = self._branches.get((name, revision), revision)
        if (files := self._commits.get((name, commit))) is None:
            return _error(404, "RevisionNotFound")
        if asked["route"] == "tree":
            listed = [{"type": "file", "path": it, "size": len(files[it]), "oid": _blob_id(files[it])} for it in files]
            return 200, {}, json.dumps(listed).encode()
        if asked["route"] != "resolve":
            return 200, {}, json.dumps({"id": name, "sha": commit}).encode()
        # A gated repository lists its files for anyone, and serves them only with a token.
        if name in self.gated and headers.get("Authorization") != f"Bearer {TOKEN}":
            return _error(401, "GatedRepo")
        if (content := files.get(file := unquote(asked["path"]))) is None:
            return _error(404, "EntryNotFound")
        self.downloads += [file] if method == "GET" else []
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_blob_id(content)}"'}, content
