"""Deciding whether a model computes the same on a prefix tree as on separate sequences."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from agent_r1.engine.attention import TREE_ATTENTION
from agent_r1.engine.equivalence_check import failure, plain_scores, probe_rows
from agent_r1.engine.model_runner import ModelRunner
from agent_r1.engine.model_traits import unusual_layers

PROBE_WINDOW = 3


def enable_tree(model: Any, max_length: int, value_head: torch.nn.Module | None = None) -> str | None:
    """Switch the model to tree attention, or leave it as it is and return the reason.

    `value_head` is that of a model for token classification.
    """
    return _obstacle_in_config(model) or _obstacle_in_probe(model, max_length, value_head)


def use_tree_attention(model: Any) -> None:
    """Switch the language model's attention. A vision tower keeps its own."""
    vision = getattr(model.config, "vision_config", None)
    own = getattr(vision, "_attn_implementation", None)
    model.set_attn_implementation(TREE_ATTENTION)
    if vision is not None:
        vision._attn_implementation = own


def _obstacle_in_config(model: Any) -> str | None:
    if reason := unusual_layers(model.config):
        return reason
    if not model.is_backend_compatible():
        return "it does not take a custom attention function"
    return None


def _obstacle_in_probe(model: Any, max_length: int, value_head: torch.nn.Module | None) -> str | None:
    rows, original = probe_rows(model), model.config._attn_implementation

    def gap() -> float:
        if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            # Where transformers allows SDPA for such a model, it leaves the cap out.
            model.set_attn_implementation("eager")
        expected = plain_scores(model, rows, for_values=value_head is not None)
        use_tree_attention(model)
        on_tree = ModelRunner(model, uses_tree=True, max_tokens=64, value_head=value_head).score(rows)
        return np.abs(np.concatenate(on_tree) - expected).max()

    with _narrow_windows(model, max_length):
        obstacle = failure(model, gap)
    if obstacle:
        model.set_attn_implementation(original)
    return obstacle and f"on a trial tree {obstacle}"


@contextmanager
def _narrow_windows(model: Any, max_length: int) -> Iterator[None]:
    """Shrink sliding windows so that the probe's short rows exceed them: some models do not tell attention theirs."""
    owners = [each for module in model.modules() for each in (module, getattr(module, "config", module))]
    windows = [(owner, vars(owner).get("sliding_window")) for owner in owners]
    windows = [(owner, window) for owner, window in windows if isinstance(window, int) and 0 < window < max_length]
    for owner, _ in windows:
        owner.sliding_window = PROBE_WINDOW
    try:
        yield
    finally:
        for owner, window in windows:
            owner.sliding_window = window
