"""Deciding whether a model computes the same on a prefix tree as on plain rows."""

from typing import Any

import numpy as np

from agent_r1.engine.attention import TREE_ATTENTION
from agent_r1.engine.network import Network
from agent_r1.model.learner import Row

PROBE_ROWS = [[5, 6, 7, 8, 9, 3], [5, 6, 7, 4, 3, 8, 9], [5, 6, 9, 7, 7], [4, 6, 7, 8]]
PROBE_TOLERANCE = 1e-3
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")


def enable_tree(model: Any, max_length: int) -> str | None:
    """Switch the model to tree attention, or leave it as it is and return the reason."""
    return _obstacle_in_config(model, max_length) or _obstacle_in_probe(model)


def _obstacle_in_config(model: Any, max_length: int) -> str | None:
    """What only shows on sequences longer than the probe's."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or [])
    if others := layer_types - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(others))} layers"
    window = getattr(config, "sliding_window", None)
    if window and window < max_length and layer_types != {"full_attention"}:
        return f"it attends within a sliding window of {window} tokens"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in LENGTH_DEPENDENT_ROPE:
        return "its position encoding depends on the sequence length"
    if getattr(config, "attn_logit_softcapping", None):
        return "it caps its attention logits"
    if not model.is_backend_compatible():
        return "it does not take a custom attention function"
    return None


def _obstacle_in_probe(model: Any) -> str | None:
    vocabulary = len(model.get_input_embeddings().weight)
    rows = [Row(np.array(tokens) % vocabulary, np.arange(1, len(tokens)), {}) for tokens in PROBE_ROWS]
    expected = np.concatenate(Network(model, uses_tree=False, max_tokens=64).score(rows))
    original = model.config._attn_implementation
    model.set_attn_implementation(TREE_ATTENTION)
    try:
        gap = np.abs(np.concatenate(Network(model, uses_tree=True, max_tokens=64).score(rows)) - expected).max()
        obstacle = None if gap < PROBE_TOLERANCE else f"its log-probs on a trial tree were off by {gap:.2g}"
    except (TypeError, AttributeError, ValueError, RuntimeError) as error:
        obstacle = f"it failed on a trial tree ({error})"
    if obstacle:
        model.set_attn_implementation(original)
    return obstacle
