"""Which tasks an iteration gets. The order follows from the seed, so a resume needs only the number taken so far."""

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
        self.epoch = self.taken = 0
        """Whole epochs done, and tasks taken in this one."""
        self.put_back: list[Task] = []
        """Taken before a stop and never trained on. They come first."""
        self._order: tuple[int, list[Task]] | None = None

    def take(self, most: int | None = None) -> list[Task]:
        if self.put_back:
            batch = list({task.id: task for task in self.put_back[: most or self._batch_size]}.values())
            for task in batch:
                self.put_back.remove(task)
            return batch
        if self.taken >= len(self._tasks):
            self.epoch, self.taken = self.epoch + 1, 0
        batch = self._this_epoch()[self.taken : self.taken + (most or self._batch_size)]
        self.taken += len(batch)
        return batch

    def taken_so_far(self) -> Sequence[Task]:
        return self._tasks if self.epoch else self._this_epoch()[: self.taken]

    def _this_epoch(self) -> list[Task]:
        if self._order is None or self._order[0] != self.epoch:
            self._order = self.epoch, list(self._tasks)
            if self._shuffle:
                random.Random(f"{self._seed}/{self.epoch}").shuffle(self._order[1])
        return self._order[1]

    def go_to(self, epoch: int, taken: int, pending: Sequence[str]) -> None:
        by_id = {task.id: task for task in self._tasks}
        self.epoch, self.taken, self.put_back = epoch, taken, [by_id[name] for name in pending if name in by_id]

    def go_to_step(self, step: int, batch_size: int) -> None:
        """For a checkpoint that does not say where the order stood."""
        self.epoch, batches = divmod(step, -(-len(self._tasks) // batch_size))
        self.taken = batches * batch_size

    def steps_until(self, epochs: int) -> int:
        def batches(tasks: int) -> int:
            return -(-max(tasks, 0) // self._batch_size)

        rest = batches(len(self._tasks) - self.taken) + (epochs - self.epoch - 1) * batches(len(self._tasks))
        return batches(len(self.put_back)) + rest if self.epoch < epochs else 0
