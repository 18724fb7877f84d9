"""Advantages, losses and KL terms: pure functions, with no model and no I/O."""

from agent_r1.algorithms.advantages import Estimate, RewardedStep, RewardedTrajectory, register_estimator
from agent_r1.algorithms.losses import PolicyTokens, register_policy_loss

__all__ = [
    "Estimate",
    "PolicyTokens",
    "RewardedStep",
    "RewardedTrajectory",
    "register_estimator",
    "register_policy_loss",
]
