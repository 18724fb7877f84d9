"""Log-probs and entropy from hidden states, without ever holding all the logits."""

from typing import Any

import torch

from agent_r1.engine.cpu_tuning import linear

LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**27}
KEPT_LOGITS = 2**26
"""The most logits that are kept for the backward pass. The rest are computed again."""


class Head:
    """A model's output layer, with the scaling (Granite, Cohere) and the cap (Gemma) that follow it."""

    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self.linear: torch.nn.Linear = model.get_output_embeddings()
        self.scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.cap: float | None = getattr(config, "final_logit_softcapping", None)

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self.linear(hidden).float()
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


def logprobs_and_entropy(
    hidden: torch.Tensor, head: Head, sources: torch.Tensor, tokens: torch.Tensor, temperature: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each i, the log-prob of `tokens[i]` and the entropy, as `hidden[sources[i]]` predicts them."""
    weight: torch.Tensor = head.linear.weight
    bias: torch.Tensor | None = head.linear.bias
    is_cast = torch.is_autocast_enabled(hidden.device.type)
    dtype = torch.get_autocast_dtype(hidden.device.type) if is_cast else hidden.dtype
    hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    # Scaling the logits is the same as dividing the temperature and the cap.
    cap = head.cap and head.cap / head.scale
    logprobs, entropy = _ChunkedHead.apply(hidden, weight, bias, sources, tokens, temperature / head.scale, cap)
    return logprobs, entropy.index_select(0, sources)


def _chunks(hidden: torch.Tensor, weight: torch.Tensor, sources: torch.Tensor) -> list[tuple[slice, torch.Tensor]]:
    """Slices of the hidden states, each with the targets that it predicts."""
    size = max(1, LOGITS_PER_CHUNK[hidden.device.type] // len(weight))
    return [
        (slice(start, start + size), ((sources >= start) & (sources < start + size)).nonzero()[:, 0])
        for start in range(0, len(hidden), size)
    ]


def _log_softmax(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, temperature: float, cap: float | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The log-softmax of the capped and tempered logits, and the soft cap's derivative at each, if there is a cap."""
    logits, slope = linear(hidden, weight, bias).float(), None
    if cap:
        slope = 1 - logits.div_(cap).tanh_().square()
        logits.mul_(cap)
    return (logits if temperature == 1 else logits.div_(temperature)).log_softmax(-1), slope


class _ChunkedHead(torch.autograd.Function):
    """The output layer's log-probs and entropy, a chunk at a time in both passes, with gradients added in place."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        sources: torch.Tensor,
        tokens: torch.Tensor,
        temperature: float,
        cap: float | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logprobs = hidden.new_empty(len(tokens), dtype=torch.float32)
        entropy = hidden.new_empty(len(hidden), dtype=torch.float32)
        ctx.kept = []
        for chunk, targets in _chunks(hidden, weight, sources):
            log_p, slope = _log_softmax(hidden[chunk], weight, bias, temperature, cap)
            if ctx.needs_input_grad[0] and chunk.stop * len(weight) <= KEPT_LOGITS:
                ctx.kept.append((log_p, slope))
            logprobs[targets] = log_p[sources[targets] - chunk.start, tokens[targets]]
            entropy[chunk] = -log_p.exp().mul_(log_p).sum(-1)
        ctx.save_for_backward(hidden, weight, bias, sources, tokens, entropy)
        ctx.temperature, ctx.cap = temperature, cap
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: torch.Tensor, grad_entropy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, bias, sources, tokens, entropy = ctx.saved_tensors
        grad_logprobs, grad_entropy = grad_logprobs / ctx.temperature, grad_entropy / ctx.temperature
        # d/dlogits = grad_logprob * (onehot - p) - grad_entropy * p * (log p + entropy)
        offset = (grad_entropy * entropy).index_add_(0, sources, grad_logprobs)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for chunk, targets in _chunks(hidden, weight, sources):
            kept = ctx.kept.pop(0) if ctx.kept else None
            log_p, slope = kept or _log_softmax(hidden[chunk], weight, bias, ctx.temperature, ctx.cap)
            grad = log_p.exp().mul_(log_p.mul_(-grad_entropy[chunk, None]).sub_(offset[chunk, None]))
            grad.index_put_((sources[targets] - chunk.start, tokens[targets]), grad_logprobs[targets], accumulate=True)
            grad = (grad if slope is None else grad.mul_(slope)).to(weight.dtype)
            grad_hidden[chunk] = linear(grad, weight.T)
            if grad_weight is not None:
                grad_weight.addmm_(grad.T, hidden[chunk])
            if grad_bias is not None:
                grad_bias += grad.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None, None, None
