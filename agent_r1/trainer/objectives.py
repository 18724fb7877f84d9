"""The actor's and the critic's loss over one mini-batch, in a form that any back end can call per micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from agent_r1.algorithms.kl import kl_estimate
from agent_r1.algorithms.losses import Denominators, PolicyLoss, PolicyTokens, importance_weights, value_loss
from agent_r1.backends.protocols.learner import TokenBatch, TrainingSample
from agent_r1.config.actor import ActorConfig, AggMode
from agent_r1.config.algorithms import RolloutCorrectionConfig
from agent_r1.config.schema import Config


def denominators(rows: Sequence[TrainingSample], config: Config) -> Denominators:
    constant = config.actor_rollout_ref.actor.loss_scale_factor or config.data.max_response_length
    return Denominators(sum(len(row.targets) for row in rows), len(rows), constant)


@dataclass(frozen=True)
class ActorObjective:
    config: ActorConfig
    policy_loss: PolicyLoss
    entropy_coeff: float
    totals: Denominators
    correction: RolloutCorrectionConfig
    computed_tokens: int = 0
    """The number of target tokens in the rows that have a loss."""
    mean_log_ratio: float = 0.0

    def has_loss(self, row: TrainingSample) -> bool:
        regularized = self.entropy_coeff != 0 or (self.config.use_kl_loss and self.config.kl_loss_coef != 0)
        return regularized or not self.policy_loss.zero_without_advantage or bool(row.fields["advantages"].any())

    def __call__(self, batch: TokenBatch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        logprobs = batch.outputs["logprobs"]
        # With a single update the policy is still the old one, and its pass is saved.
        old_logprobs = batch.fields.get("old_logprobs", logprobs.detach())
        tokens = PolicyTokens(
            logprobs, old_logprobs, batch.fields["advantages"], batch.row_index, batch.row_lengths, self.mean_log_ratio
        )
        per_token, token_metrics = self.policy_loss.per_token(tokens, self.config)
        token_metrics = {**token_metrics, "ppo_kl": old_logprobs - logprobs}
        metrics = {name: values.sum() / self.totals.tokens for name, values in token_metrics.items()}
        # For every term that is estimated from the sampled token. An exact entropy is a sum over all tokens.
        weights: torch.Tensor | float = 1.0
        if self.correction.rollout_is:
            weights = importance_weights(tokens, batch.fields["sampler_logprobs"], self.correction)
            per_token = per_token * weights
            truncated = weights >= self.correction.rollout_is_threshold
            for name, values in {"rollout_is_weight": weights, "rollout_is_truncated": truncated}.items():
                metrics[name] = values.sum() / self.computed_tokens
        if "sampler_logprobs" in batch.fields:
            gaps = (old_logprobs - batch.fields["sampler_logprobs"]).abs()
            metrics["logprob_gap"] = gaps.sum() / self.computed_tokens
        lengths, mode = batch.row_lengths[batch.row_index], self.config.loss_agg_mode

        loss = metrics["pg_loss"] = self.totals.aggregate(per_token, lengths, self.policy_loss.agg_mode or mode)
        if self.entropy_coeff:
            outputs = batch.outputs
            entropy = outputs["entropy_estimate"] * weights if "entropy_estimate" in outputs else outputs["entropy"]
            loss = loss - self.entropy_coeff * self.totals.aggregate(entropy, lengths, mode)
        if self.config.use_kl_loss:
            kl = kl_estimate(logprobs, batch.fields["ref_logprobs"], self.config.kl_loss_type)
            metrics["kl_loss"] = self.totals.aggregate(kl * weights, lengths, mode)
            loss = loss + self.config.kl_loss_coef * metrics["kl_loss"]
        return loss, metrics


@dataclass(frozen=True)
class CriticObjective:
    clip: float
    mode: AggMode
    totals: Denominators

    def __call__(self, batch: TokenBatch) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        per_token = value_loss(batch.outputs["values"], batch.fields["old_values"], batch.fields["returns"], self.clip)
        return self.totals.aggregate(per_token, batch.row_lengths[batch.row_index], self.mode), {}
