"""A stand-in for the Hugging Face Hub on loopback, which the real client talks to.

    with fake_hub(tmp_path) as hub:      # Points this process, and the ones it starts, at it.
        ...
        hub.repos["datasets/me/store"].files        # {path: bytes}; also .commits and .private
        hub.requests                                # [(method, path)]

Large files travel by Xet, as on the Hub, and by LFS for a client that has Xet turned off. With `hub.version = 2`, new
repositories are of the kind that lists no SHA-256 and has commits of 64 digits.
"""

import base64
import hashlib
import json
import os
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants
from huggingface_hub.utils import close_session
from huggingface_hub.utils._xet import XET_CONNECTION_INFO_CACHE, abort_xet_session

from testkit import xet

TOKEN = "hf_standintoken0123456789"
LARGE = (".tar", ".parquet", ".safetensors", ".mp4", ".zip", ".gz", ".jpg")


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@dataclass
class Repo:
    private: bool = False
    commits: dict = field(default_factory=dict)  # The files, by commit id, oldest first.
    tags: dict = field(default_factory=dict)
    version: int = 1

    def commit(self, files):
        digits = 64 if self.version == 2 else 40
        self.commits[sha256(f"{id(self)} {len(self.commits)}".encode())[:digits]] = files
        return self.head

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]


