"""A pass over a prefix tree. It enters by the model's own forward, where FSDP gathers the weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from agent_r1.backends.protocols.learner import TrainingSample
from agent_r1.backends.verl.rows import TreeRow
from agent_r1.engine.architecture import enable_tree
from agent_r1.engine.attention import TREE_ATTENTION
from agent_r1.engine.equivalence_check import plain_scores
from agent_r1.engine.tree import PrefixTree, TreeAttention

COLUMNS = {"input_ids": "tokens", "position_ids": "positions"} | {
    name: name for name in ("subtree_ends", "labels", "predictors")
}
"""A tree's arrays, by their names in verl's batch."""


class TreePass:
    def __init__(self, columns: Mapping[str, torch.Tensor], for_values: bool) -> None:
        self._columns, self._for_values = columns, for_values
        self._needed, self._sources = columns["predictors"].unique(return_inverse=True)

    def inputs(self) -> dict[str, Any]:
        tokens, positions, ends = (self._columns[name] for name in ("input_ids", "position_ids", "subtree_ends"))
        tree = PrefixTree(tokens.cpu().numpy(), positions.cpu().numpy(), ends.cpu().numpy(), {})
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        head = {} if self._for_values else {"logits_to_keep": self._needed}
        return {**inputs, **head, "attention_metadata": TreeAttention(tree, tokens.device)}

    def outputs(self, logits: torch.Tensor, temperature: float = 1, entropy: bool = False) -> dict[str, torch.Tensor]:
        """One number for each label."""
        logits = logits.squeeze(0).float()
        if self._for_values:
            return {"values": logits[self._columns["predictors"], 0]}
        log_p = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        outputs = {"log_probs": log_p[self._sources, self._columns["labels"]]}
        return outputs | ({"entropy": -(log_p.exp() * log_p).sum(-1)[self._sources]} if entropy else {})


def switch_to_tree(model: Any, max_length: int, for_values: bool) -> str | None:
    """Or return why not. Every rank must call; only the first is sure to hold weights before they are sharded."""
    verdict: list[str | None] = [None]
    original = model.config._attn_implementation
    if torch.distributed.get_rank() == 0:
        if "flash" in original:
            # The weights are still in main memory.
            model.set_attn_implementation("eager")
        plain = _plain_values if for_values else plain_scores
        verdict[0] = enable_tree(model, max_length, plain, lambda model, rows: _on_tree(model, rows, for_values))
    torch.distributed.broadcast_object_list(verdict)
    wanted = original if verdict[0] else TREE_ATTENTION
    if model.config._attn_implementation != wanted:
        model.set_attn_implementation(wanted)
    return verdict[0]


def _plain_values(model: Any, rows: Sequence[TrainingSample]) -> np.ndarray:
    passes = [model(input_ids=torch.as_tensor(row.tokens[None, :-1]), use_cache=False) for row in rows]
    return torch.cat([each.logits.flatten() for each in passes]).float().numpy()


def _on_tree(model: Any, rows: Sequence[TrainingSample], for_values: bool) -> np.ndarray:
    # One more row has a node that predicts nothing, to see that the model heeds `logits_to_keep`.
    tree = TreeRow.of({**dict(enumerate(rows)), -1: TrainingSample(np.array([0, 1, 2]), np.array([2]), {})})
    trial = TreePass({name: torch.as_tensor(getattr(tree, own)) for name, own in COLUMNS.items()}, for_values)
    (scores,) = trial.outputs(model(**trial.inputs(), use_cache=False).logits).values()
    return scores[:-1].numpy()
