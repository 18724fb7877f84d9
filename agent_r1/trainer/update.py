"""One iteration's update: epochs of mini-batches over a batch of episodes."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from agent_r1.algorithms.losses import POLICY_LOSSES
from agent_r1.algorithms.schedules import entropy_coefficient, learning_rate
from agent_r1.backends.protocols.learner import Learner, Learners, Loss, TrainingSample, UpdateResult
from agent_r1.config.schema import Config
from agent_r1.errors import RunError
from agent_r1.trainer.advantages import TrainingStep, compute_advantages, policy_entropy, training_steps
from agent_r1.trainer.metrics import sampled_entropy
from agent_r1.trainer.objectives import ActorObjective, CriticObjective, denominators
from agent_r1.trajectory import Episode

MAX_SKIPPED_IN_A_ROW = 3


@dataclass(frozen=True)
class TrainingBatch:
    """An iteration's steps with their advantages, in the mini-batches that it trains on."""

    step: int
    mini_batches: list[list[TrainingStep]]
    entropy: float
    metrics: dict[str, float]


class Updater:
    def __init__(
        self,
        config: Config,
        learners: Learners,
        total_steps: int,
        warn: Callable[[str], None],
        teacher: Learner | None = None,
    ) -> None:
        self._teacher = teacher
        self._config = config
        self._actor = config.actor_rollout_ref.actor
        self._learners = learners
        self._total_steps = total_steps
        self._warn = warn
        self._skipped_in_a_row = {"actor": 0, "critic": 0}
        # Steered by the log-probs of earlier weights, the policy would swing around its entropy target or its teacher.
        is_steered = (self._actor.entropy_coeff and self._actor.entropy_target) or teacher is not None
        self._must_rescore = bool(is_steered and config.trainer.max_staleness)
        self.is_half_done = False
        """Whether the weights may be part-way through an iteration's optimizer steps."""

    def compute_advantages(self, episodes: Sequence[Episode], step: int, is_sampled: bool = True) -> TrainingBatch:
        items = training_steps(episodes)
        if not items:
            names = sorted({trajectory.name for episode in episodes for trajectory in episode.trajectories})
            raise RunError(
                f"The batch has no token to train in its trajectories ({', '.join(names)}). Check the flow's "
                "response_mask, agent.roles, and a workflow's trainable_targets."
            )
        mini_batches = self._mini_batches(items, step)
        score_first = len(mini_batches) > 1 or self._must_rescore
        metrics = compute_advantages(
            items, self._learners, self._config, is_sampled=is_sampled, score_first=score_first, teacher=self._teacher
        )
        entropy = policy_entropy(items) if self._must_rescore else sampled_entropy(episodes)
        return TrainingBatch(step, mini_batches, entropy, metrics)

    def update(self, batch: TrainingBatch) -> dict[str, float]:
        """Take an optimizer step for each mini-batch, and return the batch's metrics with those of the update."""
        metrics, has_critic = dict(batch.metrics), self._learners.critic is not None
        if has_critic:
            metrics |= self._update_critic(batch.mini_batches, batch.step)
        if not has_critic or batch.step > self._config.trainer.critic_warmup:
            metrics |= self._update_actor(batch.mini_batches, batch.step, batch.entropy)
        if (gap := metrics.pop("actor/logprob_gap", None)) is not None:
            metrics.setdefault("rollout/logprob_gap", gap)
        self.is_half_done = False
        return metrics

    def _take_step(self, learner: Learner, rows: Sequence[TrainingSample], loss: Loss, lr: float) -> UpdateResult:
        # Where the learner is another process, a failure does not say whether the step was taken.
        was_half_done = self.is_half_done
        self.is_half_done |= not self._config.backend_spec.in_process
        result = learner.update(rows, loss, lr)
        self.is_half_done = was_half_done or math.isfinite(result.grad_norm)
        return result

    def _mini_batches(self, items: list[TrainingStep], step: int) -> list[list[TrainingStep]]:
        """Every epoch's mini-batches, of whole tasks or, as in Agent-R1, of steps, so that long episodes fill more."""
        by_task = defaultdict(list)
        for item in items:
            by_task[item.task_id].append(item)
        units = [by_task[task] for task in sorted(by_task)]
        size = self._actor.ppo_mini_batch_size or math.ceil(len(units) / self._actor.ppo_mini_batches)
        if self._actor.ppo_mini_batch_size and self._actor.ppo_mini_batch_unit == "steps":
            units = [[item] for item in sorted(items, key=lambda item: item.trajectory_id)]
            size *= self._config.actor_rollout_ref.rollout.n
        shuffler = random.Random(f"{self._config.trainer.seed}/{step}/mini-batches")
        mini_batches = []
        for _ in range(self._actor.ppo_epochs):
            shuffler.shuffle(units)
            for start in range(0, len(units), size):
                mini_batches.append([item for unit in units[start : start + size] for item in unit])
        return mini_batches

    def _update_critic(self, mini_batches: list[list[TrainingStep]], step: int) -> dict[str, float]:
        assert self._learners.critic is not None
        critic = self._config.critic
        lr = learning_rate(critic.optim, step, self._total_steps)
        results = []
        for items in mini_batches:
            rows = [item.critic_row for item in items if item.critic_row]
            loss = CriticObjective(critic.cliprange_value, self._actor.loss_agg_mode, denominators(rows, self._config))
            results.append(self._checked("critic", self._take_step(self._learners.critic, rows, loss, lr), items))
        return _averaged("critic", results) | {"critic/lr": lr}

    def _update_actor(self, mini_batches: list[list[TrainingStep]], step: int, entropy: float) -> dict[str, float]:
        waited = self._config.trainer.critic_warmup if self._learners.critic else 0
        lr = learning_rate(self._actor.optim, step - waited, self._total_steps - waited)
        entropy_coeff = entropy_coefficient(self._actor.entropy_coeff, self._actor.entropy_target, entropy)
        policy_loss = POLICY_LOSSES.get(self._actor.policy_loss.loss_mode)
        results: list[UpdateResult | None] = []
        for items in mini_batches:
            totals = denominators([item.row for item in items], self._config)
            loss = ActorObjective(
                self._actor, policy_loss, entropy_coeff, totals, self._config.algorithm.rollout_correction
            )
            rows = [item.row for item in items if loss.has_loss(item.row)]
            loss = replace(loss, computed_tokens=sum(len(row.targets) for row in rows))
            if policy_loss.needs_mean_log_ratio and results:
                loss = replace(loss, mean_log_ratio=self._mean_log_ratio([item.row for item in items]))
            results.append(self._checked("actor", self._take_step(self._learners.policy, rows, loss, lr), items))
        return _averaged("actor", results) | {"actor/lr": lr, "actor/entropy_coeff": entropy_coeff}

    def _mean_log_ratio(self, rows: list[TrainingSample]) -> float:
        """It takes a pass of its own, since every micro-batch needs it before the last has been computed."""
        old = np.concatenate([row.fields["old_logprobs"] for row in rows])
        return float((np.concatenate(self._learners.policy.score(rows)) - old).mean())

    def _checked(self, role: str, result: UpdateResult, items: list[TrainingStep]) -> UpdateResult | None:
        if math.isfinite(result.grad_norm):
            self._skipped_in_a_row[role] = 0
            return result
        suspects = [item for item in items if not math.isfinite(item.step.advantage or 0)] or items
        tasks = ", ".join(dict.fromkeys(item.task_id for item in suspects))
        message = f"The {role}'s gradient is not finite on tasks {tasks}. Its weights were left as they were."
        self._skipped_in_a_row[role] += 1
        if self._skipped_in_a_row[role] == MAX_SKIPPED_IN_A_ROW:
            raise RunError(
                f"{message} That makes {MAX_SKIPPED_IN_A_ROW} updates in a row. Check any custom loss or estimator, "
                "lower the learning rate, or set actor_rollout_ref.model.dtype=float32."
            )
        self._warn(message)
        return None


def _averaged(role: str, results: list[UpdateResult | None]) -> dict[str, float]:
    taken = [{"loss": result.loss, "grad_norm": result.grad_norm, **result.metrics} for result in results if result]
    names = dict.fromkeys(name for update in taken for name in update)
    metrics = {f"{role}/{name}": fmean(update.get(name, 0.0) for update in taken) for name in names}
    return metrics | {f"{role}/updates": len(taken), f"{role}/skipped_updates": len(results) - len(taken)}
