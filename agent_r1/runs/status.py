"""Whether a run is going on, and if not, how it ended."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Literal

import psutil

from agent_r1 import files
from agent_r1.config.schema import Config
from agent_r1.config.secrets import hide
from agent_r1.errors import AgentR1Error
from agent_r1.runs.folder import STATUS_FILE, RunFolder

KILLED = "Its process ended without a word: it was killed, perhaps for lack of memory, or the machine went down."
CLOCK_DRIFT_SECONDS = 60
"""The tolerance for a process's time of creation, which moves when the system's clock is set."""


@dataclass(frozen=True)
class Status:
    state: Literal["running", "finished", "stopped", "failed", "unknown"]
    total_steps: int | None = None
    cause: str | None = None
    host: str | None = None
    process: tuple[int, float] | None = None
    """The process's id and its time of creation, since ids are used again."""
    format_version: int = 1

    @property
    def is_elsewhere(self) -> bool:
        return self.host != socket.gethostname()

    def as_of_now(self) -> "Status":
        """The status, changed to "stopped" if its process has gone. A run that was killed could not record that."""
        if self.state != "running" or self.is_elsewhere or self.process is None:
            return self
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.process[0])
            is_same = abs(process.create_time() - self.process[1]) < CLOCK_DRIFT_SECONDS
            if is_same and process.status() != psutil.STATUS_ZOMBIE:
                return self
        return replace(self, state="stopped", cause=KILLED)


@contextmanager
def reporting_status(folder: RunFolder, config: Config, total_steps: int | None = None) -> Iterator[None]:
    process = psutil.Process()
    running = Status("running", total_steps, None, socket.gethostname(), (process.pid, process.create_time()))

    def write(status: Status) -> None:
        files.write_text(folder.path / STATUS_FILE, json.dumps(asdict(status)))

    write(running)
    try:
        yield
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):
            ended = replace(running, state="stopped", cause="It was interrupted, as by Ctrl-C or SIGTERM.")
        else:
            cause = str(error) if isinstance(error, AgentR1Error) else f"{type(error).__name__}: {error}"
            ended = replace(running, state="failed", cause=hide(cause, config._secrets))
        # A full disk must not hide the error that says so.
        with suppress(OSError):
            write(ended)
        raise
    write(replace(running, state="finished"))