class Hub(ThreadingHTTPServer):
    request_queue_size = 64  # Xet opens many connections at once.

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.requests = {}, {}, []
        self.xet, self.version = xet.Storage(f"{self.url}/xet"), 1
        self.fault = lambda method, path: None  # May give a status, "drop" or "cut".

    def add(self, name, folder):
        """Holds a folder's files as `datasets/OWNER/NAME` or `models/OWNER/NAME`."""
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.repos.setdefault(name, Repo()).commit(files)

    def downloads(self):
        plain = [path for method, path in self.requests if method == "GET" and "/resolve/" in path]
        return [re.sub(r".*/resolve/\w+/", "", path) for path in plain] + self.xet.downloads

    def uploads(self):
        """How many large files have been sent, with repeats."""
        return self.xet.uploads + sum(path.startswith("/blobs/") for _, path in self.requests)

    def handle_error(self, request, address):
        """A client that hangs up is no news."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if self.fault == "cut" else data)

    def handle_any(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append((self.command, path))
        self.fault = hub.fault(self.command, path)
        if self.fault == "drop":
            return None
        if isinstance(self.fault, int):
            return self.reply({"error": "injected"}, self.fault, Retry_After=0)
        if path.startswith("/xet/"):
            return self.reply(*hub.xet.answer(path.removeprefix("/xet"), body, self.headers.get("Range")))
        if path == "/api/validate-yaml":
            return self.reply({})
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path.startswith("/blobs/"):
            hub.blobs[sha256(body)] = body
            return self.reply({})
        match = re.fullmatch(r"(?:/api)?(?:/(datasets|models))?/([^/]+/[^/]+?)(?:\.git)?(?:/([^/]+)(?:/(.*))?)?", path)
        if not match or not (repo := hub.repos.get(f"{match[1] or 'models'}/{match[2]}")):
            return self.reply({"error": "no such repository"}, 404, X_Error_Code="RepoNotFound")
        revision, _, name = (match[4] or "main").partition("/")
        revision = revision if revision in repo.commits else repo.tags.get(revision, repo.head)
        route = (match[3] or "revision").replace("-", "_")
        return getattr(self, f"on_{route}")(repo, match[2], revision, name, body)

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def create(self, request):
        kind, name = request.get("type") or "model", f"{request['organization']}/{request['name']}"
        url = f"{self.server.url}/{'datasets/' * (kind == 'dataset')}{name}"
        if f"{kind}s/{name}" in self.server.repos:
            return self.reply({"error": "exists", "url": url}, 409)
        private = request.get("private") or request.get("visibility") == "private"
        repo = self.server.repos[f"{kind}s/{name}"] = Repo(private, version=self.server.version)
        repo.commit({".gitattributes": b""})
        return self.reply({"url": url})

    def on_revision(self, repo, repo_id, revision, *_):
        siblings = [{"rfilename": path} for path in repo.commits[revision]]
        self.reply({"id": repo_id, "sha": revision, "private": repo.private, "siblings": siblings})

    def on_refs(self, repo, *_):
        tags = [{"name": tag, "ref": f"refs/tags/{tag}", "targetCommit": commit} for tag, commit in repo.tags.items()]
        self.reply({"branches": [], "converts": [], "tags": tags})

    def on_settings(self, repo, _id, _revision, _name, body):
        request = json.loads(body)
        repo.private = request.get("private", request.get("visibility") == "private")
        self.reply({})

    def on_tree(self, repo, _id, revision, *_):
        def describe(path, data):
            entry = {"type": "file", "path": path, "size": len(data), "oid": git_id(data)}
            if path.endswith(LARGE):
                entry["xetHash"] = self.server.xet.offer(path, data)
                if repo.version == 1:
                    entry["lfs"] = {"oid": sha256(data), "size": len(data), "pointerSize": 1}
            return entry

        self.reply([describe(path, data) for path, data in repo.commits[revision].items()])

    def on_xet_read_token(self, *_):
        address, token, expiry = self.server.xet.url, "xet-token", int(time.time()) + 3600
        body = {"casUrl": address, "accessToken": token, "exp": expiry}
        self.reply(body, X_Xet_Cas_Url=address, X_Xet_Access_Token=token, X_Xet_Token_Expiration=expiry)

    on_xet_write_token = on_xet_read_token

    def on_resolve(self, repo, repo_id, revision, name, _body):
        if (data := repo.commits[revision].get(name)) is None:
            return self.reply({"error": "no such file"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=revision)
        headers = {"ETag": f'"{sha256(data)}"', "X_Repo_Commit": revision}
        if name.endswith(LARGE) and data:
            kind = "datasets" if self.path.startswith("/datasets/") else "models"
            headers["X_Xet_Hash"] = self.server.xet.offer(name, data)
            headers["X_Xet_Refresh_Route"] = f"{self.server.url}/api/{kind}/{repo_id}/xet-read-token/{revision}"
        if start := re.match(r"bytes=(\d+)-", self.headers.get("Range", "")):
            span = f"bytes {start[1]}-{len(data) - 1}/{len(data)}"
            return self.reply(data[int(start[1]) :], 206, Content_Range=span, **headers)
        return self.reply(data, **headers)

    def on_preupload(self, repo, _id, _revision, _name, body):
        def describe(path):
            is_large, data = path.endswith(LARGE), repo.files.get(path)
            if is_large and repo.version == 2:
                known = next((key for key, held in self.server.xet.uploaded.items() if held == data), None)
                return {"path": path, "uploadMode": "xet", "shouldIgnore": False, "xetHash": known}
            known = {} if data is None else {"oid": sha256(data) if is_large else git_id(data)}
            return {"path": path, "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False, **known}

        self.reply({"files": [describe(file["path"]) for file in json.loads(body)["files"]]})

    def on_info(self, _repo, _id, _revision, _name, body):
        objects = json.loads(body)["objects"]
        for entry in objects:
            if entry["oid"] not in self.server.blobs:
                entry["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{entry['oid']}"}}
        self.reply({"objects": objects})

    def on_commit(self, repo, repo_id, _revision, _name, body):
        files, by_xet = dict(repo.files), dict(self.server.xet.uploaded)
        large = self.server.blobs | by_xet | {sha256(data): data for data in by_xet.values()}
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                if files.pop(value["path"], None) is None:
                    return self.reply({"error": "no such file"}, 404, X_Error_Code="EntryNotFound")
            elif kind != "header":
                files[value["path"]] = base64.b64decode(value["content"]) if kind == "file" else large[value["oid"]]
        revision = repo.commit(files)
        return self.reply({"commitOid": revision, "commitUrl": f"{self.server.url}/{repo_id}/commit/{revision}"})


@contextmanager
def fake_hub(folder):
    hub, home = Hub(), folder / "hf-home"
    environment = {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": TOKEN,
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_DISABLE_XET": "0",
        "HF_XET_CACHE": str(home / "xet"),
        **xet.CLIENT_SETTINGS,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "EVOSCENE_CACHE": str(folder / "shard-cache"),
    }
    # The client has read its environment already.
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": environment["HF_HUB_CACHE"],
        "HF_HUB_DISABLE_XET": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_OFFLINE": False,
    }
    threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
    try:
        with (
            patch.dict(os.environ, environment),
            patch.multiple(constants, **settings),
            patch("huggingface_hub.hf_api.api.endpoint", hub.url),
        ):
            yield hub
    finally:
        hub.shutdown()
        hub.server_close()
        close_session()
        abort_xet_session()  # It holds this stand-in's settings.
        XET_CONNECTION_INFO_CACHE.clear()
