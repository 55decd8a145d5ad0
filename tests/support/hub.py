"""The part of the Hugging Face Hub's HTTP API that huggingface_hub uses to read one dataset repository."""

import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY = "acme/clicks"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        #: The files of each commit, the commit of each branch, and the bytes sent of each file.
        self.commits, self.branches, self.sent_bytes = {}, {}, Counter()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def push(self, files, branch="main"):
        commit = self.branches[branch] = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit] = files
        return commit


def _describe_entries(files, prefix, is_recursive):
    entries = {}
    for path, data in files.items():
        parts = path.removeprefix(prefix).split("/") if path.startswith(prefix) else []
        for depth in range(1, (len(parts) if is_recursive else min(len(parts), 1)) + 1):
            entry = {"type": "file" if depth == len(parts) else "directory", "path": prefix + "/".join(parts[:depth])}
            entries[entry["path"]] = entry | {"size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    return [*entries.values()]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        match = re.fullmatch(rf"(?:/api)?/datasets/{REPOSITORY}(?:/([\w-]+)/([^/]+)/?(.*))?", url.path)
        if not match:
            return self.send_body(404, b"", {"X-Error-Code": "RepoNotFound"})
        action, revision, path = (unquote(group or "") for group in match.groups())
        commit = self.server.branches.get(revision or "main", revision)
        if (files := self.server.commits.get(commit)) is None:
            return self.send_body(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if action == "resolve" and path in files:
            return self.send_file(path, files[path], commit)
        if action == "paths-info":
            paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            result = [entry for entry in _describe_entries(files, "", True) if entry["path"] in paths]
        elif action in ("", "revision"):
            result = {"id": REPOSITORY, "sha": commit}
        elif not (result := _describe_entries(files, path and path + "/", "recursive=true" in url.query.lower())):
            return self.send_body(404, b"", {"X-Error-Code": "EntryNotFound"})
        self.send_body(200, json.dumps(result).encode(), {})

    do_HEAD = do_POST = do_GET

    def send_file(self, path, data, commit):
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": commit}
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            data = data[int(byte_range[1]) : int(byte_range[2]) + 1]
        self.server.sent_bytes[path] += len(data) * (self.command == "GET")
        self.send_body(206 if byte_range else 200, data, headers)

    def send_body(self, status, data, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data * (self.command != "HEAD"))

    def log_message(self, *_):
        pass
