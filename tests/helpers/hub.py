"""A loopback server with the routes of the Hugging Face hub that a data set download takes."""

import hashlib
import io
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers.loopback import serving

COMMIT = "0" * 40


def parquet_bytes(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


@contextmanager
def serve_hub(repository, files):
    """Gives the server's URL."""

    def answer(path):
        if path.startswith(f"/api/datasets/{repository}/tree/"):
            listing = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            return json.dumps(listing).encode()
        if path.startswith(f"/api/datasets/{repository}"):
            return json.dumps({"id": repository, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}).encode()
        return files.get(path.removeprefix(f"/datasets/{repository}/resolve/{COMMIT}/"))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = answer(unquote(urlsplit(self.path).path))
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"")))
            self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with serving(Handler) as server:
        yield server.url


@contextmanager
def serve_dataset(repository, files, cache):
    """Gives a function that runs Python with these arguments against the server."""
    with serve_hub(repository, files) as url:
        hub = {"HF_ENDPOINT": url, "HF_HOME": str(cache), "HF_HUB_OFFLINE": "0"}
        environment = os.environ | hub | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_CACHE": str(cache / "hub")}
        yield lambda *args: subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True)
