"""The training loop: tasks -> episodes -> advantages -> update -> run folder."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from agent_r1.backends.protocols.backend import Backend
from agent_r1.backends.protocols.learner import Learner
from agent_r1.chat.format import ChatFormat
from agent_r1.config.schema import Config
from agent_r1.config.task_sources import by_source
from agent_r1.data.demonstrations import is_playable
from agent_r1.data.identity import task_key
from agent_r1.data.order import TaskOrder
from agent_r1.episodes.agent_checks import cannot_be_scored
from agent_r1.episodes.scoring import Scorers
from agent_r1.errors import RunError
from agent_r1.runs.diagnosis import Diagnosis
from agent_r1.runs.folder import Progress, RunFolder
from agent_r1.runs.rollouts import write_rollouts
from agent_r1.runs.seen_tasks import write_trained
from agent_r1.runs.terminal import Terminal
from agent_r1.trainer.advantages import teacher_gaps, training_steps
from agent_r1.trainer.batch_sources import Demonstrations, EpisodeSource, Rollouts
from agent_r1.trainer.metrics import validation_metrics
from agent_r1.trainer.scheduler import AsynchronousScheduler, SynchronousScheduler
from agent_r1.trainer.stopping import StopRequest
from agent_r1.trainer.update import Updater
from agent_r1.trajectory import Episode, Task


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
    trained: set[str]
    """The keys of the tasks that they have seen."""
    scorers: Scorers
    teacher: Learner | None = None

    def __post_init__(self) -> None:
        config, warn = self.config, self.terminal.warn
        self._demonstrations = Demonstrations(config, self.order, self.chat)
        self._source: EpisodeSource = self._demonstrations if config.imitates else Rollouts(config, self.order)
        self._updater = Updater(config, self.backend.learners, self.total_steps, warn, self.teacher)
        self._stop = StopRequest()
        parts = config, self.backend, self.chat, self.folder, self.terminal, self.event_loop, self._stop, self.scorers
        overlaps = config.trainer.max_staleness > 0
        self._playing = (
            AsynchronousScheduler(*parts, self.order, self.step, self.total_steps)
            if overlaps
            else SynchronousScheduler(*parts)
        )
        self._diagnosis = Diagnosis(self.folder.metrics())
        self._progress = self._progress_now()
        self._saved_at = time.monotonic()

    def evaluate(self) -> None:
        with self._stop.listening(), self.terminal.progress(self.step, self.total_steps):
            self.folder.append("metrics.jsonl", [{"step": self.step, **self._validate()}])

    def fit(self, on_iteration: Callable[[dict[str, float]], object]) -> None:
        with self._stop.listening(), self.terminal.progress(self.step, self.total_steps):
            try:
                self._catch_up()
                self.terminal.start_clock()
                while self.step < self.total_steps:
                    on_iteration(self._advance())
                    if self.step < self.total_steps:
                        self._stop.check()
            except BaseException:
                self._playing.close()
                self._save_what_is_whole()
                raise
            self._playing.close()

    def _save_what_is_whole(self) -> None:
        if not self.step:
            return self.terminal.say("Stopped before the first iteration was done, so there is nothing to save.")
        try:
            if self._updater.is_half_done:
                raise RunError("the weights are half-way through an iteration")
            self._save()
        except Exception as error:
            kept = max(self.folder.checkpoint_steps(), default=0)
            self.terminal.warn(f"Step {self.step} was not saved: {error}\nThe same command resumes from step {kept}.")
        else:
            self.terminal.say(f"Stopped and saved at step {self.step}. Run the same command again to resume.")

    def _catch_up(self) -> None:
        """The validation that is due before the first iteration: the initial one, or one that a stop cut short."""
        if self.step == 0:
            validated = self._validate() if self.config.trainer.val_before_train else {}
            self.folder.append("metrics.jsonl", [{"step": 0, **validated}])
        elif self._is_due(self.config.trainer.test_freq) and not self.folder.ends_in_validation(self.step):
            self.folder.amend_metrics(self.step, self._validate())

    def _advance(self) -> dict[str, float]:
        metrics = self._iterate(self.step + 1)
        try:
            if validated := self._is_due(self.config.trainer.test_freq):
                metrics |= self._validate()
        finally:
            self.folder.append("metrics.jsonl", [{"step": self.step, **metrics}])
        settings = self.config.trainer
        is_best = validated and self.folder.best_step(settings.best_metric, self.step) == self.step
        is_late = settings.save_minutes and time.monotonic() - self._saved_at > 60 * settings.save_minutes
        if self._is_due(settings.save_freq) or (settings.save_freq > 0 and (is_best or is_late)):
            self._save()
        return {"step": self.step, **metrics}

    def _is_due(self, frequency: int) -> bool:
        return frequency > 0 and (self.step % frequency == 0 or self.step == self.total_steps)

    def _iterate(self, step: int) -> dict[str, float]:
        started = time.perf_counter()
        batch = self._playing.next_batch(self._source, step)
        sampled = time.perf_counter()
        self.terminal.phase("updating")
        metrics = batch.metrics | self._playing.meanwhile(lambda: self._updater.update(batch.trained, step))
        self.step, self._progress = step, self._progress_now()
        self.trained.update(map(task_key, {each.task.id: each.task for each in batch.trained}.values()))
        updated = time.perf_counter()
        self._write_rollouts("train", batch.episodes)
        metrics |= self._take_metrics() | {
            "timing_s/gen": sampled - started,
            "timing_s/update": updated - sampled,
            "timing_s/step": time.perf_counter() - started,
        }
        self.terminal.iteration(step, metrics, batch.episodes)
        self._diagnosis.extend([metrics])
        self.terminal.findings(step, self._diagnosis.findings())
        return metrics

    def _progress_now(self) -> Progress:
        pending = [task.id for task in [*self._playing.pending, *self.order.put_back]]
        return Progress(self.order.epoch, self.order.taken, pending)

    def _write_rollouts(self, split: str, episodes: list[Episode]) -> None:
        write_rollouts(self.folder.path / "rollouts" / f"{split}_{self.step:06d}.parquet", episodes, self.chat)

    def _take_metrics(self) -> dict[str, float]:
        return self.backend.sync.take_metrics() | self.backend.learners.take_metrics()

    def _validate(self) -> dict[str, float]:
        started, metrics = time.perf_counter(), {}
        self.terminal.say(f"validating on {len(self.val_tasks)} tasks", "dim")
        if rows := [item.row for item in training_steps(self._demonstrations.shown(self.val_tasks))]:
            metrics["val-aux/loss"] = -float(np.concatenate(self.backend.learners.policy.score(rows)).mean())
        if tasks := [task for task in self.val_tasks if is_playable(task, self.config)]:
            episodes = self._playing.validate(tasks, self.step)
            self._write_rollouts("val", episodes)
            unscored = {name for name, own in by_source(self.config).items() if cannot_be_scored(own)}
            if scored := [episode for episode in episodes if episode.task.source not in unscored]:
                metrics |= validation_metrics(scored, self.config.actor_rollout_ref.rollout.val_kwargs.n)
            if self.teacher and (items := training_steps(episodes)):
                gaps = teacher_gaps(items, self.teacher, self.backend.learners.policy)
                metrics["val-aux/teacher_kl"] = float(np.concatenate(gaps).mean())
        self._take_metrics()
        self.terminal.validation(self.step, metrics)
        return metrics | {"timing_s/validation": time.perf_counter() - started}

    def _save(self) -> None:
        if self.step not in self.folder.checkpoint_steps():
            self.terminal.phase("saving")
            arguments = self.step, self._write_checkpoint, self._progress, self.config.trainer
            self._playing.meanwhile(lambda: self.folder.save_checkpoint(*arguments))
            self._saved_at = time.monotonic()

    def _write_checkpoint(self, folder: Path) -> None:
        self.backend.learners.save(folder)
        write_trained(folder, self.trained)
