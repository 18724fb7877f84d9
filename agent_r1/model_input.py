"""A model's input: the prompt of one call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from agent_r1.images import Image


@dataclass
class _Store:
    ids: np.ndarray
    used: int


class ModelInput:
    """An immutable prompt, at four bytes a token.

    The prompts of a growing episode share one store, which is only ever appended to. Its ids are keyed: each
    placeholder token of an image is that image's own negative `token`.
    """

    def __init__(self, store: _Store, length: int, images: tuple[Image, ...] = (), placeholder: int = 0) -> None:
        self._store, self._length, self._placeholder = store, length, placeholder
        self.images = images
        """Its images, in their order."""

    @classmethod
    def of(cls, ids: Sequence[int] | np.ndarray) -> "ModelInput":
        return cls(_Store(np.array(ids, np.int32), len(ids)), len(ids))

    @property
    def array(self) -> np.ndarray:
        """The token ids, as a view that must not be written to."""
        return self._store.ids[: self._length]

    @property
    def plain(self) -> np.ndarray:
        """The ids as the model's own processor gives them."""
        return np.where(self.array < 0, self._placeholder, self.array) if self.images else self.array

    def showing(self, images: Sequence[Image], placeholder: int) -> "ModelInput":
        """This prompt with these images after its own, whose keyed ids it has already been extended by."""
        return ModelInput(self._store, self._length, (*self.images, *images), placeholder)

    def __len__(self) -> int:
        return self._length

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelInput) and len(self) == len(other) and self.starts_with(other)

    def starts_with(self, other: "ModelInput") -> bool:
        if self._store is other._store:
            return len(self) >= len(other)
        return np.array_equal(self.array[: len(other)], other.array)

    def extended(self, ids: Sequence[int] | np.ndarray) -> "ModelInput":
        """This prompt with `ids` appended. The store is copied only if it already continues with other ids."""
        store, end = self._store, self._length + len(ids)
        known = min(store.used, end) - self._length
        if known and not np.array_equal(store.ids[self._length : self._length + known], ids[:known]):
            store = _Store(self.array, self._length)
        if end > len(store.ids):
            room = np.empty(end + end // 4 - store.used, np.int32)
            store.ids = np.concatenate([store.ids[: store.used], room])
        if end > store.used:
            store.ids[self._length : end], store.used = ids, end
        return ModelInput(store, end, self.images, self._placeholder)


class PromptIds:
    """The descriptor behind `prompt_ids`: it stores ids or a ModelInput as `prompt`, and reads as a new list."""

    def __get__(self, step: "HasPrompt | None", owner: type | None = None) -> list[int]:
        if step is None:
            raise AttributeError("prompt_ids has no default")
        return step.prompt.plain.tolist()

    def __set__(self, step: "HasPrompt", ids: Sequence[int] | ModelInput) -> None:
        step.prompt = ids if isinstance(ids, ModelInput) else ModelInput.of(ids)


class HasPrompt:
    prompt: ModelInput
    if not TYPE_CHECKING:  # Each dataclass declares the field with the type that it reads as.
        prompt_ids = PromptIds()
