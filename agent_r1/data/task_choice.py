"""Choosing an iteration's tasks by how their earlier rollouts went."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from agent_r1.registry import Registry
from agent_r1.trajectory import Task

KEPT_OUTCOMES = 4
REST_ITERATIONS = 3
"""The iterations for which a task rests before it comes again, so that no few tasks fill every batch."""


class TaskOutcome(NamedTuple):
    """How one group of a task's rollouts went."""

    iteration: int
    reward: float
    """The mean reward."""
    accuracy: float | None
    has_signal: bool
    """Whether its rollouts differed, so that it taught something."""
    spread: float = 0.0
    """The standard deviation of the rewards."""


@dataclass(frozen=True)
class TaskChoice:
    """What a task order is given. An order that uses nothing else gives the same tasks after a resume."""

    tasks: Mapping[str, Task]
    """All training tasks, by their ids."""
    outcomes: Mapping[str, Sequence[TaskOutcome]]
    """The last four outcomes of each task that has had a turn, the latest last."""
    count: int
    """The most tasks to choose."""
    iteration: int
    rng: random.Random
    next_in_turn: Callable[[int], list[Task]]
    """Takes up to so many tasks from the usual order, in which every task comes once per epoch."""


Chooser = Callable[[TaskChoice], Sequence[Task]]
ORDERS: Registry[Chooser] = Registry("task order")


@ORDERS.register("signal")
def by_signal(choice: TaskChoice) -> list[Task]:
    """Fill up to half of a batch with the tasks whose last group had signal, the longest waiting first."""
    spreads = [each.spread for own in choice.outcomes.values() for each in own if each.has_signal]
    # Rollouts that differed only a little, as in a reward for the format, seldom differ again.
    least, rested = median(spreads or [0]) / 2, choice.iteration - REST_ITERATIONS
    latest = {name: outcomes[-1] for name, outcomes in choice.outcomes.items()}
    promising = [
        name for name, last in latest.items() if last.has_signal and last.spread >= least and last.iteration < rested
    ]
    choice.rng.shuffle(promising)
    again = sorted(promising, key=lambda name: latest[name].iteration)[: choice.count // 2]
    return [*choice.next_in_turn(choice.count - len(again)), *(choice.tasks[name] for name in again)]
