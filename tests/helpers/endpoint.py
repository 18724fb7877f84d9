"""Someone else's OpenAI-compatible endpoint, on loopback."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

from tests.helpers.loopback import serving


@contextmanager
def chat_endpoint(answer):
    """`answer(request)` gives the reply's text, or a status code with which to fail."""
    seen = SimpleNamespace(requests=[], keys=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            seen.requests.append(request)
            seen.keys.append(self.headers["authorization"])
            result = answer(request)
            choice = {"index": 0, "message": {"role": "assistant", "content": result}, "finish_reason": "stop"}
            failed = isinstance(result, int)
            body = {"error": {"message": f"no, {seen.keys[-1]}"}} if failed else {"id": "1", "choices": [choice]}
            self.send_response(result if failed else 200)
            self.send_header("content-type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *args):
            pass

    with serving(Handler) as server:
        seen.url = f"{server.url}/v1"
        yield seen
