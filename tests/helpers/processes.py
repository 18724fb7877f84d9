"""Whole runs as processes, from the example scripts."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.helpers.support import ROOT, expand

PATIENCE_SECONDS = 600
ENVIRONMENT = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@contextlib.contextmanager
def started(command, log, **variables):
    """In a process group of its own. Kills what is left of the process and its descendants at the end."""
    with log.open("w") as file:
        environment = os.environ | ENVIRONMENT | variables
        process = psutil.Popen(command, env=environment, stdout=file, stderr=subprocess.STDOUT, process_group=0)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


def script(algorithm, *overrides):
    return ["bash", ROOT / f"examples/countdown/run_{algorithm}.sh", *expand(overrides)]


def run_to_end(command, log, **variables):
    with started(command, log, **variables) as process:
        return process.wait(PATIENCE_SECONDS), log.read_text()


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def listening_addresses(processes):
    found = (each.laddr.ip for process in processes for each in process.net_connections() if each.status == "LISTEN")
    return {address.removeprefix("::ffff:").replace("::1", "127.0.0.1") for address in found}
