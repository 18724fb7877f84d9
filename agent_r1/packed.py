"""Token ids at four bytes each, which the prompts of a growing episode share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T", bound=type)


@dataclass
class _Store:
    ids: np.ndarray
    used: int


class Packed:
    """The beginning of a store that is only ever appended to, so it never changes."""

    def __init__(self, store: _Store, length: int) -> None:
        self._store, self._length = store, length

    @classmethod
    def of(cls, ids: Sequence[int] | np.ndarray) -> "Packed":
        return cls(_Store(np.array(ids, np.int32), len(ids)), len(ids))

    @property
    def array(self) -> np.ndarray:
        """A view, which must not be written to."""
        return self._store.ids[: self._length]

    def __len__(self) -> int:
        return self._length

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Packed) and len(self) == len(other) and self.starts_with(other)

    def starts_with(self, other: "Packed") -> bool:
        if self._store is other._store:
            return len(self) >= len(other)
        return np.array_equal(self.array[: len(other)], other.array)

    def extended(self, ids: Sequence[int] | np.ndarray) -> "Packed":
        """A copy is made only where the store goes on differently."""
        store, end = self._store, self._length + len(ids)
        known = min(store.used, end) - self._length
        if known and not np.array_equal(store.ids[self._length : self._length + known], ids[:known]):
            store = _Store(self.array, self._length)
        if end > len(store.ids):
            room = np.empty(end + end // 4 - store.used, np.int32)
            store.ids = np.concatenate([store.ids[: store.used], room])
        if end > store.used:
            store.ids[self._length : end], store.used = ids, end
        return Packed(store, end)


def unpacks_prompt(step_class: T) -> T:
    """Lets `prompt_ids` be given as Packed. Whoever reads the attribute gets a real list, which the step then keeps."""

    def read(step: Any) -> list[int]:
        if isinstance(ids := vars(step)["prompt_ids"], Packed):
            step.prompt_ids = ids = ids.array.tolist()
        return ids

    def write(step: Any, ids: Any) -> None:
        vars(step)["prompt_ids"] = ids

    step_class.prompt_ids = property(read, write)  # type: ignore[attr-defined]
    return step_class


def packed_prompt(step: Any) -> Packed:
    """A step's prompt as Packed, without unpacking it."""
    ids = vars(step).get("prompt_ids")
    return ids if isinstance(ids, Packed) else Packed.of(step.prompt_ids)
