"""From scored episodes to rows that carry their advantages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from agent_r1.algorithms.advantages import ESTIMATORS, RewardedStep, RewardedTrajectory
from agent_r1.algorithms.kl import kl_estimate
from agent_r1.backends.protocols.learner import Learner, Learners, TrainingSample
from agent_r1.config.algorithms import AlgorithmConfig
from agent_r1.config.schema import Config
from agent_r1.config.task_sources import by_source
from agent_r1.errors import RunError
from agent_r1.trainer.teacher import Teacher, with_stops_merged
from agent_r1.trajectory import Episode, Step

GAP_STEPS = 64


@dataclass
class TrainingStep:
    """A step that has tokens to train, with its rows for the policy and the critic."""

    step: Step
    task_id: str
    trajectory_id: str
    trajectory_name: str
    row: TrainingSample
    token_rewards: np.ndarray
    charge: float = 0.0
    """The no-answer penalty that is included in the trajectory's last reward."""
    critic_row: TrainingSample | None = None
    is_correct: bool | None = None
    source: str = ""

    @property
    def sampler_logprobs(self) -> np.ndarray:
        return np.array(self.step.logprobs)[self.row.targets - len(self.row.tokens) + len(self.step.response_ids)]


def training_steps(episodes: Sequence[Episode]) -> list[TrainingStep]:
    items: list[TrainingStep] = []
    for episode in episodes:
        for number, trajectory in enumerate(episode.trajectories):
            first, unplaced = len(items), 0.0
            for step in trajectory.steps:
                trained = np.flatnonzero(step.response_mask or [1] * len(step.response_ids))
                if len(trained):
                    prompt = step.prompt
                    row = TrainingSample(prompt.extended(step.response_ids).array, trained + len(prompt), {})
                    names = episode.task.id, f"{episode.id}:{number}", trajectory.compared_as
                    item = TrainingStep(step, *names, row, np.zeros(len(trained)), episode.outcome.charge)
                    item.is_correct, item.source = episode.is_correct, episode.task.source
                    items.append(item)
                # A wholly masked step still earns its reward: it goes to the nearest trained step before it, or after.
                unplaced += step.reward
                if len(items) > first:
                    items[-1].token_rewards[-1] += unplaced
                    unplaced = 0.0
    return items


def compute_advantages(
    items: list[TrainingStep],
    learners: Learners,
    config: Config,
    *,
    is_sampled: bool = True,
    score_first: bool = False,
    teacher: Learner | None = None,
) -> dict[str, float]:
    """Fill in each sample's advantages and other fields, with `score_first` its old_logprobs too. Returns metrics."""
    rows = [item.row for item in items]
    metrics: dict[str, float] = {}
    if (score_first and is_sampled) or config.algorithm.use_kl_in_reward:
        _set_field(rows, "old_logprobs", learners.policy.score(rows))
    # Otherwise the update's own pass measures the gap, at no cost.
    measure_gap_now = not config.sampler_shares_weights or "old_logprobs" in rows[0].fields
    if is_sampled and (config.algorithm.rollout_correction.rollout_is or not measure_gap_now):
        _set_field(rows, "sampler_logprobs", [item.sampler_logprobs for item in items])
    if is_sampled and measure_gap_now:
        metrics |= _logprob_gap(items, learners)
    if config.needs_reference:
        _set_field(rows, "ref_logprobs", learners.reference_logprobs(rows))
    if config.algorithm.use_kl_in_reward:
        metrics["actor/reward_kl"] = _charge_kl(items, config)

    if config.algorithm.overlong_buffer:
        _charge_length(items, config)

    name = config.algorithm.adv_estimator
    estimator = ESTIMATORS.get(name)
    critic_rows = []
    if learners.critic is not None:
        for item in items:
            item.critic_row = TrainingSample(
                item.row.tokens, item.row.targets[: 1 if estimator.critic == "step" else None], {}
            )
            critic_rows.append(item.critic_row)
        _set_field(critic_rows, "old_values", learners.critic.score(critic_rows))

    estimate = estimator.estimate(_trajectories(items, config.algorithm), config.algorithm)
    _set_field(rows, "advantages", _per_target(estimate.advantages, rows, f"The advantages of {name}"))
    if teacher is not None:
        gaps = teacher_gaps(items, teacher, learners.policy)
        _set_field(
            rows,
            "advantages",
            [row.fields["advantages"] - config.teacher.coef * gap for row, gap in zip(rows, gaps, strict=True)],
        )
        metrics["teacher/kl"] = float(np.concatenate(gaps).mean())
    for item in items:
        item.step.advantage = float(item.row.fields["advantages"].mean())
        item.step.value = float(item.critic_row.fields["old_values"].mean()) if item.critic_row else None
    if critic_rows:
        _set_field(critic_rows, "returns", _per_target(estimate.returns, critic_rows, f"The returns of {name}"))
        metrics |= _critic_fit(critic_rows)
    return metrics | estimate.metrics


