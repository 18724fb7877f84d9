"""What an evaluation reports. Every attempt counts, and one that failed is not correct."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

from agent_r1.trajectory import Episode

Z_95 = NormalDist().inv_cdf(0.975)
NO_ACCURACY = (
    "Rewards that are not on a scale from 0 to 1 give no accuracy. For one, return `is_correct` beside the score."
)


@dataclass(frozen=True)
class Report:
    tasks: int
    episodes: int
    errors: int
    accuracy: float | None
    """The mean over tasks of the share of correct attempts. None where no episode has a verdict."""
    interval: tuple[float, float] | None
    pass_at: dict[int, float]
    mean_reward: float | None = None
    """The mean reward of the episodes that did not fail."""
    tasks_without_verdict: int = 0

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "Report":
        outcomes = defaultdict(list)
        for episode in episodes:
            if episode.is_correct is not None:
                outcomes[episode.task.id].append(episode.is_correct)
        tasks, task_count = list(outcomes.values()), len({episode.task.id for episode in episodes})
        rewards = [episode.reward for episode in episodes if not episode.error]
        counts = task_count, len(episodes), len(episodes) - len(rewards)
        mean_reward = fmean(rewards) if rewards else None
        if not tasks:
            return cls(*counts, None, None, {}, mean_reward, task_count)
        accuracy, most = fmean(map(fmean, tasks)), max(map(len, tasks))
        sizes = sorted({most, *(2**power for power in range(most.bit_length()))})
        pass_at = {k: fmean(_passes(attempts, k) for attempts in tasks if len(attempts) >= k) for k in sizes}
        return cls(*counts, accuracy, wilson(accuracy, len(tasks)), pass_at, mean_reward, task_count - len(tasks))

    def __str__(self) -> str:
        errors = f"Errors: {self.errors} of {self.episodes} episodes"
        if self.accuracy is None or self.interval is None:
            reward = "No reward" if self.mean_reward is None else f"Mean reward {self.mean_reward:.3f}"
            return f"{reward} on {self.tasks} tasks\n{NO_ACCURACY}\n{errors}"
        low, high = self.interval
        judged = f"{self.tasks - self.tasks_without_verdict} of " if self.tasks_without_verdict else ""
        return (
            f"Accuracy {self.accuracy:.1%} on {judged}{self.tasks} tasks (95% interval {low:.1%} to {high:.1%})\n"
            + "  ".join(f"pass@{k} {share:.1%}" for k, share in self.pass_at.items())
            + f"\n{errors}"
            + (", which count as not correct" if self.errors else "")
        )


def _passes(attempts: list[bool], k: int) -> float:
    """The chance that k of these attempts, drawn without replacement, hold a correct one."""
    return 1 - math.comb(len(attempts) - sum(attempts), k) / math.comb(len(attempts), k)


def wilson(share: float, tasks: int) -> tuple[float, float]:
    # By tasks and not episodes, since attempts at one task are not independent.
    weight = Z_95**2 / tasks
    spread = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max(0.0, (share + weight / 2 - spread) / (1 + weight)), min(
        1.0, (share + weight / 2 + spread) / (1 + weight)
    )
