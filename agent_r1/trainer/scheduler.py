"""Rollout schedulers: whether rollouts and updates take turns or overlap."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

from agent_r1.backends.protocols.sampler import Sampler
from agent_r1.backends.remote_sampler import RemoteSampler
from agent_r1.config.task_sources import by_source
from agent_r1.episodes.asynchronous import Lookahead, VersionedSampler
from agent_r1.episodes.mistakes import advice, by_cause
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.errors import RunError
from agent_r1.processes.seeding import seed_globals
from agent_r1.registry import load_object
from agent_r1.runs.reward_scales import RewardScaleLog
from agent_r1.trainer.metrics import too_many_failed
from agent_r1.trainer.run import Run
from agent_r1.trajectory import Episode, Task

T = TypeVar("T")
Collect = Callable[[Sequence[Task]], list[Episode]]


class TooManyFailures(RunError):
    pass


class SynchronousScheduler:
    """A scheduler whose rollouts end before the update begins."""

    def __init__(self, run: Run, sampler: Sampler | None = None) -> None:
        self._run = run
        self._scale_log = RewardScaleLog(run.folder, run.terminal.warn)
        self._runner = self._runner_with(sampler or run.backend.sampler)

    @property
    def pending(self) -> list[Task]:
        """The tasks that were taken from the task order, and not yet given to an iteration."""
        return []

    @contextmanager
    def synced(self, version: int) -> Iterator[None]:
        """Keep the sampler ready, with the weights after `version` iterations, for the length of the block."""
        self._run.backend.sync.push(version)
        try:
            yield
        finally:
            # Also on a stop, whose checkpoint may need the sampler's memory.
            self._run.backend.sync.release()

    def sampling(self, step: int) -> Collect:
        return self._collector(self._runner, step, "sampling")

    def demonstrating(self, step: int) -> Collect:
        return self._collector(self._scripted_runner, step, "demonstrating")

    def validating(self, step: int) -> Collect:
        return self._collector(self._runner, step, "validating")

    def alongside(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run the learners' work, while any episodes in flight continue."""
        return work(*arguments)

    def close(self) -> None:
        pass

    def _runner_with(self, sampler: Sampler, scripted: Callable[..., Any] | None = None) -> EpisodeRunner:
        run, scales = self._run, self._scale_log.scales
        return EpisodeRunner(run.config, run.chat, sampler, run.terminal.warn, scripted, run.scorers, scales)

    @cached_property
    def _scripted_runner(self) -> EpisodeRunner:
        named = {name: own.data.demonstrator for name, own in by_source(self._run.config).items()}
        policies = {name: load_object(reference) for name, reference in named.items() if reference}
        return self._runner_with(self._run.backend.sampler, lambda task, recipe: policies[task.source](task, recipe))

    def _collector(self, runner: EpisodeRunner, step: int, phase: str) -> Collect:
        run = self._run
        seed, validating = f"{run.config.trainer.seed}/{step}/{phase}", phase == "validating"
        # Seeded for each iteration, they need no place in a checkpoint.
        seed_globals(seed)
        run.terminal.phase(phase)

        def collect(tasks: Sequence[Task]) -> list[Episode]:
            work = runner.run(
                tasks, seed, validating, lambda done, total: run.terminal.phase(f"{phase} {done}/{total}")
            )
            return self._account_for(run.stop.run(run.event_loop, work), step, validating)

        return collect

    def _account_for(self, episodes: list[Episode], step: int, validating: bool) -> list[Episode]:
        if isinstance(self._run.backend.sampler, RemoteSampler):
            # Its failure is no episode's fault.
            self._run.backend.sampler.raise_any_failure()
        failed, allowed = (
            self._run.folder.record_failures(step, episodes, validating),
            self._run.config.trainer.max_failed_share,
        )
        if failed and too_many_failed(episodes, allowed):
            first = by_cause(failed)[0][0]
            raise TooManyFailures(
                f"{len(failed)} of {len(episodes)} episodes failed (trainer.max_failed_share is {allowed}). "
                f"The most common cause, as in task {first.task.id}:\n  {first.error}{advice(first)}\n"
                f"Tracebacks are in {self._run.folder.path / 'errors.jsonl'}. "
                "Fix the cause and run the same command again."
            )
        self._run.terminal.failures(episodes)
        self._scale_log.record(step)
        return episodes


class AsynchronousScheduler(SynchronousScheduler):
    """A scheduler that rolls out the coming batches while the current one trains.

    The event loop keeps running while the learners work, or episodes would time out.
    """

    def __init__(self, run: Run) -> None:
        self._sampler = VersionedSampler(run.backend.sampler, run.backend.sync)
        super().__init__(run, self._sampler)
        trainer = run.config.trainer
        self._ahead = Lookahead(
            self._runner, run.order, trainer.max_staleness, run.total_steps, trainer.seed, run.first_step
        )

    @property
    def pending(self) -> list[Task]:
        return self._ahead.pending

    @contextmanager
    def synced(self, version: int) -> Iterator[None]:
        self._run.stop.run(self._run.event_loop, self._sampler.bring_to(version))
        yield

    def finished_batch(self, step: int) -> list[Episode]:
        self._run.terminal.phase("sampling")
        episodes = self._run.stop.run(self._run.event_loop, self._ahead.batch(step))
        self._scale_log.scales.settle(episodes, is_validation=False)
        return self._account_for(episodes, step, False)

    def alongside(self, work: Callable[..., T], *arguments: Any) -> T:
        loop = self._run.event_loop
        return loop.run_until_complete(loop.run_in_executor(None, work, *arguments))

    def close(self) -> None:
        self._run.event_loop.run_until_complete(self._ahead.close())


def scheduler_of(run: Run) -> SynchronousScheduler:
    return AsynchronousScheduler(run) if run.config.trainer.max_staleness else SynchronousScheduler(run)
