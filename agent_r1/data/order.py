"""Which tasks an iteration gets. The order follows from the seed, so a resume needs only where it stood."""

import random
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

from agent_r1.config.schema import Config
from agent_r1.data.task_choice import KEPT_OUTCOMES, ORDERS, Chooser, TaskChoice, TaskOutcome
from agent_r1.errors import ConfigError
from agent_r1.trajectory import Task


class TaskOrder:
    """Hands out batches of tasks, each task once per epoch. An epoch's last batch may be smaller than the others."""

    def __init__(self, tasks: Sequence[Task], batch_size: int, seed: int, shuffle: bool) -> None:
        self._tasks = tasks
        self._length = len(tasks)
        self._batch_size = batch_size
        self._seed = seed
        self._shuffle = shuffle
        self.epoch = self.taken = 0
        """Whole epochs done, and tasks taken in this one."""
        self.put_back: list[Task] = []
        """Tasks that were taken before a stop and never trained on. They are handed out first."""
        self.chooser: Chooser | None = None
        """A function that chooses each batch, in place of taking the tasks in turn."""
        self.outcomes: dict[str, list[TaskOutcome]] = {}
        self._iteration, self._choices = 1, 0
        self._order: tuple[int, list[Task]] | None = None

    def take(self, most: int | None = None) -> list[Task]:
        if self.put_back:
            batch = list({task.id: task for task in self.put_back[: most or self._batch_size]}.values())
            for task in batch:
                self.put_back.remove(task)
            return batch
        return self._chosen(self.chooser, most or self._batch_size) if self.chooser else self._in_turn(most)

    def record(self, iteration: int, outcomes: Mapping[str, TaskOutcome]) -> None:
        for name, outcome in outcomes.items():
            self.outcomes[name] = [*self.outcomes.get(name, ()), outcome][-KEPT_OUTCOMES:]
        self._iteration, self._choices = iteration + 1, 0

    def restore(self, iteration: int, stored: Mapping[str, Sequence[Sequence[Any]]]) -> None:
        self.outcomes = {
            name: [TaskOutcome(*each) for each in own] for name, own in stored.items() if name in self._by_id
        }
        self.record(iteration, {})

    @cached_property
    def _by_id(self) -> dict[str, Task]:
        return {task.id: task for task in self._tasks}

    def _chosen(self, chooser: Chooser, count: int) -> list[Task]:
        self._choices += 1
        rng = random.Random(f"{self._seed}/{self._iteration}/{self._choices}")
        tasks, outcomes = MappingProxyType(self._by_id), MappingProxyType(self.outcomes)
        chosen = chooser(
            TaskChoice(tasks, outcomes, count, self._iteration, rng, lambda n: self._in_turn(n) if n > 0 else [])
        )
        names = [getattr(task, "id", None) for task in chosen or ()]
        if not 0 < len(names) <= count or not all(name in tasks for name in names):
            raise ConfigError(f"data.task_order must return from 1 to {count} of its tasks, not {chosen!r:.80}.")
        # Rollouts are grouped by task, so a batch holds each only once.
        return [tasks[str(name)] for name in dict.fromkeys(names)]

    def _in_turn(self, most: int | None) -> list[Task]:
        if self.taken >= self._length:
            self.epoch, self.taken = self.epoch + 1, 0
        batch = self._this_epoch()[self.taken : self.taken + (most or self._batch_size)]
        self.taken += len(batch)
        return batch

    def taken_so_far(self) -> Sequence[Task]:
        return self._tasks if self.epoch else self._this_epoch()[: self.taken]

    def _this_epoch(self) -> list[Task]:
        if self._order is None or self._order[0] != self.epoch:
            self._order = self.epoch, self._arranged()
        return self._order[1]

    def _arranged(self) -> list[Task]:
        return self._shuffled(self._tasks, str(self.epoch))

    def _shuffled(self, tasks: Sequence[Task], label: str) -> list[Task]:
        tasks = list(tasks)
        if self._shuffle:
            random.Random(f"{self._seed}/{label}").shuffle(tasks)
        return tasks

    def go_to(self, epoch: int, taken: int, pending: Sequence[str]) -> None:
        by_id = self._by_id
        self.epoch, self.taken, self.put_back = epoch, taken, [by_id[name] for name in pending if name in by_id]

    def go_to_step(self, step: int, batch_size: int) -> None:
        """Set the position from a step number, for a checkpoint that does not store the position."""
        self.epoch, batches = divmod(step, -(-self._length // batch_size))
        self.taken = batches * batch_size

    def steps_until(self, epochs: int) -> int:
        def batches(tasks: int) -> int:
            return -(-max(tasks, 0) // self._batch_size)

        rest = batches(self._length - self.taken) + (epochs - self.epoch - 1) * batches(self._length)
        return batches(len(self.put_back)) + rest if self.epoch < epochs else 0


class WeightedOrder(TaskOrder):
    """A task order that mixes several sources by weight, evenly interleaved.

    An epoch has as many tasks as all sources together. Each source goes through all its tasks before it repeats one,
    across epochs too.
    """

    def __init__(
        self, tasks: Sequence[Task], batch_size: int, seed: int, shuffle: bool, weights: Mapping[str, float]
    ) -> None:
        super().__init__(tasks, batch_size, seed, shuffle)
        self._own = {name: [task for task in tasks if task.source == name] for name in weights}
        self._shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}

    def take(self, most: int | None = None) -> list[Task]:
        # Rollouts are grouped by task, so a batch holds each only once.
        return list({task.id: task for task in super().take(most)}.values())

    def _arranged(self) -> list[Task]:
        # A source's n-th task is due at the time n / share, which leaves no rounding for epochs to add up.
        start, end = self.epoch * self._length, (self.epoch + 1) * self._length
        slack, due = len(self._shares), []
        for name, share in self._shares.items():
            first, own = max(0, int((start - slack) * share)), self._own[name]
            numbers = range(first, int((end + slack) * share) + 1)
            passes = {n: self._shuffled(own, f"{name}/{n}") for n in {number // len(own) for number in numbers}}
            due += [((n + 0.5) / share, name, passes[n // len(own)][n % len(own)]) for n in numbers]
        earlier = sum(max(0, int((start - slack) * share)) for share in self._shares.values())
        due.sort(key=lambda entry: entry[:2])
        return [task for _, _, task in due[start - earlier : end - earlier]]


def order_of(tasks: Sequence[Task], config: Config) -> TaskOrder:
    settings = tasks, config.data.train_batch_size, config.trainer.seed, config.data.shuffle
    weights = {name: source.weight for name, source in config.task_sources.items()}
    order = WeightedOrder(*settings, weights) if weights else TaskOrder(*settings)
    order.chooser = ORDERS.resolve(config.data.task_order) if config.data.task_order else None
    return order
