"""Starting child processes, and ending them with the run.

They are children of a small process of their own, the supervisor, which outlives a kill -9 of the run for long enough
to end them.
"""

import atexit
import json
import os
import pickle
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from agent_r1.processes.child import Child, ForkServer
from agent_r1.processes.signals import interrupted_by_signals

ANSWER_SECONDS = 120.0
END_SECONDS = 60.0
FIRST_PASSED = 3
"""The number that the first of `pass_fds` has in the child."""
CALL = """'{target}'
import json, sys
sys.path[:], arguments = json.loads(sys.argv.pop())
module, name = "{target}".split(":")
if module.startswith("recipes."):
    from agent_r1.recipe_path import extend_recipes_package
    extend_recipes_package()
getattr(__import__(module, fromlist=[name]), name)(*arguments)
"""
"""The program that `python_command` runs. Its first line names the target for whoever reads `ps`."""
File = int | IO[Any] | socket.socket


def python_command(target: str, *arguments: Any) -> list[str]:
    """The command that calls `module:function` with JSON values, on our `sys.path`."""
    order = json.dumps([[os.path.abspath(place) for place in sys.path], arguments])
    return [sys.executable, "-P", "-u", "-c", CALL.format(target=target), order]


def start(
    command: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | None = None,
    stdin: File | None = None,
    stdout: File | None = 1,
    stderr: File | None = 2,
    pass_fds: Sequence[File] = (),
    grace: float = 0.0,
) -> Child:
    """Start a program. A stream that is None is the null device.

    `grace` is the seconds that it gets between SIGTERM and SIGKILL. Without any, it is killed at once.
    """
    order = pickle.dumps((list(command), dict(os.environ if env is None else env), os.path.abspath(cwd or ".")))
    ours, theirs = socket.socketpair()
    with ours, open(os.devnull, "r+b") as null:
        with theirs:
            files = [null if each is None else each for each in (theirs, stdin, stdout, stderr, *pass_fds)]
            child = _supervisor.fork([each if isinstance(each, int) else each.fileno() for each in files], grace)
        ours.sendall(order)
        with ours.makefile("rb") as answer:
            if failure := answer.read():
                raise pickle.loads(failure)
    return child


@contextmanager
def supervised() -> Iterator[None]:
    """The context of a run: a stop signal raises RunInterrupted, and children started within are ended on exit."""
    earlier = weakref.WeakSet(_supervisor.children())
    with interrupted_by_signals():
        try:
            yield
        finally:
            _supervisor.end_all_but(set(earlier))


class _Supervisor:
    """The run's handle on the supervisor's process, which is started with the first child."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: tuple[subprocess.Popen[bytes], ForkServer] | None = None
        self._children: weakref.WeakSet[Child] = weakref.WeakSet()

    def children(self) -> list[Child]:
        with self._lock:
            return list(self._children)

    def fork(self, descriptors: list[int], grace: float) -> Child:
        with self._lock:
            if self._running is None or self._running[0].poll() is not None:
                self._running = self._start()
            child = self._running[1].fork(descriptors, grace)
            self._children.add(child)
            return child

    def _start(self) -> tuple[subprocess.Popen[bytes], ForkServer]:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                python_command("agent_r1.processes.daemon:main", theirs.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return process, ForkServer(ours, ANSWER_SECONDS)

    def end_all_but(self, kept: set[Child]) -> None:
        with self._lock:
            ending = [child for child in self._children if child not in kept]
            for child in ending:
                child.end()
            if any(child.poll() is None for child in kept):
                for child in ending:
                    child.wait(END_SECONDS)
            elif self._running:
                (process, server), self._running = self._running, None
                server.close()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(END_SECONDS)


def _forget_in_fork() -> None:
    """Reset the supervisor in a fork of the run's process, which must neither use nor end the original's children."""
    global _supervisor
    _supervisor = _Supervisor()


_supervisor = _Supervisor()
os.register_at_fork(after_in_child=_forget_in_fork)
atexit.register(lambda: _supervisor.end_all_but(set()))
