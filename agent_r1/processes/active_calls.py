"""A table of which thread is in which call of users' code, in shared memory that the watchdog's process reads."""

import mmap
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

PULSE = struct.Struct("d")
SLOT = struct.Struct("Qd240s")
SLOTS = 2048
SIZE = PULSE.size + SLOTS * SLOT.size


class ActiveCall(NamedTuple):
    thread: int
    since: float
    label: str


class ActiveCalls:
    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE)
        self._free = list(range(PULSE.size, SIZE, SLOT.size))

    def share(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, SIZE)

    @contextmanager
    def showing(self, label: str) -> Iterator[None]:
        try:
            slot = self._free.pop()
        except IndexError:
            slot = 0
        try:
            if slot:
                text = label.encode(errors="replace")
                SLOT.pack_into(self._memory, slot, threading.get_native_id(), time.monotonic(), text)
            yield
        finally:
            if slot:
                SLOT.pack_into(self._memory, slot, 0, 0.0, b"")
                self._free.append(slot)

    def calls(self) -> list[ActiveCall]:
        """The innermost call of each thread."""
        slots = sorted(slot for slot in SLOT.iter_unpack(self._memory[PULSE.size :]) if slot[0])
        found = (
            ActiveCall(thread, since, text.rstrip(b"\0").decode(errors="replace")) for thread, since, text in slots
        )
        return list({call.thread: call for call in found}.values())

    @property
    def pulse(self) -> float:
        """When the event loop last had a turn, or 0 while no episodes are running."""
        return PULSE.unpack_from(self._memory)[0]

    @pulse.setter
    def pulse(self, when: float) -> None:
        PULSE.pack_into(self._memory, 0, when)


ACTIVE_CALLS = ActiveCalls()
