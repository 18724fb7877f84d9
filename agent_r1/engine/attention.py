"""Attention over a tree of tokens, plugged into unmodified transformers models.

Queries are cut into blocks, and a block attends only to the keys that one of its queries may see. The cost so
follows the depth of the tree and not its size.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

TREE_ATTENTION = "agent_r1_tree"
GPU_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which plans anew for each shape, and hardly any two blocks have the same."""


class Visibility(Protocol):
    """Knows which keys the tokens of one forward pass see."""

    device: torch.device

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        """From states shaped (heads, tokens, head size) to the output, shaped (tokens, heads, head size)."""


class BlockVisibility(ABC):
    device: torch.device
    masks: Sequence[torch.Tensor]
    """Per block of consecutive queries, an additive mask over that block's keys."""

    @abstractmethod
    def blocks(
        self, layer: int, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        """Per block, its keys and its values, each shaped (heads, keys, head size)."""

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        dtype = _arithmetic_dtype(self.device)
        keys, values = self.blocks(layer, key.to(dtype), value.to(dtype))
        queries = query.to(dtype).split([len(mask) for mask in self.masks], dim=1)
        with sdpa_kernel(GPU_KERNELS) if query.is_cuda else nullcontext():
            return torch.cat([_attend(*block, scale) for block in zip(queries, keys, values, self.masks, strict=True)])


def _arithmetic_dtype(device: torch.device) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


def additive_mask(visible: torch.Tensor) -> torch.Tensor:
    # Made once per pass, in the type and row alignment that SDPA wants: it would otherwise convert the mask in every
    # layer, and keep each copy for the backward pass.
    queries, keys = visible.shape
    padding = -keys % 16 if visible.is_cuda else 0
    mask = visible.new_full((queries, keys + padding), -torch.inf, dtype=_arithmetic_dtype(visible.device))
    return mask[:, :keys].masked_fill_(visible, 0)


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, scale: float | None
) -> torch.Tensor:
    # The query heads that share a key head go in SDPA's head dimension, so the keys are broadcast and not copied.
    grouped = query.unflatten(0, (key.shape[0], -1))
    key, value = (states[:, None].expand(-1, grouped.shape[1], -1, -1) for states in (key, value))
    return scaled_dot_product_attention(grouped, key, value, attn_mask=mask, scale=scale).flatten(0, 1).transpose(0, 1)


def tree_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    visibility: Visibility,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    return visibility.attend(module.layer_idx, query.squeeze(0), key.squeeze(0), value.squeeze(0), scaling)[None], None


def hidden_states(
    backbone: torch.nn.Module,
    tokens: np.ndarray | torch.Tensor,
    positions: np.ndarray | torch.Tensor,
    visibility: Visibility,
) -> torch.Tensor:
    device = visibility.device
    output = backbone(
        input_ids=torch.as_tensor(tokens, dtype=torch.long, device=device)[None],
        position_ids=torch.as_tensor(positions, dtype=torch.long, device=device)[None],
        use_cache=False,
        visibility=visibility,
    )
    return output.last_hidden_state.squeeze(0)


AttentionInterface.register(TREE_ATTENTION, tree_attention)
