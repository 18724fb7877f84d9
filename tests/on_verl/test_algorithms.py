"""DAPO, Dr. GRPO and CISPO against verl's own functions, on random numbers."""

import numpy as np
import pytest
import torch

from agent_r1.algorithms import PolicyTokens, RewardedStep, RewardedTrajectory
from agent_r1.algorithms.advantages import ESTIMATORS
from agent_r1.algorithms.losses import POLICY_LOSSES, Denominators
from tests.helpers.support import configure

LIMIT = 12


@pytest.mark.parametrize(
    ("algorithm", "loss_mode", "divides", "mode", "high", "dual"),
    [
        ("dapo", "vanilla", True, "token-mean", 0.28, 10.0),
        ("dr_grpo", "vanilla", False, "seq-mean-token-sum-norm", 0.2, 3.0),
        ("cispo", "cispo", True, "token-mean", 0.2, 3.0),
    ],
)
def test_the_loss_and_its_gradient_are_verls(algorithm, loss_mode, divides, mode, high, dual):
    from verl.trainer.ppo import core_algos
    from verl.workers.config import ActorConfig

    torch.manual_seed(0)
    lengths, rewards, groups = torch.randint(1, LIMIT + 1, (8,)), torch.rand(8), np.repeat([0, 1], 4)
    mask, old = torch.arange(LIMIT) < lengths[:, None], -torch.rand(8, LIMIT)
    new = (old + torch.randn(8, LIMIT)).requires_grad_()
    scores = torch.zeros(8, LIMIT).index_put((torch.arange(8), lengths - 1), rewards)
    advantages, _ = core_algos.compute_grpo_outcome_advantage(scores, mask, groups, norm_adv_by_std_in_grpo=divides)
    clipping = {"clip_ratio": 0.2, "clip_ratio_low": 0.2, "clip_ratio_high": high, "clip_ratio_c": dual}
    theirs, _ = core_algos.get_policy_loss_fn(loss_mode)(
        old, new, advantages, mask, mode, ActorConfig(strategy="fsdp", rollout_n=4, use_dynamic_bsz=True, **clipping)
    )

    config = configure(f"algorithm={algorithm}")
    actor = config.actor_rollout_ref.actor
    steps = [[RewardedStep(row[:length].numpy())] for row, length in zip(scores, lengths, strict=True)]
    batch = [RewardedTrajectory(str(row), groups[row], steps[row]) for row in range(8)]
    by_row = torch.tensor(ESTIMATORS.get(config.algorithm.adv_estimator).estimate(batch, config.algorithm).advantages)
    rows = torch.arange(8).repeat_interleave(lengths)
    tokens = PolicyTokens(new[mask], old[mask], by_row[rows].float(), rows, lengths)
    per_token, _ = POLICY_LOSSES.get(actor.policy_loss.loss_mode).per_token(tokens, actor)
    ours = Denominators(len(rows), 8, LIMIT).aggregate(per_token, lengths[rows], actor.loss_agg_mode)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, new)[0] for loss in (ours, theirs)))
