"""Which tasks an iteration gets. It depends only on the seed and the step, so resuming needs no saved state."""

import random
from collections.abc import Sequence

from agent_r1.trajectory import Task


class TaskOrder:
    """Each epoch visits every task once. Its last batch may be smaller than the others."""

    def __init__(self, tasks: Sequence[Task], batch_size: int, seed: int, shuffle: bool) -> None:
        self._tasks = tasks
        self._batch_size = batch_size
        self._seed = seed
        self._shuffle = shuffle
        self.steps_per_epoch = -(-len(tasks) // batch_size)
        self._epoch = -1
        self._order: list[Task] = []

    def batch(self, step: int) -> list[Task]:
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, list(self._tasks)
            if self._shuffle:
                random.Random(f"{self._seed}/{epoch}").shuffle(self._order)
        return self._order[index * self._batch_size : (index + 1) * self._batch_size]
