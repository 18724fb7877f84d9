"""How playing and learning share the time: in turn, or at once."""

import asyncio
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from agent_r1.backends.protocols.backend import Backend
from agent_r1.backends.protocols.sampler import Sampler
from agent_r1.backends.remote_sampler import RemoteSampler
from agent_r1.chat.format import ChatFormat
from agent_r1.config.schema import Config
from agent_r1.config.task_sources import by_source
from agent_r1.data.order import TaskOrder
from agent_r1.episodes.asynchronous import Lookahead, VersionedSampler, staleness
from agent_r1.episodes.mistakes import advice, by_cause
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.episodes.scoring import Scorers
from agent_r1.errors import RunError
from agent_r1.registry import load_object
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.reward_scales import RewardScaleLog
from agent_r1.runs.terminal import Terminal
from agent_r1.trainer.batch_sources import Batch, EpisodeSource, Play
from agent_r1.trainer.metrics import rollout_metrics, too_many_failed
from agent_r1.trainer.stopping import StopRequest
from agent_r1.trajectory import Episode, Task

T = TypeVar("T")


class TooManyFailures(RunError):
    pass


@dataclass
class SynchronousScheduler:
    config: Config
    backend: Backend
    chat: ChatFormat
    folder: RunFolder
    terminal: Terminal
    event_loop: asyncio.AbstractEventLoop
    stop: StopRequest
    scorers: Scorers

    def __post_init__(self) -> None:
        self._runner = self._runner_with(self.backend.sampler)

    @cached_property
    def _scale_log(self) -> RewardScaleLog:
        return RewardScaleLog(self.folder, self.terminal.warn)

    def _runner_with(self, sampler: Sampler, demonstrator: Callable[..., Any] | None = None) -> EpisodeRunner:
        scales = self._scale_log.scales
        return EpisodeRunner(self.config, self.chat, sampler, self.terminal.warn, demonstrator, self.scorers, scales)

    @property
    def pending(self) -> list[Task]:
        """Tasks that have left the order, and that no iteration has had."""
        return []

    def next_batch(self, source: EpisodeSource, step: int) -> Batch:
        if self.config.imitates:
            return source.next_batch(self._player(self._scripted_runner, step, "demonstrating"))
        with self._sampling(step - 1):
            return source.next_batch(self._player(self._runner, step, "sampling"))

    def validate(self, tasks: Sequence[Task], step: int) -> list[Episode]:
        with self._sampling(step):
            return self._player(self._runner, step, "validating")(tasks)

    def meanwhile(self, work: Callable[[], T]) -> T:
        """For the learners' work, during which any episodes that are under way go on."""
        return work()

    def close(self) -> None:
        pass

    @contextmanager
    def _sampling(self, version: int) -> Iterator[None]:
        self.backend.sync.push()
        try:
            yield
        finally:
            # Also on a stop, whose checkpoint may need the sampler's memory.
            self.backend.sync.release()

    def _player(self, runner: EpisodeRunner, step: int, verb: str) -> Play:
        seed, validating = f"{self.config.trainer.seed}/{step}/{verb}", verb == "validating"
        _seed_globals(seed)
        self.terminal.phase(verb)

        def play(tasks: Sequence[Task]) -> list[Episode]:
            work = runner.run(
                tasks, seed, validating, lambda done, total: self.terminal.phase(f"{verb} {done}/{total}")
            )
            return self._accounted_for(self.stop.run(self.event_loop, work), step, validating)

        return play

    @cached_property
    def _scripted_runner(self) -> EpisodeRunner:
        named = {name: own.data.demonstrator for name, own in by_source(self.config).items()}
        players = {name: load_object(reference) for name, reference in named.items() if reference}
        return self._runner_with(self.backend.sampler, lambda task, recipe: players[task.source](task, recipe))

    def _accounted_for(self, episodes: list[Episode], step: int, validating: bool) -> list[Episode]:
        if isinstance(self.backend.sampler, RemoteSampler):
            # Its failure is no episode's fault.
            self.backend.sampler.raise_any_failure()
        failed, allowed = self.folder.record_failures(step, episodes, validating), self.config.trainer.max_failed_share
        if failed and too_many_failed(episodes, allowed):
            first = by_cause(failed)[0][0]
            raise TooManyFailures(
                f"{len(failed)} of {len(episodes)} episodes failed (trainer.max_failed_share is {allowed}). "
                f"The most common cause, as in task {first.task.id}:\n  {first.error}{advice(first)}\n"
                f"Tracebacks are in {self.folder.path / 'errors.jsonl'}. Mend the cause and run the same command again."
            )
        self.terminal.failures(episodes)
        self._scale_log.record(step)
        return episodes


@dataclass
class AsynchronousScheduler(SynchronousScheduler):
    """The event loop never stands still for the learners, or episodes would run into their time-outs."""

    order: TaskOrder
    first_step: int
    total_steps: int

    def __post_init__(self) -> None:
        config = self.config
        self._sampler = VersionedSampler(self.backend.sampler, self.backend.sync)
        self._runner = self._runner_with(self._sampler)
        sizes = config.trainer.max_staleness, self.total_steps
        self._ahead = Lookahead(self._runner, self.order, *sizes, config.trainer.seed, self.first_step)

    @property
    def pending(self) -> list[Task]:
        return self._ahead.pending

    def next_batch(self, source: EpisodeSource, step: int) -> Batch:
        self.terminal.phase("sampling")
        with self._sampling(step - 1):
            episodes = self.stop.run(self.event_loop, self._ahead.batch(step))
        self._scale_log.scales.settle(episodes, is_validation=False)
        self._accounted_for(episodes, step, False)
        return Batch(episodes, episodes, rollout_metrics(episodes, self.config) | staleness(episodes, step - 1))

    def meanwhile(self, work: Callable[[], T]) -> T:
        done = self.event_loop.run_in_executor(None, work)
        return self.event_loop.run_until_complete(done)

    def close(self) -> None:
        self.event_loop.run_until_complete(self._ahead.close())

    @contextmanager
    def _sampling(self, version: int) -> Iterator[None]:
        self.stop.run(self.event_loop, self._sampler.bring_to(version))
        yield


def _seed_globals(seed: str) -> None:
    """Users' code may draw from the global generators. Seeded per iteration, they need no place in a checkpoint."""
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    torch.manual_seed(random.getrandbits(32))
