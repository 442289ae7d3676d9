"""A stand-in on loopback for the Hugging Face hub, for data sets and for models."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_API = re.compile(
    r"/api/(?:datasets|models)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?"
)
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


class Hub:
    def __init__(self):
        self.commits = {}
        self.requests = []

    def push(self, name, files):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits.setdefault(name, {}).update({commit: (commit, files), "main": (commit, files)})
        return commit

    def answer(self, url, form):
        self.requests.append(url)
        path = unquote(urlsplit(url).path)
        found = _API.fullmatch(path) or _FILE.fullmatch(path)
        if not found or found[1] not in self.commits:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        name, action, revision, inside = found.groups()
        if (revision or "main") not in self.commits[name]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = self.commits[name][revision or "main"]
        headers = {"X-Repo-Commit": commit}
        entries = [
            {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for file, data in files.items()
        ]
        if action in (None, "revision"):
            siblings = [{"rfilename": e["path"], "size": e["size"]} for e in entries]
            info = {"id": name, "sha": commit, "siblings": siblings}
            return 200, headers, json.dumps(info).encode()
        if action == "paths-info":
            return 200, headers, json.dumps([e for e in entries if e["path"] in form]).encode()
        if action == "tree" and not inside:
            return 200, headers, json.dumps(entries).encode()
        if action == "resolve" and inside in files:
            return 200, {**headers, "ETag": hashlib.sha1(files[inside]).hexdigest()}, files[inside]
        return 404, {**headers, "X-Error-Code": "EntryNotFound"}, b""


@contextlib.contextmanager
def serving(hub):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
            status, headers, body = hub.answer(self.path, form.get("paths", []))
            if status == 200 and (part := re.findall(r"\d+", self.headers["Range"] or "")):
                status, body = 206, body[int(part[0]) : int(part[1]) + 1 if part[1:] else None]
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
