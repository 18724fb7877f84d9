"""The fork server of the workers. It runs no call itself, so each worker starts clean, in milliseconds."""

import faulthandler
import os
import socket
import sys
import threading
from collections.abc import Sequence
from functools import partial

import psutil

from agent_r1.errors import RunError
from agent_r1.processes.child import Child, ForkServer
from agent_r1.processes.fork_server import serve_forks
from agent_r1.processes.supervisor import FIRST_PASSED, python_command, start
from agent_r1.processes.tree import memory_by_child
from agent_r1.processes.workers.wire import SETTINGS
from agent_r1.processes.workers.worker import Worker
from agent_r1.registry import load_module

IMPORT_SECONDS = 600.0
EXIT_SECONDS = 15.0
CANNOT_PRELOAD = 75
"""The exit code of a server whose imports have left something that a fork would lose or share."""


class WorkerServer:
    """The run's handle on the workers' fork server, which starts when it is first needed. `fork` and `end` block."""

    weighing_seconds = 0.1

    def __init__(self, modules: Sequence[str]) -> None:
        self._modules, self._preloads = list(modules), True
        self._lock = threading.Lock()
        self._running: tuple[Child, ForkServer] | None = None
        self._workers: dict[int, Child] = {}
        self._has_forked = False

    def start(self) -> tuple[Child, ForkServer]:
        """Start the fork server unless it is running. This does not wait for its imports."""
        with self._lock:
            code = self._running[0].poll() if self._running else None
            # One that has failed in its imports would only fail again.
            if self._running is None or code == CANNOT_PRELOAD or (code is not None and self._has_forked):
                self._has_forked = False
                self._preloads &= code != CANNOT_PRELOAD
                ours, theirs = socket.socketpair()
                with theirs:
                    command = python_command(f"{__name__}:main", self._modules, self._preloads)
                    self._running = start(command, pass_fds=[theirs]), ForkServer(ours, IMPORT_SECONDS)
            return self._running

    def fork(self) -> tuple[int, socket.socket]:
        child, server = self.start()
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                worker = server.fork([theirs.fileno()])
        except (ConnectionError, TimeoutError) as error:
            ours.close()
            if child.wait(EXIT_SECONDS) == CANNOT_PRELOAD:
                return self.fork()
            child.kill()
            raise RunError(
                "The process that starts workers has ended or hangs, perhaps while importing your code. See its "
                f"output above, or set {SETTINGS}.isolation=thread."
            ) from error
        self._workers[worker.pid], self._has_forked = worker, True
        return worker.pid, ours

    def end(self, worker: int) -> int:
        """Kill a worker with all that it started, and return its exit code."""
        child = self._workers.pop(worker)
        child.kill()
        return child.wait() or 0

    async def sizes(self) -> dict[int, int]:
        return memory_by_child(self._running[0].pid) if self._running else {}


def main(modules: list[str], preloads: bool) -> None:
    control = socket.socket(fileno=FIRST_PASSED)
    control.set_inheritable(False)
    if preloads and not _import_for_all(modules):
        os._exit(CANNOT_PRELOAD)
    serve_forks(control, partial(_work, modules))
    os._exit(0)


def _import_for_all(modules: list[str]) -> bool:
    """Import the modules, and return whether forking is still safe: they left no threads, open files or children."""
    process = psutil.Process()
    files, threads = process.num_fds(), process.num_threads()
    for module in modules:
        load_module(module)
    # Of native threads, those of BLAS survive a fork, and those of torch do not.
    has_threads = threading.active_count() > 1 or ("torch" in sys.modules and process.num_threads() > threads)
    return not process.children() and not has_threads and process.num_fds() <= files


def _work(modules: list[str], descriptors: list[int]) -> None:
    connection = socket.socket(fileno=descriptors[0])
    faulthandler.enable()
    # A child that a call forks must not keep the connection open after the worker's death.
    os.register_at_fork(after_in_child=lambda: os.close(connection.detach()) if connection.fileno() >= 0 else None)
    for module in modules:
        load_module(module)
    Worker(connection).serve()
