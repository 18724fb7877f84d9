"""The trainer's end of a worker process. The trainer itself is never forked: it has threads, and torch."""

import asyncio
import os
import socket
from contextlib import suppress
from functools import cached_property
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from agent_r1.processes.child import Child, ForkServer
from agent_r1.processes.supervisor import python_command, start
from recipes.alfworld.env.scene import Failure, Scene

START_SECONDS = 300
WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


class EngineError(Exception):
    """Raised when a worker died or raised. It fails the episode, and is never a reward of zero."""


class Worker:
    def __init__(self, connection: Connection, name: str, process: Child) -> None:
        self._connection = connection
        self._name = name
        self._process = process
        self.pid = process.pid

    @property
    def is_alive(self) -> bool:
        return not self._connection.closed and self._process.poll() is None

    @cached_property
    def _server(self) -> ForkServer:
        """The worker as a fork server, which it becomes once it has nothing more to load."""
        return ForkServer(socket.socket(fileno=os.dup(self._connection.fileno())), START_SECONDS)

    async def fork(self, name: str) -> "Worker":
        try:
            return await asyncio.to_thread(_fork, self._server, name)
        except (ConnectionError, TimeoutError) as error:
            self.close()
            raise error if isinstance(error, TimeoutError) else _death_of(name) from None

    async def ask(self, request: str, seconds: float) -> Scene:
        try:
            with suppress(ConnectionError):  # Reported below too.
                self._connection.send(request)
            return await self._receive(seconds)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Kill the worker, with its forks."""
        self._process.kill()
        self._connection.close()

    async def _receive(self, seconds: float) -> Any:
        loop, descriptor, readable = asyncio.get_running_loop(), self._connection.fileno(), asyncio.Event()
        loop.add_reader(descriptor, readable.set)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(readable.wait(), seconds)
        finally:
            loop.remove_reader(descriptor)
        # The socket decides, and not the timer: an answer that came while the event loop was busy is in time.
        if not self._connection.poll():
            raise TimeoutError(
                f"The worker for {self._name} gave no answer within {seconds:g} s, and was ended. "
                "On a slow machine, raise recipe.engine_timeout or lower recipe.workers."
            )
        try:
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise _death_of(self._name) from None
        if isinstance(answer, Failure):
            raise EngineError(f"The engine failed on {self._name}. Fix that game, or remove its row.\n{answer.cause}")
        return answer


def _fork(server: ForkServer, name: str) -> Worker:
    ours, theirs = Pipe()
    with theirs:
        return Worker(ours, name, server.fork([theirs.fileno()]))


def _death_of(name: str) -> EngineError:
    return EngineError(
        f"The worker for {name} died. If it printed no cause and memory is short, lower recipe.max_open_games."
    )


_launcher: Worker | None = None


def launcher() -> Worker:
    """The fork server that has imported the engine. It is started on first use, and again if it has ended."""
    global _launcher
    if _launcher is None or not _launcher.is_alive:
        _launcher = _start_launcher()
    return _launcher


def _start_launcher() -> Worker:
    ours, theirs = Pipe()
    with theirs:
        command = python_command("recipes.alfworld.env.worker:main")
        process = start(command, env=os.environ | WORKER_ENVIRONMENT, stdout=None, pass_fds=[theirs.fileno()])
    return Worker(ours, "ALFWorld", process)
