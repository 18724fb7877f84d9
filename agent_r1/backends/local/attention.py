"""Attention over a tree of tokens, plugged into unmodified transformers models.

Queries are cut into blocks, and a block attends only to the keys that one of its queries may see. The cost so
follows the depth of the tree and not its size.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

TREE_ATTENTION = "agent_r1_tree"


class Visibility(Protocol):
    """Says which keys the tokens of one forward pass see."""

    masks: Sequence[torch.Tensor]
    """Per block of consecutive queries, an additive mask over that block's keys."""

    def blocks(
        self, layer: int, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        """Per block, its keys and its values, each shaped (heads, keys, head size)."""


def additive_mask(visible: np.ndarray, device: torch.device) -> torch.Tensor:
    # Made once per pass: SDPA would convert a boolean mask in every layer, and keep each copy for the backward pass.
    return torch.from_numpy(np.where(visible, np.float32(0), np.float32(-np.inf))).to(device)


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
    keys, values = visibility.blocks(module.layer_idx, key.squeeze(0), value.squeeze(0))
    queries = query.squeeze(0).split([len(mask) for mask in visibility.masks], dim=1)
    outputs = [_attend(*block, scaling) for block in zip(queries, keys, values, visibility.masks, strict=True)]
    return torch.cat(outputs)[None], None


def hidden_states(
    backbone: torch.nn.Module, tokens: np.ndarray, positions: np.ndarray, visibility: Visibility
) -> torch.Tensor:
    device = visibility.masks[0].device
    output = backbone(
        input_ids=torch.as_tensor(tokens, dtype=torch.long, device=device)[None],
        position_ids=torch.as_tensor(positions, dtype=torch.long, device=device)[None],
        use_cache=False,
        visibility=visibility,
    )
    return output.last_hidden_state.squeeze(0)


AttentionInterface.register(TREE_ATTENTION, tree_attention)
