"""Serving a Flask app on waitress."""

import argparse
import logging
import socket
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import waitress
from flask import Flask
from werkzeug.exceptions import HTTPException

from agent_r1.errors import RunError, exit_on_error

LOOPBACK = "127.0.0.1"
MAX_REQUEST_BYTES = 2**24
THREADS = 8
OPEN_CONNECTIONS = 512
WAITING_CONNECTIONS = 4096


def create_service(name: str) -> Flask:
    """An app whose errors are JSON, as in `{"error": "..."}`: `abort(400, "...")` refuses a request."""
    app = Flask(name)
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES

    @app.errorhandler(HTTPException)
    def as_json(error: HTTPException) -> tuple[dict[str, Any], int]:
        if cause := getattr(error, "original_exception", None):
            # The log of a service that a run started goes with it.
            frame = traceback.extract_tb(cause.__traceback__)[-1]
            return {"error": f"{type(cause).__name__} in {Path(frame.filename).name}:{frame.lineno}: {cause}"}, 500
        return {"error": error.description}, error.code or 500

    return app


def listen(host: str = LOOPBACK, port: int = 0) -> socket.socket:
    """Open a listening socket. Port 0 takes a free one."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=WAITING_CONNECTIONS)
    except (OSError, OverflowError) as error:
        raise RunError(f"Cannot listen on {host}:{port} ({error}). Choose another --port.") from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_on(app: Flask, listener: socket.socket) -> None:
    """Serve the app on a listening socket until Ctrl-C."""
    # A batch of episodes always asks more at once than there are threads, which waitress would warn of each time.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    waitress.create_server(
        app,
        sockets=[listener],
        threads=THREADS,
        connection_limit=OPEN_CONNECTIONS,
        backlog=WAITING_CONNECTIONS,
        max_request_body_size=MAX_REQUEST_BYTES,
        asyncore_use_poll=True,
    ).run()


def serve(app: Flask, host: str = LOOPBACK, port: int = 0) -> None:
    """Print the address, and serve until Ctrl-C."""
    with listen(host, port) as listener:
        print(f"Serving on {url_of(listener)}", flush=True)
        serve_on(app, listener)


def serve_command(
    parser: argparse.ArgumentParser, create_app: Callable[..., Flask], port: int, argv: list[str] | None = None
) -> None:
    """The command line of a service. The parser's own options go to `create_app`, by name."""
    parser.add_argument("--host", default=LOOPBACK, help="default: %(default)s. The service has no authentication")
    parser.add_argument("--port", type=int, default=port, help="default: %(default)s")
    options = vars(parser.parse_args(argv))
    address = options.pop("host"), options.pop("port")
    with exit_on_error():
        serve(create_app(**options), *address)
