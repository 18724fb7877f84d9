"""A trial on a few short rows, which a faster way to run a model must pass before it is used."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from agent_r1.backends.protocols.learner import TrainingSample
from agent_r1.engine.frozen_weights import widened

PROBE_ROWS = [[5, 6, 7, 8, 9, 3], [5, 6, 7, 4, 3, 8, 9], [5, 6, 9, 7, 7], [4, 6, 7, 8]]
PROBE_TOLERANCE = 1e-2
"""The largest log-prob gap that passes. On these unlikely tokens, rounding moved a fine-tuned 135M model's by 0.004."""


def probe_rows(model: Any) -> list[TrainingSample]:
    vocabulary = len(model.get_input_embeddings().weight)
    return [TrainingSample(np.array(tokens) % vocabulary, np.arange(1, len(tokens)), {}) for tokens in PROBE_ROWS]


@torch.no_grad()
def plain_scores(model: Any, rows: Sequence[TrainingSample], for_values: bool = False) -> np.ndarray:
    scores = []
    for row in rows:
        logits = model(input_ids=torch.as_tensor(row.tokens[None, :-1], device=model.device), use_cache=False).logits
        outputs = logits[0].float() if for_values else logits[0].float().log_softmax(-1)
        scores.append(outputs.cpu().numpy()[row.targets - 1, 0 if for_values else row.tokens[row.targets]])
    return np.concatenate(scores)


@torch.no_grad()
def failure(model: Any, measure_gap: Callable[[], float]) -> str | None:
    try:
        with widened(model):
            gap = measure_gap()
    except (TypeError, AttributeError, ValueError, RuntimeError, LookupError) as error:
        return f"it failed ({error})"
    return None if gap < PROBE_TOLERANCE else f"its log-probs were off by {gap:.2g}"
