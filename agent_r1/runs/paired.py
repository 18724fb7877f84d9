"""Whether two sets of scores on the same tasks differ by more than noise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from agent_r1.runs.results import Scores

LEVEL = 0.05
RESAMPLES = 10_000
ROUNDING = 1e-9


@dataclass(frozen=True)
class Difference:
    """A second result less a first, task by task."""

    mean: float
    gained: int
    """The number of tasks on which the second does better."""
    lost: int
    p: float
    """The two-sided p: exact with one attempt at each task, and otherwise from resampling the tasks."""
    interval: tuple[float, float] | None
    """The mean's 95% interval, where tasks were resampled."""
    in_reward: bool = False
    """Whether it compares rewards in place of accuracies, since neither result has a correct attempt."""

    @property
    def is_within_noise(self) -> bool:
        return self.p >= LEVEL

    def __str__(self) -> str:
        p = "p < 0.001" if self.p < 0.0005 else f"p = {self.p:.3f}"
        spread = f", by {self.mean:+.3f} ({self.interval[0]:+.3f} to {self.interval[1]:+.3f})" if self.interval else ""
        verdict = "within noise" if self.is_within_noise else f"a real {'gain' if self.mean > 0 else 'loss'}"
        return "in reward, " * self.in_reward + f"{self.gained} gained and {self.lost} lost{spread}, {p}: {verdict}"


def difference(first: Scores, second: Scores) -> Difference | None:
    """None unless both have the same tasks and the same kind of score."""
    if first.has_accuracy != second.has_accuracy or (pairs := _pairs(first, second)) is None:
        return None
    if not len(gaps := _gaps(first.values(), second.values(), pairs)):
        return None
    in_reward = False
    # Two accuracies of 0 would call any change in partial credit noise.
    if first.has_accuracy and first.mean == second.mean == 0:
        reward_gaps = _gaps(first.mean_rewards(), second.mean_rewards(), pairs)
        if np.any(np.abs(reward_gaps) > ROUNDING):
            gaps, in_reward = reward_gaps, True
    gained, lost = int((gaps > ROUNDING).sum()), int((gaps < -ROUNDING).sum())
    if first.is_binary and second.is_binary and not in_reward:
        return Difference(float(gaps.mean()), gained, lost, exact_p(gained, lost), None)
    rng = np.random.default_rng(0)
    means = np.concatenate([gaps[rng.integers(len(gaps), size=shape)].mean(1) for shape in _shapes(len(gaps))])
    # If the two were alike, each task's gap would as well have the other sign.
    flipped = np.concatenate([(gaps * rng.choice([-1, 1], shape)).mean(1) for shape in _shapes(len(gaps))])
    p = (1 + int((np.abs(flipped) >= abs(gaps.mean()) - ROUNDING).sum())) / (1 + RESAMPLES)
    low, high = np.quantile(means, [LEVEL / 2, 1 - LEVEL / 2])
    return Difference(float(gaps.mean()), gained, lost, p, (float(low), float(high)), in_reward)


def _gaps(before: dict[str, float], after: dict[str, float], pairs: list[tuple[str, str]]) -> np.ndarray:
    return np.array([after[b] - before[a] for a, b in pairs if a in before and b in after])


def exact_p(gained: int, lost: int) -> float:
    """McNemar's exact test: the chance of so uneven a split, if each task that changed could as well go either way."""
    changed, ways, tail = gained + lost, 1, 0
    for fewer in range(min(gained, lost) + 1):
        tail, ways = tail + ways, ways * (changed - fewer) // (fewer + 1)
    return min(1.0, 2 * tail / 2**changed)


def _shapes(tasks: int) -> Iterator[tuple[int, int]]:
    rows = math.ceil(2**22 / tasks)
    return ((min(rows, RESAMPLES - start), tasks) for start in range(0, RESAMPLES, rows))


def _pairs(first: Scores, second: Scores) -> list[tuple[str, str]] | None:
    """The ids of each task on both sides. An id is only a file's name and a row's place, so the keys decide."""
    sides = [sorted((each.key or "", name) for name, each in side.tasks.items()) for side in (first, second)]
    if len({len(key) for side in sides for key, _ in side}) == 1 and sides[0][0][0]:
        is_same = [key for key, _ in sides[0]] == [key for key, _ in sides[1]]
        return [(a, b) for (_, a), (_, b) in zip(*sides, strict=True)] if is_same else None
    # A folder of format version 1 has other keys, or none.
    ours, theirs = first.first_prompts(), second.first_prompts()
    is_same = first.tasks.keys() == second.tasks.keys() and all(
        theirs.get(name, own) == own for name, own in ours.items()
    )
    return [(name, name) for name in first.tasks] if is_same else None


def verdicts(before: dict[str, Scores], after: dict[str, Scores]) -> dict[str, str]:
    """For each source a sentence with its counts and interval, and with the change since `before`."""
    sentences = {}
    for source, scores in after.items():
        earlier = matching(before, after, source)
        change = earlier and difference(earlier, scores)
        interval = " (95% interval {:.1%} to {:.1%})".format(*scores.interval) if scores.interval else ""
        sentences[source] = f"{scores.counts}{interval}" + (f"; {change}." if change else ".")
    return sentences


def matching(others: dict[str, Scores], own: dict[str, Scores], source: str) -> Scores | None:
    """The other side's scores of a source. A lone source may have another name there."""
    return next(iter(others.values())) if len(others) == len(own) == 1 else others.get(source)
