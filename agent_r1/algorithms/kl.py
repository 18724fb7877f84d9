"""Single-sample estimates of the KL divergence from the reference policy."""

import torch

from agent_r1.config.algorithms import KLType


def kl_estimate(logprobs: torch.Tensor, ref_logprobs: torch.Tensor, kind: KLType) -> torch.Tensor:
    gap = logprobs - ref_logprobs
    if kind in ("kl", "k1"):
        return gap
    if kind == "abs":
        return gap.abs()
    if kind in ("mse", "k2"):
        return gap.square() / 2
    gap = gap.clamp(-20, 20)
    return (torch.expm1(-gap) + gap).clamp(-10, 10)
