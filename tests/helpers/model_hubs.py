"""A loopback server with the routes that the clients of Hugging Face and ModelScope take to upload a model."""

import base64
import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import urlsplit

from tests.helpers.loopback import serving

NAME, TOKEN = "me/model", "a-token-for-tests"


def hugging_face(hub, path, body):
    if path == "/api/validate-yaml":
        return {}
    if path == "/api/repos/create":
        if hub.is_private is None:
            hub.is_private = json.loads(body).get("visibility") == "private" or bool(json.loads(body).get("private"))
        return {"url": f"{hub.url}/{NAME}"}
    if path == f"/api/models/{NAME}":
        return {"id": NAME, "private": hub.is_private}
    if "/preupload/" in path:
        files = json.loads(body)["files"]
        return {"files": [{"path": each["path"], "uploadMode": "regular", "shouldIgnore": False} for each in files]}
    if "/commit/" in path:
        files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
        hub.files |= {each["path"]: base64.b64decode(each["content"]) for each in files}
        return {"commitUrl": f"{hub.url}/{NAME}/commit/{'0' * 40}", "commitOid": "0" * 40}
    return None


def modelscope(hub, path, body):
    if path == "/api/v1/models":
        if hub.is_private is None:
            hub.is_private = json.loads(body)["Visibility"] == 1
        return {"Code": 200, "Data": {}}
    if path == f"/api/v1/models/{NAME}" and hub.is_private is not None:
        return {"Code": 200, "Data": {"Path": "me", "Name": "model", "Visibility": 1 if hub.is_private else 5}}
    if path.endswith("/objects/batch"):
        ids = [each["oid"] for each in json.loads(body)["objects"]]
        return {
            "Data": {"objects": [{"oid": oid, "actions": {"upload": {"href": f"{hub.url}/blob/{oid}"}}} for oid in ids]}
        }
    if path.startswith("/blob/"):
        hub.blobs[path.removeprefix("/blob/")] = body
        return {}
    if "/commit/" in path:
        for each in json.loads(body)["actions"]:
            hub.files[each["path"]] = (
                hub.blobs[each["sha256"]] if each["type"] == "lfs" else base64.b64decode(each["content"])
            )
        return {"Code": 200, "Data": {}}
    return None


@contextmanager
def model_hub(name, home, is_private=None):
    """Gives the repository's state, and in `variables` what points a client at it. With None it does not exist yet."""
    hub = SimpleNamespace(is_private=is_private, files={}, blobs={})

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            is_known = TOKEN in str(self.headers)
            routes = {"huggingface": hugging_face, "modelscope": modelscope}[name]
            answer = routes(hub, urlsplit(self.path).path, body) if is_known else None
            self.send_response(401 if not is_known else 404 if answer is None else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer or {}).encode())

        do_POST = do_PUT = do_GET

        def log_message(self, *args):
            pass

    with serving(Handler) as server:
        hub.url = server.url
        hub.variables = {"HF_ENDPOINT": hub.url, "MODELSCOPE_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
        hub.variables |= {"HF_TOKEN": TOKEN, "MODELSCOPE_API_TOKEN": TOKEN}
        hub.variables |= {"HF_HOME": str(home), "MODELSCOPE_HOME": str(home), "MODELSCOPE_CACHE": str(home)}
        hub.variables |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        yield hub
