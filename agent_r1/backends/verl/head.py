"""Starting the run's own Ray head in a child process, where it does not share the trainer's signals."""

import json
import logging
import signal
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from agent_r1.errors import RunError
from agent_r1.processes.supervisor import FIRST_PASSED, python_command, start

STOP_SECONDS = 20
LOG_LINES_SHOWN = 12


@contextmanager
def started(options: Mapping[str, Any]) -> Iterator[str]:
    """Run a Ray head for the length of the block, and yield its address. `options` are those of `ray.init`."""
    ours, theirs = socket.socketpair()
    with ours, ours.makefile("rw") as channel, tempfile.TemporaryFile("w+", errors="replace") as log:
        with theirs:
            command = python_command(f"{__name__}:main")
            head = start(command, stdout=log, stderr=log, pass_fds=[theirs], grace=STOP_SECONDS)
        try:
            print(json.dumps(options), file=channel, flush=True)
            if not (address := channel.readline().strip()):
                head.wait()
                log.seek(0)
                said = "".join(log.readlines()[-LOG_LINES_SHOWN:])
                raise RunError(f"Ray could not start:\n{said}Check verl.ray_kwargs.ray_init, and the machine's load.")
            yield address
        finally:
            head.end()
            head.wait()


def main() -> None:
    with socket.socket(fileno=FIRST_PASSED) as connection, connection.makefile("rw") as channel:
        connection.set_inheritable(False)
        options = json.loads(channel.readline())
        import ray

        context = ray.init(**options, log_to_driver=False, logging_level=logging.ERROR)
        print(context.address_info["gcs_address"], file=channel, flush=True)
    # Ray's own handler of SIGTERM shuts it down.
    while True:
        signal.pause()
