"""A separate process, free of our GIL, that names the call which has frozen the run and lets signals end it."""

import asyncio
import contextlib
import os
import select
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import cache
from typing import IO

import psutil

from agent_r1.processes.active_calls import ACTIVE_CALLS, SIZE, ActiveCall
from agent_r1.processes.child import Child
from agent_r1.processes.signals import SIGNALS
from agent_r1.processes.supervisor import FIRST_PASSED, python_command, start

PULSE_SECONDS = 0.25
FROZEN_SECONDS = 5.0
NUDGE_SECONDS = 2.0
ADVICE = (
    "No time-out can stop it in a thread. With actor_rollout_ref.rollout.agent.isolation=auto, tools, "
    "environments and rewards run in processes that can be killed."
)
_watchdog: Child | None = None


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Have the watchdog monitor the running event loop for the length of this context."""
    loop, signals = asyncio.get_running_loop(), _start()
    timer: asyncio.Handle

    def beat() -> None:
        nonlocal timer
        ACTIVE_CALLS.pulse = time.monotonic()
        timer = loop.call_later(PULSE_SECONDS, beat)

    # Python's handler in C writes there at once, whoever holds the lock.
    is_ours = threading.current_thread() is threading.main_thread()
    if is_ours and (other := signal.set_wakeup_fd(signals, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(other)
        is_ours = False
    timer = loop.call_soon(beat)
    try:
        yield
    finally:
        timer.cancel()
        ACTIVE_CALLS.pulse = 0.0
        if is_ours and (other := signal.set_wakeup_fd(-1)) != signals:
            signal.set_wakeup_fd(other)


def _start() -> int:
    """Start the watchdog unless it is running, and return the descriptor to which signals are to be written."""
    global _watchdog
    theirs, ours, memory = _channels(os.getpid())
    if _watchdog is None or _watchdog.poll() is not None:
        # What an earlier run's watchdog left unread.
        with contextlib.suppress(BlockingIOError):
            os.read(theirs, 2**16)
        command = python_command(f"{__name__}:main", os.getpid())
        _watchdog = start(command, stdout=None, pass_fds=[theirs, memory])
    return ours


@cache
def _channels(process: int) -> tuple[int, int, IO[bytes]]:
    theirs, ours = os.pipe()
    os.set_blocking(theirs, False)
    os.set_blocking(ours, False)
    memory = tempfile.TemporaryFile()  # noqa: SIM115
    memory.truncate(SIZE)
    ACTIVE_CALLS.share(memory.fileno())
    return theirs, ours, memory


def main(run: int) -> None:
    signals, memory = FIRST_PASSED, FIRST_PASSED + 1
    ACTIVE_CALLS.share(memory)
    asked_to_stop, named, nudged = 0.0, set[str](), False
    while True:
        if select.select([signals], [], [], 2 * PULSE_SECONDS)[0]:
            if not (numbers := os.read(signals, 4096)):
                return
            if set(SIGNALS) & set(numbers):
                asked_to_stop = asked_to_stop or time.monotonic()
        if not (pulse := ACTIVE_CALLS.pulse):
            asked_to_stop, nudged = 0.0, False
        frozen = time.monotonic() - pulse if pulse else 0.0
        if frozen < (NUDGE_SECONDS if asked_to_stop else FROZEN_SECONDS) or not (culprit := _culprit(run)):
            continue
        if culprit.label not in named:
            named.add(culprit.label)
            _say(f"Warning: The run has been frozen for {frozen:.0f} s in {culprit.label}. {ADVICE}")
        if asked_to_stop and not nudged:
            # Code that blocks the main thread can still be interrupted by the handler, and then the run is saved.
            nudged = True
            os.kill(run, signal.SIGTERM)
        elif asked_to_stop and time.monotonic() - max(asked_to_stop, pulse) > FROZEN_SECONDS:
            _say(f"Error: {culprit.label} does not let the run stop, so it is killed. Its checkpoints are intact.")
            os.kill(run, signal.SIGKILL)
            return


def _culprit(run: int) -> ActiveCall | None:
    """The call that has frozen the run: the one that computes, and so holds the GIL, or else blocks the event loop."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(run)
        before = {thread.id: thread.user_time + thread.system_time for thread in process.threads()}
        calls = ACTIVE_CALLS.calls()
        time.sleep(PULSE_SECONDS)
        used = {each.id: each.user_time + each.system_time - before.get(each.id, 0) for each in process.threads()}
        lasting = [call for call in ACTIVE_CALLS.calls() if call in calls]
        # Where a thread's id is not the one that psutil reports, every call is a suspect.
        suspects = [call for call in lasting if call.thread == run or used.get(call.thread, 1) > 0.015]
        if suspects and process.status() != psutil.STATUS_STOPPED:
            return max(suspects, key=lambda call: (used.get(call.thread, 0), call.since))
    return None


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"\n{message}", file=sys.stderr, flush=True)
