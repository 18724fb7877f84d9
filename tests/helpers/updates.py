"""Recorded episodes, and a local back end whose gradients can be read."""

import math
import random

import torch

from agent_r1 import Episode, Step, Trajectory
from agent_r1.algorithms.advantages import ESTIMATORS
from agent_r1.backends.local.learners import LocalLearners
from agent_r1.trainer.update import Updater
from tests.helpers.support import configure, make_task


def episode(task, attempt, lengths, reward, name="agent"):
    rng = random.Random(f"{task}{attempt}")
    prompt, steps = [ord(task), 5, 6, 7], []
    for index, length in enumerate(lengths):
        reply = [rng.randrange(300) for _ in range(length)]
        steps.append(Step(prompt_ids=prompt, response_ids=reply, logprobs=[-1.0] * length, anchor=str(index)))
        prompt = [*prompt, *reply, 9]
    steps[-1].reward = reward
    trajectories = [Trajectory(steps=steps, name=name)]
    return Episode(id=f"{task}:{attempt}", task=make_task(name=task), trajectories=trajectories, is_correct=reward >= 1)


def batch():
    """Replies of 2, 5 and 50 tokens; episodes of 1, 2 and 4 steps; and a group without signal."""
    mixed = [episode("a", 0, [2], 1.0), episode("a", 1, [5, 50], 0.0), episode("a", 2, [3, 1, 4, 2], 0.1)]
    return [*mixed, episode("b", 0, [4], 0.35), episode("b", 1, [6, 2], 0.35)]


def each_token_once(size):
    """The earlier weights were uniform and drew each token once, so the corrected mean is the exact expectation."""
    episodes = [episode("a", token, [1], 0.0) for token in range(size)]
    for token, each in enumerate(episodes):
        each.steps[0].response_ids, each.steps[0].logprobs = [token], [-math.log(size)]
    return episodes


def train_on(updater, episodes, step):
    return updater.update(updater.compute_advantages(episodes, step, not updater._config.imitates))


class Harness:
    def __init__(self, tiny_model, chat, *overrides):
        self.config = config = configure(
            f"model.path={tiny_model}", "actor.optim.clip_grad=1e9", "data.max_response_length=64", *overrides
        )
        self.warnings, self.gradients = [], []
        with_critic = ESTIMATORS.get(config.algorithm.adv_estimator).critic is not None
        self.backend = LocalLearners(config, chat, with_critic, self.warnings.append)
        self.model = self.backend.policy.runner.model
        self.updater = Updater(config, self.backend, 10, self.warnings.append)
        self.backend.policy.optimizer.register_step_pre_hook(lambda *_: self.gradients.append(gradient(self.model)))

    def drift(self):
        """Move the policy away from the reference."""
        torch.manual_seed(1)
        for weight in self.backend.policy.runner.trainable().values():
            weight.data += 0.02 * torch.randn_like(weight)
        return self


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def assert_close(ours, theirs):
    assert theirs.norm() > 0 and (ours - theirs).norm() < 1e-4 * theirs.norm()
