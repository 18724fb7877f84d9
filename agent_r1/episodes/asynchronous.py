"""Asynchronous rollouts: the coming batches are collected while this one trains."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import fmean, median

from agent_r1.backends.protocols.backend import WeightSync
from agent_r1.backends.protocols.sampler import Sample, Sampler, SamplingParams
from agent_r1.data.order import TaskOrder
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.model_input import ModelInput
from agent_r1.trajectory import Episode, Task

STRAGGLER_FACTOR = 3
LEAST_PATIENCE_SECONDS = 0.5
POLL_SECONDS = 0.05


class VersionedSampler:
    """A sampler that syncs weights only between requests, and tags each reply with its weights' version."""

    def __init__(self, sampler: Sampler, sync: WeightSync) -> None:
        self._sampler = sampler
        self._sync = sync
        self._version: int | None = None
        self._running = 0
        self._open, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()

    @property
    def cache_tokens(self) -> int:
        return self._sampler.cache_tokens

    async def sample(self, prompt: ModelInput, params: SamplingParams) -> Sample:
        while not self._open.is_set():
            await self._open.wait()
        self._running += 1
        self._idle.clear()
        try:
            return replace(await self._sampler.sample(prompt, params), weights_version=self._version)
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    async def bring_to(self, version: int) -> None:
        if version == self._version:
            return
        self._open.clear()
        await self._idle.wait()
        # A withdrawn request may have left the local sampler a last step to take.
        await getattr(self._sampler, "drain", self._idle.wait)()
        if self._version is not None:
            await uninterrupted(self._sync.release)
        await uninterrupted(lambda: self._sync.push(version))
        self._version = version
        self._open.set()


async def uninterrupted(work: Callable[[], object]) -> None:
    """Run `work` on a thread, so that episodes continue. A cancellation waits for it to finish."""
    done = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        await asyncio.shield(done)
    except asyncio.CancelledError:
        await done
        raise


@dataclass(eq=False)
class _Group:
    task: Task
    due: int
    """The iteration that is to train on it."""
    started: float = field(default_factory=time.monotonic)
    episodes: list[Episode] = field(default_factory=list)
    seconds: float | None = None
    """How long the group took, or None until all its episodes have ended."""


@dataclass
class Lookahead:
    """Rolls out up to `depth` batches ahead. A straggler's group moves to the first iteration after it ends."""

    runner: EpisodeRunner
    order: TaskOrder
    depth: int
    total_steps: int
    seed: int
    started_until: int
    """The last iteration whose batch has been started."""
    _groups: list[_Group] = field(default_factory=list)
    _runs: set[asyncio.Task[list[Episode]]] = field(default_factory=set)
    _changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def pending(self) -> list[Task]:
        """The tasks that were taken from the task order, and not yet given to an iteration."""
        return [group.task for group in self._groups]

    async def batch(self, step: int) -> list[Episode]:
        while self.started_until < min(step + self.depth, self.total_steps):
            self.started_until += 1
            self._start(self.order.take(), self.started_until)
        due = [group for group in self._groups if group.due <= step]
        while not self._is_ready(due, step):
            self._changed.clear()
            await _at_most(POLL_SECONDS, self._changed.wait())
            for run in [run for run in self._runs if run.done()]:
                self._runs.remove(run)
                run.result()
        # Rollouts are compared by their task's id, so a task that a new epoch has brought again waits.
        chosen = {group.task.id: group for group in reversed(due) if group.seconds is not None}
        taken = [group for group in due if chosen.get(group.task.id) is group]
        self._groups = [group for group in self._groups if group not in taken]
        return [episode for group in taken for episode in group.episodes]

    def _start(self, tasks: Sequence[Task], due: int) -> None:
        groups = {task.id: _Group(task, due) for task in tasks}
        self._groups += groups.values()

        def collect(episodes: list[Episode]) -> None:
            group = groups[episodes[0].task.id]
            group.episodes, group.seconds = episodes, time.monotonic() - group.started
            self._changed.set()

        self._runs.add(asyncio.create_task(self.runner.run(tasks, f"{self.seed}/{due}/sampling", on_group=collect)))

    def _is_ready(self, due: list[_Group], step: int) -> bool:
        if step == self.total_steps:
            return all(group.seconds is not None for group in due)
        own = [group for group in due if group.due == step]
        finished = [group.seconds for group in own if group.seconds is not None]
        if len(finished) == len(own):
            return True
        if 2 * len(finished) < len(own):
            return False
        return time.monotonic() - own[0].started > max(LEAST_PATIENCE_SECONDS, STRAGGLER_FACTOR * median(finished))

    async def close(self) -> None:
        for run in self._runs:
            run.cancel()
        await asyncio.gather(*self._runs, return_exceptions=True)


def staleness(episodes: Sequence[Episode], version: int) -> dict[str, float]:
    """Metrics of how many iterations behind the learner's weights the steps were sampled."""
    versions = (step.weights_version for episode in episodes for step in episode.steps)
    behind = [version - each for each in versions if each is not None] or [0]
    return {"rollout/staleness": fmean(behind), "rollout/staleness_max": max(behind)}


async def _at_most(seconds: float, waiting: Awaitable[object]) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(waiting, seconds)
