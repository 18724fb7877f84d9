"""From text to ids. What was tokenized once is looked up, and the rest is tokenized in batches off the event loop."""

import asyncio
import json
import re
from array import array
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from agent_r1.processes.concurrency import in_thread

CACHE_BYTES = 2**25
ENTRY_BYTES = 150
INLINE_CHARACTERS = 2000
"""The size under which text is tokenized inline, which is quicker than on a thread."""
WORDS = re.compile(r"\s*\S+(?:[^\S ]\s*\S*)*|\s+")
"""The pattern that splits text into words: before each space that follows something other than whitespace."""
KNOWN_SPLITS = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")
]
"""Qwen's and Llama 3's pre-tokenizer patterns. Like GPT-2's, they cut wherever WORDS does, and never look across."""

Encoded = dict[str, bytes]


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._known: Encoded = {}
        self._bytes = 0
        self._batches: dict[asyncio.AbstractEventLoop, tuple[set[str], asyncio.Task[Encoded]]] = {}

    async def encode(self, text: str) -> np.ndarray:
        pieces, known = WORDS.findall(text) if self._by_words else [text], self._known
        if new := set(pieces).difference(known):
            # A lone surrogate fails here, and not the whole batch.
            is_little = len("".join(new).encode()) < INLINE_CHARACTERS
            known.update(self._tokenize(new) if is_little or not self._backend else await self._with_others(new))
            self._bytes += sum(ENTRY_BYTES + len(piece) + len(known[piece]) for piece in new)
            if self._bytes > CACHE_BYTES:
                self._known, self._bytes = {}, 0
        return np.frombuffer(b"".join(map(known.__getitem__, pieces)), np.int32)

    async def _with_others(self, pieces: set[str]) -> Encoded:
        """Tokenize on a thread, in one batch with all who ask in the same round of the event loop."""
        loop = asyncio.get_running_loop()
        if loop not in self._batches or self._batches[loop][1].done():
            self._batches[loop] = set(), loop.create_task(self._run_batch(loop))
        wanted, batch = self._batches[loop]
        wanted |= pieces
        encoded = await asyncio.shield(batch)
        return {piece: encoded[piece] for piece in pieces}

    async def _run_batch(self, loop: asyncio.AbstractEventLoop) -> Encoded:
        wanted, _ = self._batches.pop(loop)
        return await asyncio.wrap_future(in_thread(lambda: self._tokenize(wanted)))

    def _tokenize(self, pieces: Collection[str]) -> Encoded:
        if self._backend:
            ids = [each.ids for each in self._backend.encode_batch_fast(list(pieces), add_special_tokens=False)]
        else:
            ids = [self._tokenizer.encode(piece, add_special_tokens=False, verbose=False) for piece in pieces]
        return {piece: array("i", own).tobytes() for piece, own in zip(pieces, ids, strict=True)}

    @cached_property
    def _backend(self) -> Any:
        """A copy of the Rust tokenizer, as a flow may make its own truncate or pad. None if `encode` is overridden."""
        from transformers import PreTrainedTokenizerFast

        kind = type(self._tokenizer)
        if any(
            getattr(kind, name) is not getattr(PreTrainedTokenizerFast, name) for name in ("encode", "_encode_plus")
        ):
            return None
        original = self._tokenizer.backend_tokenizer
        backend = type(original).from_str(original.to_str())
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = self._tokenizer.split_special_tokens
        return backend

    @cached_property
    def _by_words(self) -> bool:
        """Whether a text's ids are sure to be those of its words, end to end."""
        backend = self._backend
        if not backend or getattr(backend.model, "dropout", None):
            return False
        added = backend.get_added_tokens_decoder().values()
        splits = _stages(backend.pre_tokenizer, "pretokenizers")
        return (
            not any(" " in each.content or each.lstrip or each.rstrip or each.single_word for each in added)
            and all(stage["type"] == "NFC" for stage in _stages(backend.normalizer, "normalizers"))
            and all(map(_keeps_to_words, splits))
            and any(stage["type"] == "Split" or stage.get("use_regex") for stage in splits)
        )


def _stages(part: Any, key: str) -> list[dict[str, Any]]:
    if part is None:
        return []
    settings = json.loads(part.__getstate__())
    return settings.get(key, [settings])


def _keeps_to_words(stage: dict[str, Any]) -> bool:
    if stage["type"] == "Split":
        return stage["pattern"].get("Regex") in KNOWN_SPLITS and stage["behavior"] == "Isolated" and not stage["invert"]
    return stage["type"] == "Digits" or (stage["type"] == "ByteLevel" and not stage["add_prefix_space"])
