"""Attention over a tree of tokens, plugged into unmodified transformers models.

Queries are cut into blocks, and a block attends only to the keys that one of its queries may see. The cost so
follows the depth of the tree and not its size.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from agent_r1.engine.cpu_tuning import onednn_is_faster
from agent_r1.engine.onednn_attention import onednn_attention, suits_onednn

TREE_ATTENTION = "agent_r1_tree"
GPU_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""The SDPA kernels allowed on a GPU. cuDNN's plans anew for each shape, and hardly any two blocks have the same."""
EXPLICIT_QUERIES = 256
ONEDNN_QUERIES = 384


class Scoring(NamedTuple):
    """One layer's attention settings: the scale, sliding window, soft cap and sinks."""

    scale: float
    window: int | None
    """The sliding window: how many keys a token sees, itself included."""
    cap: float | None
    sinks: torch.Tensor | None
    """The attention sinks: per head, the score of one more key, whose value is zero."""


class AttentionMetadata(Protocol):
    """Computes attention for one forward pass, knowing which keys each of its tokens sees."""

    device: torch.device

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        """One layer's attention, from states shaped (heads, tokens, head size) to (tokens, heads, head size)."""


def attend_blocks(
    query: torch.Tensor,
    keys: Sequence[torch.Tensor],
    values: Sequence[torch.Tensor],
    masks: Sequence[torch.Tensor],
    scoring: Scoring,
) -> torch.Tensor:
    """Attention for blocks of consecutive queries, each with its keys, values and additive mask (window included)."""
    queries = query.to(keys[0].dtype).split([len(mask) for mask in masks], dim=1)
    with sdpa_kernel(GPU_KERNELS) if query.is_cuda else nullcontext():
        return torch.cat([_attend(*block, scoring) for block in zip(queries, keys, values, masks, strict=True)])


def soft_cap(scores: torch.Tensor, cap: float | None) -> torch.Tensor:
    return cap * (scores / cap).tanh() if cap else scores


def softmax_with_sinks(scores: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]


def stays_in_float32(device: torch.device) -> bool:
    """Whether attention ignores autocast on this device. On these CPUs, SDPA takes up to twice as long in bfloat16."""
    return device.type == "cpu" and onednn_is_faster()


def compute_dtype(device: torch.device) -> torch.dtype:
    is_cast = torch.is_autocast_enabled(device.type) and not stays_in_float32(device)
    return torch.get_autocast_dtype(device.type) if is_cast else torch.float32


def additive_mask(visible: torch.Tensor) -> torch.Tensor:
    # Made once per pass, in the type and row alignment that SDPA wants: it would otherwise convert the mask in every
    # layer, and keep each copy for the backward pass.
    queries, keys = visible.shape
    padding = -keys % 16 if visible.is_cuda else 0
    mask = visible.new_full((queries, keys + padding), -torch.inf, dtype=compute_dtype(visible.device))
    return mask[:, :keys].masked_fill_(visible, 0)


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, scoring: Scoring
) -> torch.Tensor:
    # The query heads that share a key head go in SDPA's head dimension, so the keys are broadcast and not copied.
    grouped = query.unflatten(0, (key.shape[0], -1))
    if scoring.cap or scoring.sinks is not None:
        # SDPA has neither. The scores are computed a few queries at a time, and again for the backward pass.
        pieces = zip(grouped.split(EXPLICIT_QUERIES, 2), mask.split(EXPLICIT_QUERIES), strict=True)
        run: Any = partial(checkpoint, _explicit, use_reentrant=False) if torch.is_grad_enabled() else _explicit
        output = torch.cat([run(queries, key, value, rows, scoring) for queries, rows in pieces], 2)
    elif key.dtype == torch.float32 and suits_onednn(grouped, key):
        count = math.ceil(len(mask) / ONEDNN_QUERIES)
        pieces = zip(grouped.chunk(count, 2), mask.chunk(count), strict=True)
        output = torch.cat([onednn_attention(queries, key, value, rows, scoring.scale) for queries, rows in pieces], 2)
    else:
        key, value = (states[:, None].expand(-1, grouped.shape[1], -1, -1) for states in (key, value))
        output = scaled_dot_product_attention(grouped, key, value, attn_mask=mask, scale=scoring.scale)
    return output.flatten(0, 1).transpose(0, 1)


def _explicit(
    grouped: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, scoring: Scoring
) -> torch.Tensor:
    scores = soft_cap(torch.einsum("hgqd,hkd->hgqk", grouped, key).float() * scoring.scale, scoring.cap) + mask
    sinks = None if scoring.sinks is None else scoring.sinks.view(len(key), -1, 1, 1)
    return torch.einsum("hgqk,hkd->hgqd", softmax_with_sinks(scores, sinks).to(value.dtype), value)


def tree_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    attention_metadata: AttentionMetadata,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, sliding_window or None, softcap, s_aux)
    with torch.autocast("cpu", enabled=False) if stays_in_float32(query.device) else nullcontext():
        output = attention_metadata.attend(
            module.layer_idx, query.squeeze(0), key.squeeze(0), value.squeeze(0), scoring
        )
    return output[None], None


def hidden_states(
    backbone: torch.nn.Module,
    tokens: np.ndarray | torch.Tensor,
    positions: np.ndarray | torch.Tensor,
    attention_metadata: AttentionMetadata,
) -> torch.Tensor:
    device = attention_metadata.device
    output = backbone(
        input_ids=torch.as_tensor(tokens, dtype=torch.long, device=device)[None],
        position_ids=torch.as_tensor(positions, dtype=torch.long, device=device)[None],
        use_cache=False,
        attention_metadata=attention_metadata,
    )
    return output.last_hidden_state.squeeze(0)


AttentionInterface.register(TREE_ATTENTION, tree_attention)
