"""A checkpoint's fingerprint: the policy's log-probs on a short text, against which an export is checked."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from agent_r1.backends.protocols.learner import TrainingSample
from agent_r1.errors import RunError

FINGERPRINT_FILE = "fingerprint.json"
FORMAT_VERSION = 1
TEXT = "A farmer has 12 hens, and each lays 5 eggs a week. How many eggs is that? Let me work it out: 12 * 5 = 60 eggs."
MAX_TOKENS = 32
TOLERANCE = {"float32": 2e-3, "bfloat16": 0.2}
"""The mean difference, in nats per token, that rounding explains."""
HAS_CHANGED = "Its files or its base model have changed since it was saved. Restore them, or use another checkpoint."


@dataclass(frozen=True)
class Fingerprint:
    tokens: list[int]
    logprobs: list[float]
    """The log-prob of every token but the first."""
    temperature: float
    dtype: str
    """The compute dtype of the log-probs."""
    quantization: str | None = None
    """The quantization of the base model on which the adapter was trained."""

    def gap(self, found: np.ndarray, dtype: str, subject: str, remedy: str) -> float:
        """The mean difference from these log-probs. Raises if it is more than rounding in `dtype` explains."""
        # A low temperature magnifies rounding.
        gap = float(np.abs(found - self.logprobs).mean()) * min(self.temperature, 1)
        if not gap <= TOLERANCE[dtype]:
            raise RunError(
                f"{subject} differs from the trained policy by {gap:.2g} nats per token, where {dtype} explains "
                f"{TOLERANCE[dtype]}. {remedy}"
            )
        return gap


def trial_tokens(tokenizer: Any) -> list[int]:
    return list(tokenizer.encode(TEXT)[:MAX_TOKENS])


def as_row(tokens: list[int]) -> TrainingSample:
    return TrainingSample(np.array(tokens), np.arange(1, len(tokens)), {})


def write_fingerprint(
    folder: Path,
    score: Callable[[Sequence[TrainingSample]], list[np.ndarray]],
    tokenizer: Any,
    dtype: str,
    temperature: float = 1.0,
    quantization: str | None = None,
) -> None:
    tokens = trial_tokens(tokenizer)
    (logprobs,) = score([as_row(tokens)])
    fields = asdict(Fingerprint(tokens, logprobs.tolist(), temperature, dtype, quantization))
    content = {"format_version": FORMAT_VERSION} | {name: value for name, value in fields.items() if value is not None}
    (folder / FINGERPRINT_FILE).write_text(json.dumps(content), encoding="utf-8")


def read_fingerprint(folder: Path) -> Fingerprint | None:
    if not (file := folder / FINGERPRINT_FILE).is_file():
        return None
    try:
        content = json.loads(file.read_text(encoding="utf-8"))
        if content.pop("format_version") > FORMAT_VERSION:
            raise RunError(f"{file} was written by a newer agent_r1. Upgrade to open it.")
        return Fingerprint(**content)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RunError(f"Cannot read {file}: {error!r}. Delete it to go on without it.") from error
