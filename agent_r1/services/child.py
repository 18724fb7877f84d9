"""The process of a service that a run started. Its standard input names the app."""

import json
import socket
import sys

from agent_r1.errors import AgentR1Error
from agent_r1.processes.supervisor import FIRST_PASSED
from agent_r1.registry import load_object
from agent_r1.services.server import serve_on


def main() -> None:
    order, listener = json.load(sys.stdin), socket.socket(fileno=FIRST_PASSED)
    listener.set_inheritable(False)
    try:
        app = load_object(order["factory"])(**order["arguments"])
    except AgentR1Error as error:
        sys.exit(str(error))
    serve_on(app, listener)
