"""Attention through oneDNN's matmuls, for the CPUs on which MKL's, which SDPA uses, take twice as long."""

from typing import Any

import torch

from agent_r1.engine.cpu_tuning import onednn_is_faster, onednn_product

MIN_SCORES = 2**18
"""The fewest scores per key head for which oneDNN is used. Fewer do not repay building kernels for their shape."""


def suits_onednn(grouped: torch.Tensor, key: torch.Tensor) -> bool:
    _, members, queries, _ = grouped.shape
    return key.is_cpu and members * queries * key.shape[1] >= MIN_SCORES and onednn_is_faster()


def onednn_attention(
    grouped: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, scale: float
) -> torch.Tensor:
    """Masked attention through oneDNN. `grouped` and the result are (key heads, group size, tokens, head size)."""
    output = _Attention.apply(grouped.flatten(1, 2) * scale, key.contiguous(), value.contiguous(), mask)
    return output.unflatten(1, grouped.shape[1:3])


def _weights(query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return onednn_product(query, key).view(-1, *mask.shape).add_(mask).softmax(-1).flatten(0, 1)


class _Attention(torch.autograd.Function):
    """Attention a key head at a time, which computes the attention weights again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*inputs)
        *states, mask = inputs
        heads = zip(*states, strict=True)
        return torch.stack([onednn_product(_weights(query, key, mask), value.T) for query, key, value in heads])

    @staticmethod
    def backward(ctx: Any, grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *states, mask = ctx.saved_tensors
        heads = []
        for query, key, value, grad in zip(*states, grads, strict=True):
            weights = _weights(query, key, mask)
            grad_scores = torch._softmax_backward_data(onednn_product(grad, value), weights, -1, weights.dtype)
            # Transposed so that the large matrix is the second factor, which is not copied.
            grad_key, grad_value = onednn_product(query.T, grad_scores.T).T, onednn_product(grad.T, weights.T).T
            heads.append((onednn_product(grad_scores, key.T), grad_key, grad_value))
        return *map(torch.stack, zip(*heads, strict=True)), None
