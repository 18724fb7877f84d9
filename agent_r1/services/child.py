"""The process of a service that a run started. Its standard input names the app, and closes when the run ends."""

import json
import os
import signal
import socket
import sys
import threading

from agent_r1.errors import AgentR1Error
from agent_r1.registry import load_object
from agent_r1.services.server import serve_on


def end_with_the_run() -> None:
    # Also after kill -9, when the run has no chance to stop its services. Unbuffered: sys.stdin's lock, held here,
    # would abort the interpreter's own exit.
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    order = json.loads(sys.stdin.readline())
    threading.Thread(target=end_with_the_run, daemon=True).start()
    sys.path[:] = order["path"]
    try:
        app = load_object(order["factory"])(**order["arguments"])
    except AgentR1Error as error:
        sys.exit(str(error))
    serve_on(app, socket.socket(fileno=order["listener"]))


if __name__ == "__main__":
    main()
