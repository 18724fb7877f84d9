"""Per-token losses, and their aggregation into one number. docs/algorithms.md gives the formulas."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from agent_r1.config.actor import ActorConfig, AggMode
from agent_r1.config.algorithms import RolloutCorrectionConfig
from agent_r1.registry import Registry

TOKEN_CLIP = (0.2, 0.2)
STEP_CLIP = (3e-4, 4e-4)


@dataclass(frozen=True)
class PolicyTokens:
    """The trained tokens of some whole steps, end to end. Only `logprobs` carries gradient."""

    logprobs: torch.Tensor
    old_logprobs: torch.Tensor
    advantages: torch.Tensor
    row_index: torch.Tensor
    """Which step each token belongs to."""
    row_lengths: torch.Tensor


PolicyLossFunction = Callable[[PolicyTokens, ActorConfig], tuple[torch.Tensor, dict[str, torch.Tensor]]]
"""A policy loss: a function that returns the loss per token, and metrics per token."""


@dataclass(frozen=True)
class PolicyLoss:
    per_token: PolicyLossFunction
    agg_mode: AggMode | None
    zero_without_advantage: bool


POLICY_LOSSES: Registry[PolicyLoss] = Registry("policy loss")


def register_policy_loss(
    name: str, *, agg_mode: AggMode | None = None, zero_without_advantage: bool = False
) -> Callable[[PolicyLossFunction], PolicyLossFunction]:
    """Register a policy loss as `actor.policy_loss.loss_mode=name`.

    `agg_mode` overrides the configured aggregation. `zero_without_advantage` promises that a step whose advantages
    are all 0 has no loss, which lets the trainer skip it.
    """

    def decorate(function: PolicyLossFunction) -> PolicyLossFunction:
        POLICY_LOSSES.add(name, PolicyLoss(function, agg_mode, zero_without_advantage))
        return function

    return decorate


@register_policy_loss("vanilla", zero_without_advantage=True)
def vanilla(tokens: PolicyTokens, config: ActorConfig) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    ratio = (tokens.logprobs - tokens.old_logprobs).clamp(-20, 20).exp()
    loss, clipped = _clipped_surrogate(ratio, tokens.advantages, config, TOKEN_CLIP)
    ceiling = -tokens.advantages * config.clip_ratio_c
    dual_clipped = (tokens.advantages < 0) & (loss > ceiling)
    return torch.where(dual_clipped, ceiling, loss), {"pg_clipfrac": clipped, "pg_clipfrac_lower": dual_clipped}


@register_policy_loss("gspo", agg_mode="seq-mean-token-mean", zero_without_advantage=True)
def gspo(tokens: PolicyTokens, config: ActorConfig) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    gaps = (tokens.logprobs - tokens.old_logprobs).detach()
    step_gaps = gaps.new_zeros(len(tokens.row_lengths)).index_add_(0, tokens.row_index, gaps) / tokens.row_lengths
    # Each token takes the value of its step's ratio, and the gradient of its own log-prob.
    ratio = (tokens.logprobs - tokens.logprobs.detach() + step_gaps[tokens.row_index]).clamp(max=10).exp()
    loss, clipped = _clipped_surrogate(ratio, tokens.advantages, config, STEP_CLIP)
    return loss, {"pg_clipfrac": clipped}


@register_policy_loss("reinforce", zero_without_advantage=True)
def reinforce(tokens: PolicyTokens, config: ActorConfig) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    return -tokens.advantages * tokens.logprobs, {}


@register_policy_loss("cross_entropy")
def cross_entropy(tokens: PolicyTokens, config: ActorConfig) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    return -tokens.logprobs, {}


def _clipped_surrogate(
    ratio: torch.Tensor, advantages: torch.Tensor, config: ActorConfig, default_range: tuple[float, float]
) -> tuple[torch.Tensor, torch.Tensor]:
    low = default_range[0] if config.clip_ratio_low is None else config.clip_ratio_low
    high = default_range[1] if config.clip_ratio_high is None else config.clip_ratio_high
    free, bounded = -advantages * ratio, -advantages * ratio.clamp(1 - low, 1 + high)
    clipped = bounded > free
    return torch.where(clipped, bounded, free), clipped


def importance_weights(
    tokens: PolicyTokens, sampler_logprobs: torch.Tensor, config: RolloutCorrectionConfig
) -> torch.Tensor:
    """Truncated importance weights: the learner's probability over the sampler's, per token or per step."""
    gaps = tokens.old_logprobs - sampler_logprobs
    if config.rollout_is == "sequence":
        gaps = gaps.new_zeros(len(tokens.row_lengths)).index_add_(0, tokens.row_index, gaps)[tokens.row_index]
    return gaps.exp().clamp(max=config.rollout_is_threshold)


def value_loss(values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor, clip: float) -> torch.Tensor:
    bounded = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns).square(), (bounded - returns).square())


@dataclass(frozen=True)
class Denominators:
    """The loss's divisors, counted over the whole mini-batch so that its split into micro-batches changes nothing."""

    tokens: int
    rows: int
    constant: float

    def aggregate(self, per_token: torch.Tensor, own_row_length: torch.Tensor, mode: AggMode) -> torch.Tensor:
        """These tokens' share of the mini-batch's loss."""
        if mode == "seq-mean-token-mean":
            return (per_token / own_row_length).sum() / self.rows
        divisors = {"token-mean": self.tokens, "seq-mean-token-sum": self.rows}
        return per_token.sum() / divisors.get(mode, self.constant)
