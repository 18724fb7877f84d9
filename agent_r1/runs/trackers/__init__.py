"""Copying a run's metrics to experiment trackers.

Each tracker has a process of its own, which follows metrics.jsonl. So one that raises, hangs or crashes costs the run
nothing, and its library's signal handlers, output capture and random draws stay out of the trainer.
"""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from agent_r1.config.schema import Config
from agent_r1.errors import Notify, install_advice
from agent_r1.processes.concurrency import in_thread
from agent_r1.processes.supervisor import start
from agent_r1.runs.folder import TRACKERS
from agent_r1.runs.terminal import Terminal

FINISH_SECONDS = 60
GRACE_SECONDS = 10
"""The time that a tracker gets to send the last metrics of a run that was killed."""


def installed_trackers(config: Config, warn: Notify = lambda message: None) -> list[str]:
    names = [name for name in dict.fromkeys(config.trainer.logger) if name != "console"]
    missing = [name for name in names if find_spec(name) is None]
    for name in missing:
        warn(f"trainer.logger names {name}, which is not installed. The run goes on without it. {install_advice(name)}")
    return [name for name in names if name not in missing]


@contextmanager
def tracking(config: Config, run: Path, step: int, terminal: Terminal) -> Iterator[None]:
    """Run a process for each installed tracker within this context. `step` is the one that the run resumes from."""
    with ExitStack() as stack:
        for name in installed_trackers(config):
            try:
                stack.enter_context(_follower(name, run, step, terminal))
            except OSError as error:
                terminal.warn(f"The tracker {name} cannot start, and the run goes on without it: {error}")
        yield


@contextmanager
def _follower(name: str, run: Path, step: int, terminal: Terminal) -> Iterator[None]:
    log = run / TRACKERS / f"{name}.log"
    log.parent.mkdir(exist_ok=True)
    command = [sys.executable, "-P", "-m", "agent_r1.runs.trackers.follower", name, str(run), str(step)]
    (their_input, running), (announced, their_output) = os.pipe(), os.pipe()
    given_up = False

    def watch() -> None:
        with open(announced, encoding="utf-8", errors="replace") as output:
            if place := output.readline().strip():
                terminal.say(f"{name}: {place}")
        if (status := process.wait()) and not given_up:
            said = log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]
            cause = said if status > 0 else f"signal {-status}"
            terminal.warn(f"The tracker {name} failed, and the run goes on without it: {cause:.300} (see {log})")

    with open(running, "wb") as while_running:
        with open(their_input, "rb") as stdin, open(their_output, "wb") as stdout, log.open("wb") as stderr:
            process = start(command, stdin=stdin, stdout=stdout, stderr=stderr, grace=GRACE_SECONDS)
        watching = in_thread(watch)
        try:
            yield
        finally:
            while_running.close()
            try:
                if not wait([watching], FINISH_SECONDS).done:
                    terminal.warn(f"The tracker {name} did not finish within {FINISH_SECONDS} s (see {log}).")
            finally:
                given_up = True
                process.kill()
                process.wait()
