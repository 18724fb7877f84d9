"""A loopback server with the routes of ModelScope that the SDK takes to download a data set."""

import hashlib
import json
import os
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import PurePosixPath
from unittest import mock
from urllib.parse import parse_qsl, urlsplit

from agent_r1.data.release import REPOSITORY
from tests.helpers.loopback import serving

ROUTE = f"/api/v1/datasets/{REPOSITORY}/repo"


@dataclass
class Release:
    files: dict[str, bytes]
    cut_off: set[str] = field(default_factory=set)
    """The connection breaks before the last byte of these files."""
    downloads: list[str] = field(default_factory=list)
    requests: list[tuple[str, dict]] = field(default_factory=list)
    """The path and the headers of each."""

    def listing(self):
        folders = {str(parent) for name in self.files for parent in PurePosixPath(name).parents} - {"."}
        return [{"Path": name, "Type": "tree"} for name in sorted(folders)] + [
            {"Path": name, "Type": "blob", "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}
            for name, data in self.files.items()
        ]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        release, url = self.server.release, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        release.requests.append((url.path, dict(self.headers)))
        if url.path == f"{ROUTE}/tree":
            size, page = int(query["PageSize"]), int(query["PageNumber"])
            entries = release.listing()[(page - 1) * size : page * size]
            self.reply(200, json.dumps({"Code": 200, "Data": {"Files": entries}}).encode())
        elif url.path == ROUTE and (name := query.get("FilePath")) in release.files:
            release.downloads.append(name)
            data, start = release.files[name], int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
            extent = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
            self.reply(206 if start else 200, data[start:], extent, whole=name not in release.cut_off)
        else:
            self.reply(404, b"{}")

    def reply(self, status, body, headers=None, whole=True):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if whole else body[:-1])

    def log_message(self, *args):
        pass


@contextmanager
def serve_release(files, home):
    """Meanwhile the SDK talks to this server, in this process and its children, and keeps its own files in `home`.

    `files` maps paths such as "alfworld/train.parquet" to bytes. Gives a Release.
    """
    with serving(Handler) as server:
        server.release = Release(dict(files))
        settings = {
            "MODELSCOPE_ENDPOINT": server.url,
            "MODELSCOPE_HOME": str(home / "home"),
            "MODELSCOPE_CACHE": str(home / "cache"),
            "MODELSCOPE_API_TOKEN": "",
            # Read once, when the SDK is imported.
            "MODELSCOPE_DOWNLOAD_MAX_RETRIES": "1",
        }
        with mock.patch.dict(os.environ, settings):
            yield server.release
