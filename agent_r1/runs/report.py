"""What an evaluation reports. Every attempt counts, and one that failed is not correct."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

from agent_r1.trajectory import Episode

Z_95 = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Report:
    tasks: int
    episodes: int
    errors: int
    accuracy: float
    """The mean over tasks of the share of correct attempts."""
    interval: tuple[float, float]
    pass_at: dict[int, float]

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "Report":
        outcomes = defaultdict(list)
        for episode in episodes:
            outcomes[episode.task.id].append(episode.is_correct)
        tasks = list(outcomes.values())
        accuracy, most = fmean(map(fmean, tasks)), max(map(len, tasks))
        sizes = sorted({most, *(2**power for power in range(most.bit_length()))})
        pass_at = {k: fmean(_passes(attempts, k) for attempts in tasks if len(attempts) >= k) for k in sizes}
        errors = sum(bool(episode.error) for episode in episodes)
        return cls(len(tasks), len(episodes), errors, accuracy, _wilson(accuracy, len(tasks)), pass_at)

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"Accuracy {self.accuracy:.1%} on {self.tasks} tasks (95% interval {low:.1%} to {high:.1%})\n"
            + "  ".join(f"pass@{k} {share:.1%}" for k, share in self.pass_at.items())
            + f"\nErrors: {self.errors} of {self.episodes} episodes"
            + (", which count as not correct" if self.errors else "")
        )


def _passes(attempts: list[bool], k: int) -> float:
    """The chance that k of these attempts, drawn without replacement, hold a correct one."""
    return 1 - math.comb(len(attempts) - sum(attempts), k) / math.comb(len(attempts), k)


def _wilson(share: float, tasks: int) -> tuple[float, float]:
    # By tasks and not episodes, since attempts at one task are not independent.
    weight = Z_95**2 / tasks
    spread = math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return max(0.0, (share + weight / 2 - spread) / (1 + weight)), min(
        1.0, (share + weight / 2 + spread) / (1 + weight)
    )