def teacher_gaps(items: list[TrainingStep], teacher: Learner, policy: Learner) -> list[np.ndarray]:
    """Per token, the policy's log-prob less the teacher's. Over its own samples, the mean is the reverse KL.

    Stopping is one choice, whichever token says it. `policy` scores the stop tokens that it did not sample.
    """
    rows = [item.row for item in items]
    ours = [item.row.fields.get("old_logprobs", item.sampler_logprobs) for item in items]
    if isinstance(teacher, Teacher):
        ours = with_stops_merged(policy, rows, teacher.policy_stops, ours)
    theirs = teacher.score(rows)
    return [np.where(np.isnan(other), 0.0, own - other) for own, other in zip(ours, theirs, strict=True)]


def has_signal(group: Sequence[Episode], config: AlgorithmConfig) -> bool:
    """Whether any step of a task's rollouts has a nonzero advantage. With GiGPO one can, though all outcomes tie."""
    trajectories = _trajectories(training_steps(group), config)
    estimate = ESTIMATORS.get(config.adv_estimator).estimate
    return bool(trajectories) and any(np.any(each) for each in estimate(trajectories, config).advantages)


def _set_field(rows: list[TrainingSample], name: str, values: Sequence[np.ndarray]) -> None:
    for row, value in zip(rows, values, strict=True):
        row.fields[name] = value


def policy_entropy(items: list[TrainingStep]) -> float:
    """The current policy's entropy in nats per token, importance-weighted from tokens that older weights sampled."""
    logprobs = np.concatenate([item.row.fields["old_logprobs"] for item in items])
    weights = np.exp(logprobs - np.concatenate([item.sampler_logprobs for item in items]))
    return -float(np.mean(weights * logprobs))


def _logprob_gap(items: list[TrainingStep], learners: Learners) -> dict[str, float]:
    """Metrics of the learner-sampler log-prob gap: over all steps if they are scored already, else over a subset."""
    if "old_logprobs" in items[0].row.fields:
        ours = [item.row.fields["old_logprobs"] for item in items]
    else:
        items = items[:: math.ceil(len(items) / GAP_STEPS)]
        ours = learners.policy.score([item.row for item in items])
    gaps = np.abs(np.concatenate(ours) - np.concatenate([item.sampler_logprobs for item in items]))
    return {"rollout/logprob_gap": float(gaps.mean()), "rollout/logprob_gap_max": float(gaps.max())}


def _charge_kl(items: list[TrainingStep], config: Config) -> float:
    estimates = []
    for item in items:
        old, reference = (torch.from_numpy(item.row.fields[name]) for name in ("old_logprobs", "ref_logprobs"))
        estimates.append(kl_estimate(old, reference, config.algorithm.kl_penalty).numpy())
        item.token_rewards -= config.algorithm.kl_ctrl.kl_coef * estimates[-1]
    return float(np.concatenate(estimates).mean())


def _charge_length(items: list[TrainingStep], config: Config) -> None:
    """DAPO's penalty, which rises from 0 to 1 over the last tokens that a reply may have."""
    sources = by_source(config)
    for item in items:
        limit = sources[item.source].data.max_response_length
        buffer = config.algorithm.overlong_buffer * limit
        item.token_rewards[-1] -= max(0.0, len(item.row.targets) - (limit - buffer)) / buffer


def _trajectories(items: list[TrainingStep], config: AlgorithmConfig) -> list[RewardedTrajectory]:
    trajectories = (list(members) for _, members in groupby(items, lambda item: item.trajectory_id))
    return [
        RewardedTrajectory(
            own[0].trajectory_id, (own[0].task_id, own[0].trajectory_name), _rewarded(own, config), own[0].is_correct
        )
        for own in trajectories
    ]


def _rewarded(items: list[TrainingStep], config: AlgorithmConfig) -> list[RewardedStep]:
    """A trajectory's steps as the estimator sees them, with the no-answer penalty undiscounted in every return.

    Otherwise putting off an answer would beat giving a wrong one now.
    """
    steps, discounts = [], ESTIMATORS.get(config.adv_estimator).discounts
    for item in items:
        rewards, is_last = item.token_rewards.copy(), item is items[-1]
        lost_to_discount = (1 - config.gamma) * item.charge
        if discounts == "token":
            rewards[: -1 if is_last else None] += lost_to_discount
        elif discounts == "step" and not is_last:
            rewards[-1] += lost_to_discount
        values = item.critic_row.fields["old_values"] if item.critic_row else None
        steps.append(RewardedStep(rewards, values, item.step.anchor, item.step.next_anchor))
    return steps


def _per_target(
    entries: Sequence[float | np.ndarray] | np.ndarray | None, rows: list[TrainingSample], what: str
) -> list[np.ndarray]:
    if entries is None or len(entries) != len(rows):
        raise RunError(f"{what} must have one entry for each of the {len(rows)} steps.")
    try:
        return [np.full(len(row.targets), entry, np.float64) for entry, row in zip(entries, rows, strict=True)]
    except ValueError as error:
        raise RunError(f"{what} must hold, per step, a number or one for each trained token: {error}") from error


def _critic_fit(rows: list[TrainingSample]) -> dict[str, float]:
    values, returns = (np.concatenate([row.fields[name] for row in rows]) for name in ("old_values", "returns"))
    explained = 1 - np.var(returns - values) / returns.var() if returns.var() > 1e-12 else 0.0
    return {"critic/value_mean": float(values.mean()), "critic/explained_variance": float(explained)}
