"""The training loop: tasks -> episodes -> advantages -> update -> run folder."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from agent_r1.chat.format import ChatFormat
from agent_r1.config.schema import Config
from agent_r1.data.order import TaskOrder
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.errors import RunError, SamplerFailure
from agent_r1.model.backend import Backend
from agent_r1.runs.diagnosis import diagnose
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.rollouts import write_rollouts
from agent_r1.runs.terminal import Terminal, accuracies
from agent_r1.trainer.metrics import rollout_metrics, too_many_failed, validation_metrics
from agent_r1.trainer.stopping import RunInterrupted, StopRequest
from agent_r1.trainer.update import Updater
from agent_r1.trajectory import Episode, Task


class TooManyFailures(RunError):
    pass


@dataclass
class Trainer:
    config: Config
    backend: Backend
    chat: ChatFormat
    order: TaskOrder
    val_tasks: list[Task]
    folder: RunFolder
    terminal: Terminal
    event_loop: asyncio.AbstractEventLoop
    total_steps: int
    step: int
    """The number of iterations that the weights have behind them."""

    def __post_init__(self) -> None:
        self._runner = EpisodeRunner(self.config, self.chat, self.backend.sampler, self.terminal.warn)
        self._updater = Updater(self.config, self.backend.learners, self.total_steps, self.terminal.warn)
        self._stop = StopRequest()
        self._history = self.folder.metrics()

    def evaluate(self) -> None:
        with self._stop.listening(), self.terminal.progress(self.step, self.total_steps):
            self.folder.append("metrics.jsonl", [{"step": self.step, **self._validate()}])

    def fit(self) -> None:
        with self._stop.listening(), self.terminal.progress(self.step, self.total_steps):
            try:
                self._catch_up()
                self.terminal.start_clock()
                while self.step < self.total_steps:
                    self._advance()
                    if self.step < self.total_steps:
                        self._stop.check()
            except (RunInterrupted, TooManyFailures, SamplerFailure):
                if self.step:
                    self._save()
                    self.terminal.say(f"Stopped and saved at step {self.step}. Run the same command again to resume.")
                else:
                    self.terminal.say("Stopped before the first iteration was done, so there is nothing to save.")
                raise

    def _catch_up(self) -> None:
        """The validation that is due before the first iteration: the initial one, or one that a stop cut short."""
        if self.step == 0:
            validated = self._validate() if self.config.trainer.val_before_train else {}
            self.folder.append("metrics.jsonl", [{"step": 0, **validated}])
        elif self._is_due(self.config.trainer.test_freq) and not (self._history and accuracies(self._history[-1])):
            self.folder.amend_metrics(self.step, self._validate())

    def _advance(self) -> None:
        metrics = self._iterate(self.step + 1)
        try:
            if self._is_due(self.config.trainer.test_freq):
                metrics |= self._validate()
        finally:
            self.folder.append("metrics.jsonl", [{"step": self.step, **metrics}])
        if self._is_due(self.config.trainer.save_freq):
            self._save()

    def _is_due(self, frequency: int) -> bool:
        return frequency > 0 and (self.step % frequency == 0 or self.step == self.total_steps)

    def _iterate(self, step: int) -> dict[str, float]:
        started = time.perf_counter()
        episodes = self._roll_out(self.order.batch(step), step, is_validation=False)
        sampled = time.perf_counter()
        self.terminal.phase("updating")
        metrics = rollout_metrics(episodes) | self._updater.update(episodes, step)
        self.step = step
        updated = time.perf_counter()
        write_rollouts(self.folder.path / "rollouts" / f"train_{step:06d}.parquet", episodes, self.chat)
        metrics |= self._take_metrics() | {
            "timing_s/gen": sampled - started,
            "timing_s/update": updated - sampled,
            "timing_s/step": time.perf_counter() - started,
        }
        self.terminal.iteration(step, metrics, episodes)
        self._history.append(metrics)
        self.terminal.findings(step, diagnose(self._history))
        return metrics

    def _take_metrics(self) -> dict[str, float]:
        return self.backend.sync.take_metrics() | self.backend.learners.take_metrics()

    def _validate(self) -> dict[str, float]:
        started = time.perf_counter()
        self.terminal.say(f"validating on {len(self.val_tasks)} tasks", "dim")
        episodes = self._roll_out(self.val_tasks, self.step, is_validation=True)
        self._take_metrics()
        write_rollouts(self.folder.path / "rollouts" / f"val_{self.step:06d}.parquet", episodes, self.chat)
        metrics = validation_metrics(episodes, self.config.actor_rollout_ref.rollout.val_kwargs.n)
        self.terminal.validation(self.step, metrics)
        return metrics | {"timing_s/validation": time.perf_counter() - started}

    def _roll_out(self, tasks: Sequence[Task], step: int, is_validation: bool) -> list[Episode]:
        verb = "validating" if is_validation else "sampling"
        seed = f"{self.config.trainer.seed}/{step}/{verb}"
        _seed_globals(seed)
        self.terminal.phase(verb)
        self.backend.sync.push()
        work = self._runner.run(
            tasks, seed, is_validation, lambda done, total: self.terminal.phase(f"{verb} {done}/{total}")
        )
        try:
            episodes = self._stop.run(self.event_loop, work)
        finally:
            # Also on a stop, whose checkpoint may need the sampler's memory.
            self.backend.sync.release()
        self._account_for_failures(episodes, step)
        return episodes

    def _account_for_failures(self, episodes: list[Episode], step: int) -> None:
        if not (failed := self.folder.record_failures(step, episodes)):
            return
        allowed = self.config.trainer.max_failed_share
        if too_many_failed(episodes, allowed):
            cause = Counter(episode.error for episode in failed).most_common(1)[0][0]
            task = next(episode.task.id for episode in failed if episode.error == cause)
            raise TooManyFailures(
                f"{len(failed)} of {len(episodes)} episodes failed (trainer.max_failed_share is {allowed}). "
                f"The most common cause, as in task {task}:\n  {cause}\n"
                f"Tracebacks are in {self.folder.path / 'errors.jsonl'}. Mend the cause and run the same command again."
            )
        self.terminal.failures(episodes)

    def _save(self) -> None:
        if self.step not in self.folder.checkpoint_steps():
            self.terminal.phase("saving")
            self.folder.save_checkpoint(
                self.step, self.backend.learners.save, self.config.trainer.max_actor_ckpt_to_keep
            )


def _seed_globals(seed: str) -> None:
    """Users' code may draw from the global generators. Seeded per iteration, they need no place in a checkpoint."""
    random.seed(seed)
    np.random.seed(random.getrandbits(32))
    torch.manual_seed(random.getrandbits(32))
