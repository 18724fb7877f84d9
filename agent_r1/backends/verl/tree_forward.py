"""The prefix-tree forward pass on a sharded model, whose weights FSDP gathers only around its modules' calls."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch

from agent_r1.engine.architecture import enable_tree, use_tree_attention
from agent_r1.engine.attention import TREE_ATTENTION
from agent_r1.engine.images import ImageEncoder, images_in, required
from agent_r1.engine.tree_pass import Outputs, TreeBatch, read_out
from agent_r1.images import read_image

BLANK = (64, 64, 3)


class TreeForward:
    """Patches the `forward` of a model and of its output layer to run a given function, inside FSDP's hooks."""

    def __init__(
        self, model: Any, value_head: torch.nn.Module | None, images: ImageEncoder | None, uses_tree: bool
    ) -> None:
        self._model, self._value_head, self._images, self._uses_tree = model, value_head, images, uses_tree
        # Without a tree, only rows with images come this way.
        usual = model.forward
        model.forward = wraps(usual)(lambda *args, run=None, **kwargs: run() if run else usual(*args, **kwargs))
        if value_head is None:
            head = model.get_output_embeddings()
            project = head.forward
            head.forward = lambda hidden, read=None: (read or project)(hidden)

    def of(self, tree: TreeBatch, temperature: float, device: torch.device) -> Callable[[], Outputs]:
        """The function that computes this tree's outputs, to pass to the model as `run`."""

        def read(hidden: torch.Tensor) -> Outputs:
            return read_out(self._model, hidden, tree.predictors, tree.labels, temperature, self._value_head)

        def run() -> Outputs:
            nothing = self._encode_in_step(tree, device)
            if self._uses_tree:
                hidden = tree.hidden_states(self._model, device, self._images)
            else:
                images = required(self._images, self._model)
                hidden = images.hidden_states(self._model, images.lay_out(tree.tokens)[0], device)
            hidden = sum(nothing, hidden)
            return read(hidden) if self._value_head else self._model.get_output_embeddings()(hidden, read)

        return run

    def _encode_in_step(self, tree: TreeBatch, device: torch.device) -> list[torch.Tensor]:
        """Encode blanks until this rank has as many images to encode as any, since all ranks gather each weight.

        Returns zeros through which the backward pass reaches them.
        """
        if self._images is None:
            return []
        own = len(self._images.missing(images_in(tree.tokens)))
        torch.distributed.all_reduce(most := torch.tensor(own, device=device), torch.distributed.ReduceOp.MAX)
        blanks = [read_image(np.zeros(BLANK, np.uint8)) for _ in range(int(most) - own)]
        return [0 * self._images.encode(self._model, blank, device).sum() for blank in blanks]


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
    if verdict[0] and model.config._attn_implementation != original:
        model.set_attn_implementation(original)
    elif not verdict[0] and model.config._attn_implementation != TREE_ATTENTION:
        use_tree_attention(model)
    return verdict[0]
