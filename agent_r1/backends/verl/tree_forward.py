"""The prefix-tree forward pass on a sharded model, whose weights FSDP gathers only around its modules' calls."""

from collections.abc import Callable
from typing import Any

import torch

from agent_r1.engine.architecture import enable_tree
from agent_r1.engine.attention import TREE_ATTENTION
from agent_r1.engine.tree_pass import Outputs, TreeBatch, read_out


class TreeForward:
    """Patches the `forward` of a model and of its output layer to run a given function, inside FSDP's hooks."""

    def __init__(self, model: Any, value_head: torch.nn.Module | None) -> None:
        self._model, self._value_head = model, value_head
        model.forward = lambda *, run, **_: run()
        if value_head is None:
            model.get_output_embeddings().forward = lambda hidden, read: read(hidden)

    def of(self, tree: TreeBatch, temperature: float, device: torch.device) -> Callable[[], Outputs]:
        """The function that computes this tree's outputs, to pass to the model as `run`."""

        def read(hidden: torch.Tensor) -> Outputs:
            return read_out(self._model, hidden, tree.predictors, tree.labels, temperature, self._value_head)

        def run() -> Outputs:
            hidden = tree.hidden_states(self._model, device)
            return read(hidden) if self._value_head else self._model.get_output_embeddings()(hidden, read)

        return run


def switch_to_tree(model: Any, max_length: int, value_head: torch.nn.Module | None) -> str | None:
    """Switch to tree attention, or return why not. Every rank must call; only the first is sure to hold weights."""
    verdict: list[str | None] = [None]
    original = model.config._attn_implementation
    if torch.distributed.get_rank() == 0:
        if "flash" in original:
            # The weights are still in main memory.
            model.set_attn_implementation("eager")
        verdict[0] = enable_tree(model, max_length, value_head)
    torch.distributed.broadcast_object_list(verdict)
    wanted = original if verdict[0] else TREE_ATTENTION
    if model.config._attn_implementation != wanted:
        model.set_attn_implementation(wanted)
    return verdict[0]
