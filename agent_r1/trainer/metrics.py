"""Metrics of a batch of episodes. A failed episode counts as not correct, and enters no other mean."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress, groupby
from statistics import fmean, median, pstdev

import numpy as np

from agent_r1.chat.reply import read_reply
from agent_r1.config.schema import Config
from agent_r1.data.task_choice import TaskOutcome
from agent_r1.trajectory import Episode


def sampled_entropy(episodes: Sequence[Episode]) -> float:
    """Entropy in nats per token, as the sampled tokens' mean surprisal. It also covers rows that the learner skips."""
    steps = (step for episode in episodes for step in episode.steps)
    logprobs = [
        value for step in steps for value in compress(step.logprobs, step.response_mask or [1] * len(step.logprobs))
    ]
    return -fmean(logprobs) if logprobs else 0.0


def too_many_failed(episodes: Sequence[Episode], allowed_share: float) -> bool:
    failed = sum(bool(episode.error) for episode in episodes)
    return failed == len(episodes) or failed > allowed_share * len(episodes)


def rollout_metrics(episodes: Sequence[Episode], config: Config | None = None) -> dict[str, float]:
    finished = [episode for episode in episodes if not episode.error]
    steps = [step for episode in finished for step in episode.policy_steps]
    endings = Counter(episode.termination.value for episode in episodes)
    return {
        "reward/mean": fmean(episode.reward for episode in finished),
        **_accuracy("reward/acc", episodes),
        "actor/entropy": sampled_entropy(finished),
        "rollout/errors": len(episodes) - len(finished),
        "rollout/no_signal_groups": _no_signal_share(finished, config),
        "rollout/steps_per_episode": len(steps) / len(finished),
        "response_length/clip_ratio": _mean(step.truncated for step in steps),
        "response_length/ended_in_reasoning": _mean(
            read_reply(step.model_response).ended_in_reasoning for step in steps
        ),
        "timing_s/episode_median": median(episode.seconds for episode in episodes),
        "timing_s/episode_max": max(episode.seconds for episode in episodes),
        **length_metrics(finished),
        **{f"termination/{ending}": times / len(episodes) for ending, times in endings.items()},
        **{f"episode/{name}": value for name, value in _own_metrics(finished).items()},
        **_source_metrics(episodes),
    }


def _accuracy(name: str, episodes: Sequence[Episode]) -> dict[str, float]:
    """The share of correct episodes as the metric `name`, or no metric if none has a verdict."""
    verdicts = [episode.is_correct for episode in episodes if episode.is_correct is not None]
    return {name: fmean(verdicts)} if verdicts else {}


def _mean(values: Iterable[float]) -> float:
    """The mean, or 0 of no values: the policy has no steps if only other endpoints replied."""
    return fmean(list(values) or [0.0])


def _source_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    metrics = {}
    for name in sorted({episode.task.source for episode in episodes} - {""}):
        own = [episode for episode in episodes if episode.task.source == name]
        metrics[f"source/{name}/share"] = len(own) / len(episodes)
        metrics |= _accuracy(f"source/{name}/acc", own)
        if rewards := [episode.reward for episode in own if not episode.error]:
            metrics[f"source/{name}/reward"] = fmean(rewards)
    return metrics


def length_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    steps = [step for episode in episodes for step in episode.policy_steps]
    return {
        "prompt_length/mean": _mean(len(step.prompt) for step in steps),
        "response_length/mean": _mean(len(step.response_ids) for step in steps),
        "tokens/flat": sum(len(step.prompt) + len(step.response_ids) for step in steps),
    }


def validation_metrics(episodes: Sequence[Episode], attempts: int) -> dict[str, float]:
    by_source = defaultdict(list)
    for episode in episodes:
        by_source[episode.task.source_name].append(episode)
    metrics: dict[str, float] = {"val-aux/errors": sum(bool(episode.error) for episode in episodes)}
    for source, members in by_source.items():
        metrics |= _accuracy(f"val-core/{source}/acc/mean@{attempts}", members)
        finished = [episode for episode in members if not episode.error]
        others = _own_metrics(finished) | {"reward": fmean(each.reward for each in finished)} if finished else {}
        metrics |= {f"val-aux/{source}/{name}/mean@{attempts}": value for name, value in others.items()}
    return metrics


def task_outcomes(episodes: Sequence[Episode], config: Config, step: int) -> dict[str, TaskOutcome]:
    groups = defaultdict(list)
    for episode in episodes:
        if not episode.error:
            groups[episode.task.id].append(episode)
    return {
        name: TaskOutcome(
            step,
            fmean(each.reward for each in own),
            _accuracy("", own).get(""),
            _no_signal_share(own, config) < 1,
            pstdev(each.reward for each in own),
        )
        for name, own in groups.items()
    }


def _no_signal_share(episodes: Sequence[Episode], config: Config | None) -> float:
    # Imported here, so that measuring an endpoint does not load torch.
    from agent_r1.algorithms.advantages import is_uniform
    from agent_r1.trainer.advantages import has_signal

    if config and config.teacher.model.path:
        return 0.0
    if config and config.algorithm.adv_estimator in ("gigpo", "graphgpo"):
        by_task = groupby(episodes, lambda episode: episode.task.id)
        return fmean(not has_signal(list(group), config.algorithm) for _, group in by_task)
    groups = defaultdict(list)
    for episode in episodes:
        for trajectory in episode.trajectories:
            if any(step.is_trained for step in trajectory.steps):
                groups[episode.task.id, trajectory.compared_as].append(trajectory.total_reward)
    # With one rollout per task, the whole batch is what a rollout is compared with.
    compared = [rewards for rewards in groups.values() if len(rewards) > 1] or [[each[0] for each in groups.values()]]
    return fmean(is_uniform(np.array(rewards)) for rewards in compared) if groups else 1.0


def _own_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """What flows, environments and reward functions reported, each averaged over the episodes that have it."""
    values = defaultdict(list)
    for episode in episodes:
        for name, value in episode.metrics.items():
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items() if name not in ("acc", "score")}
