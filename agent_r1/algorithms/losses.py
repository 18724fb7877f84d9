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
    mean_log_ratio: float = 0.0
    """The mean of `logprobs - old_logprobs` over the whole mini-batch, for a loss that is registered to need it."""


PolicyLossFunction = Callable[[PolicyTokens, ActorConfig], tuple[torch.Tensor, dict[str, torch.Tensor]]]
"""A policy loss: a function that returns the loss per token, and metrics per token."""


@dataclass(frozen=True)
class PolicyLoss:
    function: PolicyLossFunction
    agg_mode: AggMode | None
    zero_without_advantage: bool
    clip_range: tuple[float, float]
    needs_mean_log_ratio: bool

    def per_token(self, tokens: PolicyTokens, config: ActorConfig) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        defaults = dict(zip(("clip_ratio_low", "clip_ratio_high"), self.clip_range, strict=True))
        unset = {name: value for name, value in defaults.items() if getattr(config, name) is None}
        return self.function(tokens, config.model_copy(update=unset))


POLICY_LOSSES: Registry[PolicyLoss] = Registry("policy loss")


def register_policy_loss(
    name: str,
    *,
    agg_mode: AggMode | None = None,
    zero_without_advantage: bool = False,
    clip_range: tuple[float, float] = TOKEN_CLIP,
    needs_mean_log_ratio: bool = False,
) -> Callable[[PolicyLossFunction], PolicyLossFunction]:
    """Register a policy loss as `actor.policy_loss.loss_mode=name`.

    `agg_mode` overrides the configured aggregation. `zero_without_advantage` promises that a step whose advantages
    are all 0 has no loss, which lets the trainer skip it. The loss finds its own settings in
    `config.policy_loss.args`. `config.clip_ratio_low` and `clip_ratio_high` are the user's, or else `clip_range`.
    """

    def decorate(function: PolicyLossFunction) -> PolicyLossFunction:
        POLICY_LOSSES.add(
            name, PolicyLoss(function, agg_mode, zero_without_advantage, clip_range, needs_mean_log_ratio)
        )
        return function

    return decorate


@register_policy_loss("vanilla", zero_without_advantage=True)
def vanilla(tokens: PolicyTokens, config: ActorConfig) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    ratio = (tokens.logprobs - tokens.old_logprobs).clamp(-20, 20).exp()
    loss, clipped = _clipped_surrogate(ratio, tokens.advantages, config)
    ceiling = -tokens.advantages * config.clip_ratio_c
    dual_clipped = (tokens.advantages < 0) & (loss > ceiling)
    return torch.where(dual_clipped, ceiling, loss), {"pg_clipfrac": clipped, "pg_clipfrac_lower": dual_clipped}


@register_policy_loss("gspo", agg_mode="seq-mean-token-mean", zero_without_advantage=True, clip_range=STEP_CLIP)
def gspo(tokens: PolicyTokens, config: ActorConfig) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    gaps = (tokens.logprobs - tokens.old_logprobs).detach()
    step_gaps = gaps.new_zeros(len(tokens.row_lengths)).index_add_(0, tokens.row_index, gaps) / tokens.row_lengths
    # Each token takes the value of its step's ratio, and the gradient of its own log-prob.
    ratio = (tokens.logprobs - tokens.logprobs.detach() + step_gaps[tokens.row_index]).clamp(max=10).exp()
    loss, clipped = _clipped_surrogate(ratio, tokens.advantages, config)
    return loss, {"pg_clipfrac": clipped}


@register_policy_loss("cispo", zero_without_advantage=True)
def cispo(tokens: PolicyTokens, config: ActorConfig) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    ratio = (tokens.logprobs - tokens.old_logprobs).detach().clamp(-20, 20).exp()
    weights = _clipped(ratio, config)
    return -weights * tokens.advantages * tokens.logprobs, {"weight_clipfrac": weights != ratio}


@register_policy_loss("capo", agg_mode="seq-mean-token-mean", zero_without_advantage=True, needs_mean_log_ratio=True)
def capo(tokens: PolicyTokens, config: ActorConfig) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    centered = tokens.logprobs - tokens.old_logprobs - tokens.mean_log_ratio
    sums = centered.new_zeros(len(tokens.row_lengths)).index_add(0, tokens.row_index, centered)
    ratio = (tokens.mean_log_ratio + sums / tokens.row_lengths.sqrt()).clamp(max=10).exp()
    loss, clipped = _clipped_surrogate(ratio[tokens.row_index], tokens.advantages, config)
    return loss, {"pg_clipfrac": clipped}


@register_policy_loss("reinforce", zero_without_advantage=True)
def reinforce(tokens: PolicyTokens, config: ActorConfig) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    return -tokens.advantages * tokens.logprobs, {}


@register_policy_loss("cross_entropy")
def cross_entropy(tokens: PolicyTokens, config: ActorConfig) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    return -tokens.logprobs, {}


def _clipped_surrogate(
    ratio: torch.Tensor, advantages: torch.Tensor, config: ActorConfig
) -> tuple[torch.Tensor, torch.Tensor]:
    free, bounded = -advantages * ratio, -advantages * _clipped(ratio, config)
    clipped = bounded > free
    return torch.where(clipped, bounded, free), clipped


def _clipped(ratio: torch.Tensor, config: ActorConfig) -> torch.Tensor:
    return ratio.clamp(1 - (config.clip_ratio_low or 0), 1 + (config.clip_ratio_high or 0))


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
        return per_token.sum() / divisors.get(mode, self.rows * self.constant)
