"""Coefficients that change over a run."""

import math

from agent_r1.config.actor import OptimConfig


def learning_rate(config: OptimConfig, step: int, total_steps: int) -> float:
    """The learning rate for iteration `step`, counted from 1. The first iteration after warm-up has all of it."""
    if step <= config.lr_warmup_steps:
        return config.lr * step / (config.lr_warmup_steps + 1)
    progress = (step - 1 - config.lr_warmup_steps) / (total_steps - config.lr_warmup_steps)
    shapes = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * shapes[config.lr_scheduler_type])


def entropy_coefficient(strength: float, target: float | None, entropy: float) -> float:
    """The entropy bonus's coefficient: `strength`, or with a target, from +strength at no entropy to -strength."""
    return strength if target is None else strength * max(-1.0, 1 - entropy / target)
