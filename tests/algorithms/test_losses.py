import math

import pytest
import torch

from agent_r1.algorithms import PolicyTokens
from agent_r1.algorithms.kl import kl_estimate
from agent_r1.algorithms.losses import POLICY_LOSSES, Denominators, value_loss
from agent_r1.algorithms.schedules import entropy_coefficient, learning_rate
from agent_r1.config.actor import ActorConfig, OptimConfig

WIDE = {"clip_ratio_low": 0.2, "clip_ratio_high": 0.2}


def row_loss(mode, gaps, advantage, **settings):
    """The mean loss of one row, and its gradient by the log-probs."""
    old = torch.full((len(gaps),), -2.0, dtype=torch.float64)
    logprobs = (old + torch.tensor(gaps)).requires_grad_()
    rows = torch.zeros(len(gaps), dtype=torch.long)
    tokens = PolicyTokens(logprobs, old, torch.full_like(old, advantage), rows, torch.tensor([len(gaps)]))
    loss = POLICY_LOSSES.get(mode).per_token(tokens, ActorConfig(**settings))[0].mean()
    return loss.item(), torch.autograd.grad(loss, logprobs)[0].tolist()


@pytest.mark.parametrize(
    ("mode", "settings", "advantage", "loss", "gradient"),
    [
        ("vanilla", {}, 1, -1.0700, [0, -0.9048, -1.1052]),
        ("vanilla", {}, -1, 1.1200, [1.3499, 0.9048, 1.1052]),
        ("gspo", WIDE, 1, -1.1052, [-1.1052] * 3),
        ("gspo", WIDE, -1, 1.1052, [1.1052] * 3),
        ("gspo", {}, 1, -1.0004, [0] * 3),
        ("gspo", {}, -1, 1.1052, [1.1052] * 3),
        # The weights are 1.2, exp(-0.1) and exp(0.1), and the first token keeps its gradient though it is clipped.
        ("cispo", {}, 1, 2.0133, [-1.2, -0.9048, -1.1052]),
        ("cispo", {"clip_ratio_low": 0.05, "clip_ratio_high": 1}, -1, -2.1299, [1.3499, 0.95, 1.1052]),
        # With a mean log-ratio of 0, the step's ratio is exp(0.3 / sqrt(3)).
        ("capo", {}, 1, -1.1891, [-2.0596] * 3),
        ("capo", {"clip_ratio_high": 0.1}, 1, -1.1, [0] * 3),
        ("reinforce", {}, 2, 3.8, [-2] * 3),
    ],
)
def test_worked_examples(mode, settings, advantage, loss, gradient):
    value, slope = row_loss(mode, [0.3, -0.1, 0.1], advantage, **settings)
    assert value == pytest.approx(loss, abs=1e-4)
    assert [3 * each for each in slope] == pytest.approx(gradient, abs=1e-4)


def test_dual_clip():
    assert row_loss("vanilla", [math.log(5)], -1) == (3, [0])


@pytest.mark.parametrize("mode", ["vanilla", "gspo", "cispo", "capo"])
@pytest.mark.parametrize("gap", [-1e4, 1e4])
def test_extreme_ratios_stay_finite(mode, gap):
    for advantage in (-1, 0, 1):
        loss, (gradient,) = row_loss(mode, [gap], advantage)
        assert math.isfinite(loss) and math.isfinite(gradient)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("token-mean", 3), ("seq-mean-token-mean", 4), ("seq-mean-token-sum", 6), ("seq-mean-token-sum-norm", 0.75)],
)
def test_aggregation(mode, expected):
    losses, lengths = torch.tensor([1.0, 2, 3, 6]), torch.tensor([3, 3, 3, 1])
    assert Denominators(tokens=4, rows=2, constant=8).aggregate(losses, lengths, mode) == expected


@pytest.mark.parametrize(
    ("kind", "expected"),
    {"kl": 0.5, "k1": 0.5, "abs": 0.5, "mse": 0.125, "k2": 0.125, "low_var_kl": 0.1065, "k3": 0.1065}.items(),
)
def test_kl(kind, expected):
    assert kl_estimate(torch.tensor(-1.0), torch.tensor(-1.5), kind) == pytest.approx(expected, abs=1e-4)


def test_k3_is_bounded():
    assert kl_estimate(torch.tensor([-500.0, 0.0]), torch.tensor([0.0, -500.0]), "k3").tolist() == [10, 10]


def test_value_loss():
    assert value_loss(torch.tensor(0.9), torch.tensor(0.2), torch.tensor(1.0), 0.5) == pytest.approx(0.045)


@pytest.mark.parametrize(
    ("shape", "decay"), [("constant", [3, 3, 3]), ("linear", [3, 2.1, 1.2]), ("cosine", [3, 2.325, 0.975])]
)
def test_learning_rate(shape, decay):
    config = OptimConfig(lr=3, lr_warmup_steps=2, lr_scheduler_type=shape, min_lr_ratio=0.1)
    assert [learning_rate(config, step, 5) for step in range(1, 6)] == pytest.approx([1, 2, *decay])


def test_an_entropy_target_pulls_from_both_sides():
    assert [entropy_coefficient(2, 0.5, entropy) for entropy in (0, 0.25, 0.5, 0.75, 9)] == [2, 1, 0, -1, -2]
    assert entropy_coefficient(2, None, 9) == 2
