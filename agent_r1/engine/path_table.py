"""The requests' paths of slots, kept on the device, so that a step uploads only what has changed."""

import weakref
from collections.abc import Sequence

import numpy as np
import torch

from agent_r1.engine.device import upload

FIRST_SHAPE = 256, 2048


class PathTable:
    """A table of slots on the device, with a row per request.

    A request is known by the array that its paths are views of, and its row is freed with that array.
    """

    def __init__(self, device: torch.device) -> None:
        self.slots = torch.empty(0, dtype=torch.int32, device=device)
        """The rows, end to end. It is another tensor once the table has grown."""
        self._uploaded = np.empty((0, 0), np.int32)
        self._rows: dict[int, int] = {}
        self._free: list[int] = []

    def update(self, paths: Sequence[np.ndarray]) -> np.ndarray:
        """Bring the table up to date, and return where each path starts in it."""
        rows = np.array([self._row_of(path.base) for path in paths])
        self._make_room(rows.max() + 1, max(map(len, paths)))
        width, changes = self._uploaded.shape[1], []
        for row, path in zip(rows, paths, strict=True):
            columns = np.flatnonzero(self._uploaded[row, : len(path)] != path)
            self._uploaded[row, columns] = path[columns]
            changes.append(row * width + columns)
        places = np.concatenate(changes)
        on_device = upload(np.stack([places, self._uploaded.reshape(-1)[places]]), self.slots.device)
        self.slots.index_copy_(0, on_device[0], on_device[1].int())
        return rows * width

    def _row_of(self, owner: object) -> int:
        if id(owner) not in self._rows:
            self._rows[id(owner)] = self._free.pop() if self._free else len(self._rows)
            weakref.finalize(owner, _give_back, self._rows, self._free, id(owner))
        return self._rows[id(owner)]

    def _make_room(self, *needed: int) -> None:
        if any(wanted > size for wanted, size in zip(needed, self._uploaded.shape, strict=True)):
            sides = zip(needed, self._uploaded.shape, FIRST_SHAPE, strict=True)
            self._uploaded = np.zeros(
                [size if wanted <= size else max(first, 2 * wanted) for wanted, size, first in sides], np.int32
            )
            self.slots = self.slots.new_zeros(self._uploaded.size)


def _give_back(rows: dict[int, int], free: list[int], owner: int) -> None:
    free.append(rows.pop(owner))
