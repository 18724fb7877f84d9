"""Encoding queries and passages as unit vectors."""

import re
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from agent_r1.errors import ConfigError
from recipes.hotpotqa.env.corpus import Passage

SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
RELEASE_ENCODER = "BAAI/bge-large-en-v1.5"
PROMPTS = {
    r"bge-\w+-en": {"query": "Represent this sentence for searching relevant passages: "},
    r"\be5-(small|base|large)": {"query": "query: ", "document": "passage: "},
}
"""The prefixes that these encoders were trained with, but do not declare in their own settings."""
OPTIONS: dict[str, Any] = {"normalize_embeddings": True, "show_progress_bar": False}
PROBE = "Which river runs through the city where the author was born?"


class Encoder:
    def __init__(self, name: str, device: str, family: str = "") -> None:
        from sentence_transformers import SentenceTransformer

        folder = Path(name).expanduser()
        self.name = str(folder.absolute()) if folder.is_dir() else name
        prompts = dict(PROMPTS[family]) if family else None
        try:
            self._model = SentenceTransformer(self.name, device=device, prompts=prompts, trust_remote_code=False)
        except (OSError, ValueError, RuntimeError, AssertionError) as error:
            raise ConfigError(
                f"Cannot load the encoder '{name}' on {device} ({str(error).splitlines()[0]}). Check your connection, "
                "embedding_model_name (a Hugging Face name or a folder) and embedding_device."
            ) from error
        # Corpora share an encoder, and a tokenizer serves one thread at a time.
        self._lock = threading.Lock()
        self._passages_per_pass, self._query_tokens_per_pass = (16, 320) if device == "cpu" else (128, 16384)
        self.fingerprint: list[float] = self.queries([PROBE])[0].tolist()
        """The vector of a fixed sentence, which identifies the encoder under any name or path."""

    def is_the_one_with(self, fingerprint: Sequence[float]) -> bool:
        return len(fingerprint) == len(self.fingerprint) and float(np.dot(fingerprint, self.fingerprint)) > 0.999

    def queries(self, texts: Sequence[str]) -> np.ndarray:
        vectors: dict[str, np.ndarray] = {}
        with self._lock:
            for group in self._of_like_length(texts):
                encoded = self._model.encode_query(group, batch_size=len(group), **OPTIONS)
                vectors.update(zip(group, encoded, strict=True))
        return _checked(np.stack([vectors[text] for text in texts]))

    def passages(self, passages: Sequence[Passage]) -> np.ndarray:
        texts = [f"{passage.title} {passage.text}" for passage in passages]
        with self._lock:
            return _checked(self._model.encode_document(texts, batch_size=self._passages_per_pass, **OPTIONS))

    def _of_like_length(self, texts: Sequence[str]) -> list[list[str]]:
        """Group texts into batches of similar length. Batches of a fixed size would add a third in padding."""
        if len(texts) == 1:
            return [list(texts)]
        groups: list[list[str]] = []
        for tokens, text in sorted((len(self._model.tokenizer.encode(text)), text) for text in texts):
            if not groups or tokens * (len(groups[-1]) + 1) > self._query_tokens_per_pass:
                groups.append([])
            groups[-1].append(text)
        return groups


def _checked(vectors: np.ndarray) -> np.ndarray:
    """The vectors as float32. One that is not finite raises, as faiss would silently give it no hits."""
    if not np.isfinite(vectors).all():
        raise ConfigError("The encoder gave a vector that is not finite. Choose another encoder or device.")
    return np.asarray(vectors, dtype=np.float32)


def load_encoder(name: str, device: str, known_as: str | None = None) -> Encoder:
    """Load an encoder, once per process.

    `known_as` is the name under which it built an index: a copy under another name needs the same prompts.
    """
    return _shared(name, device, next((pattern for pattern in PROMPTS if re.search(pattern, known_as or name)), ""))


_shared = cache(Encoder)
