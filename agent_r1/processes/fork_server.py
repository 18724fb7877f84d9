"""The loop of a fork server: it forks a child for each request, and ends each with all its descendants.

The supervisor is one whose children exec a program. Those of the workers and of ALFWorld are among its children.
multiprocessing's fork server cannot take their place: a process has only one, and it ends no child.
"""

import gc
import math
import os
import resource
import select
import signal
import socket
import struct
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from agent_r1.processes import tree

GRACE = struct.Struct("d")
"""The format of a fork request: the seconds of grace. The child's lifeline and its job's descriptors come with it."""
NUMBER = struct.Struct("q")
"""The format of the answer, which is the child's pid or a negative errno, and of the exit code on its lifeline."""
KILL = b"K"
MAX_DESCRIPTORS = 16
OPEN_FILES = 2**16
TICK_SECONDS = 0.5
ORPHAN_SECONDS = 10.0
"""How long an exit code is held back for an orphan that cannot be killed, such as one of another user."""
Job = Callable[[list[int]], object]


@dataclass
class _Child:
    lifeline: socket.socket
    """A socket to the client. When that end closes, even by kill -9, the child gets SIGTERM and `grace` seconds."""
    grace: float
    is_ending: bool = False
    deadline: float = math.inf


def serve_forks(control: socket.socket, job: Job) -> None:
    """Fork a child for each request, until the client hangs up or the parent dies and no descendant is left.

    The process must have one thread.
    """
    # Collecting would write to, and so copy, every page that the children share.
    gc.freeze()
    _Server(control, job).serve()


class _Server:
    def __init__(self, control: socket.socket, job: Job) -> None:
        self._control, self._job = control, job
        self._parent, self._is_open = os.getppid(), True
        self._is_subreaper = tree.become_subreaper()
        self._children: dict[int, _Child] = {}
        self._ended: list[tuple[socket.socket, int]] = []
        self._last_report = time.monotonic()
        control.setblocking(True)
        control.set_inheritable(False)
        self._wakeup = socket.socketpair()
        self._wakeup[1].setblocking(False)
        signal.set_wakeup_fd(self._wakeup[1].fileno(), warn_on_full_buffer=False)
        # A scheduler may signal every process of a job. The run then saves, and needs this one to the last.
        numbers = signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP
        self._handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
        soft, hard = self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(OPEN_FILES, hard % 2**63)), hard))

    def serve(self) -> None:
        while self._is_open or self._children or self._ended:
            ready = self._wait()
            if self._wakeup[0].fileno() in ready:
                self._wakeup[0].recv(4096)
            if self._control.fileno() in ready:
                self._answer()
            # A process that the client forked may keep its sockets open after its death.
            self._is_open &= os.getppid() == self._parent
            for pid, child in self._children.items():
                if child.lifeline.fileno() in ready and _read(child.lifeline) == KILL:
                    child.is_ending, child.deadline = True, 0.0
                elif not child.is_ending and (child.lifeline.fileno() in ready or not self._is_open):
                    child.is_ending, child.deadline = True, time.monotonic() + child.grace
                    if child.grace:
                        with suppress(OSError):
                            os.kill(pid, signal.SIGTERM)
                if child.deadline <= time.monotonic():
                    tree.kill_tree(pid, self._is_subreaper)
            self._reap()

    def _wait(self) -> set[int]:
        poll = select.poll()
        lifelines = [child.lifeline for child in self._children.values() if not child.is_ending]
        for each in (self._wakeup[0], *lifelines, *([self._control] if self._is_open else [])):
            poll.register(each, select.POLLIN)
        return {descriptor for descriptor, _ in poll.poll(1000 * TICK_SECONDS)}

    def _answer(self) -> None:
        try:
            request, descriptors, _, _ = socket.recv_fds(self._control, GRACE.size, MAX_DESCRIPTORS)
            if request:
                self._control.sendall(NUMBER.pack(self._fork(GRACE.unpack(request)[0], descriptors)))
            self._is_open = bool(request)
        except ConnectionError:
            self._is_open = False

    def _fork(self, grace: float, descriptors: list[int]) -> int:
        lifeline, given = socket.socket(fileno=descriptors[0]), descriptors[1:]
        lifeline.setblocking(True)
        try:
            if not (pid := os.fork()):
                lifeline.close()
                self._run_job(given)
            self._children[pid] = _Child(lifeline, grace)
            return pid
        except OSError as error:
            lifeline.close()
            return -(error.errno or 1)
        finally:
            for descriptor in given:
                os.close(descriptor)

    def _run_job(self, descriptors: list[int]) -> NoReturn:
        code = 1
        try:
            # In a session of its own: a signal to the run's group is for the run, which wants to save first.
            os.setsid()
            # Its orphans stay with it while it lives, so any that the server inherits are those of an ended child.
            tree.become_subreaper()
            tree.die_with_parent()
            signal.set_wakeup_fd(-1)
            for number, handler in self._handlers.items():
                signal.signal(number, handler)
            lifelines = [*(child.lifeline for child in self._children.values()), *(each for each, _ in self._ended)]
            for each in (self._control, *self._wakeup, *lifelines):
                each.close()
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)
            self._job(descriptors)
            code = 0
        except (ConnectionError, EOFError):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _reap(self) -> None:
        """Collect ended children and kill their orphans. An exit code is sent only once those have gone too."""
        if not self._ended:
            self._last_report = time.monotonic()
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._children.pop(found[0], None):
                    tree.kill_group(found[0])
                    self._ended.append((child.lifeline, os.waitstatus_to_exitcode(found[1])))
        if not self._ended:
            return
        orphans = tree.own_children() - self._children.keys()
        for orphan in orphans:
            tree.kill_tree(orphan, self._is_subreaper)
        if not orphans or time.monotonic() - self._last_report > ORPHAN_SECONDS:
            while self._ended:
                lifeline, code = self._ended.pop()
                with lifeline, suppress(OSError):
                    lifeline.sendall(NUMBER.pack(code))


def _read(lifeline: socket.socket) -> bytes:
    try:
        return lifeline.recv(len(KILL))
    except OSError:
        return b""
