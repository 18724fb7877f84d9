"""One forward pass over a prefix tree of training samples, for every back end."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from agent_r1.backends.protocols.learner import TrainingSample
from agent_r1.engine.attention import hidden_states
from agent_r1.engine.images import ImageEncoder, horizons, required
from agent_r1.engine.logprobs import Head, logprobs_and_entropy
from agent_r1.engine.tree import PrefixTree, TreeAttention, pack

Outputs = dict[str, torch.Tensor]


@dataclass(frozen=True)
class TreeBatch:
    """Samples as one tree. A fork has several next tokens, so `labels` lists the samples' targets, end to end."""

    tokens: np.ndarray
    positions: np.ndarray
    subtree_ends: np.ndarray
    labels: np.ndarray
    predictors: np.ndarray
    """The node that predicts each label."""

    @classmethod
    def of(cls, rows: Sequence[TrainingSample]) -> "TreeBatch":
        (tree,) = pack(inputs_of(rows), sys.maxsize)
        predictors = np.concatenate([tree.paths[number][row.targets - 1] for number, row in enumerate(rows)])
        return cls(tree.tokens, tree.positions, tree.subtree_ends, labels_of(rows), predictors)

    def hidden_states(self, model: Any, device: torch.device, images: ImageEncoder | None = None) -> torch.Tensor:
        tree = PrefixTree(self.tokens, self.positions, self.subtree_ends, {})
        if self.tokens.min() < 0:
            images = required(images, model)
            attention = TreeAttention(tree, device, horizons(self.tokens) if images.vision.attends_both_ways else None)
            layout = images.lay_out_tree(self.tokens, self.positions)
            return images.hidden_states(model, layout, device, attention_metadata=attention)
        return hidden_states(model.base_model, self.tokens, self.positions, TreeAttention(tree, device))


def read_out(
    model: Any,
    hidden: torch.Tensor,
    predictors: np.ndarray,
    labels: np.ndarray,
    temperature: float,
    value_head: torch.nn.Module | None,
) -> Outputs:
    """For each label its log-prob and the entropy or, with a `value_head`, the value."""
    arrays = *np.unique(predictors, return_inverse=True), labels
    needed, sources, tokens = (torch.as_tensor(each, dtype=torch.long, device=hidden.device) for each in arrays)
    hidden = hidden.index_select(0, needed)
    if value_head is not None:
        return {"values": value_head(hidden)[:, 0].float().index_select(0, sources)}
    logprobs, entropy = logprobs_and_entropy(hidden, Head(model), sources, tokens, temperature)
    return {"logprobs": logprobs, "entropy": entropy}


def inputs_of(rows: Sequence[TrainingSample]) -> list[np.ndarray]:
    """The tokens that each sample's targets are predicted from."""
    return [row.tokens[: row.targets[-1]] for row in rows]


def labels_of(rows: Sequence[TrainingSample]) -> np.ndarray:
    return np.concatenate([row.tokens[row.targets] for row in rows])
