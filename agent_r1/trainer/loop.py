"""The training loop. `Trainer.run_iteration` is the whole of one iteration."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from agent_r1.data.identity import task_key
from agent_r1.errors import RunError
from agent_r1.runs.diagnosis import CHOSEN_TASKS, Diagnosis
from agent_r1.runs.folder import Progress
from agent_r1.runs.rollouts import rollouts_name, write_rollouts
from agent_r1.runs.seen_tasks import write_outcomes, write_trained
from agent_r1.trainer.batch_sources import Batch, batch_source_of
from agent_r1.trainer.metrics import task_outcomes
from agent_r1.trainer.run import Run
from agent_r1.trainer.scheduler import scheduler_of
from agent_r1.trainer.update import Updater
from agent_r1.trainer.validation import Validator

Metrics = dict[str, float]


class Trainer:
    def __init__(self, run: Run) -> None:
        self.run, self.settings = run, run.config.trainer
        self.step = run.first_step
        """The number of completed iterations."""
        self.scheduler = scheduler_of(run)
        self.source = batch_source_of(run, self.scheduler)
        self.validator = Validator(run, self.scheduler)
        self.updater = Updater(run.config, run.backend.learners, run.total_steps, run.terminal.warn, run.teacher)
        self._diagnosis = Diagnosis(run.folder.metrics())
        self._progress = self._progress_now()
        self._saved_at = time.monotonic()
        self._keep_sampler_state()

    def run_iteration(self) -> Metrics:
        step, source, scheduler, updater = self.step + 1, self.source, self.scheduler, self.updater
        started = time.perf_counter()

        # Sync the sampler's weights, and collect a batch of episodes.
        with scheduler.synced(self.step) if source.is_sampled else nullcontext():
            batch = source.next_batch(step)
        collected = time.perf_counter()

        # Turn their rewards into advantages, and update the weights.
        self.run.terminal.phase("updating")
        samples = scheduler.alongside(updater.compute_advantages, batch.trained, step, source.is_sampled)
        metrics = batch.metrics | scheduler.alongside(updater.update, samples)
        metrics |= self._count_as_trained(batch, step)
        metrics |= {"timing_s/gen": collected - started, "timing_s/update": time.perf_counter() - collected}

        # Log, validate and save.
        metrics = self._log(batch, metrics, started)
        try:
            if validates := self._is_due(self.settings.test_freq):
                metrics |= self._validate()
        finally:
            self.run.folder.append("metrics.jsonl", [{"step": step, **metrics}])
        if self._is_time_to_save(validates):
            self._save()
        return {"step": step, **metrics}

    def fit(self, on_iteration: Callable[[Metrics], object]) -> None:
        run = self.run
        with run.stop.listening(), run.terminal.progress(self.step, run.total_steps):
            try:
                self._validate_first()
                run.terminal.start_clock()
                while self.step < run.total_steps:
                    on_iteration(self.run_iteration())
                    if self.step < run.total_steps:
                        run.stop.check()
            except BaseException:
                self.scheduler.close()
                self._save_what_is_whole()
                raise
            self.scheduler.close()

    def evaluate(self) -> None:
        run = self.run
        with run.stop.listening(), run.terminal.progress(self.step, run.total_steps):
            run.folder.append("metrics.jsonl", [{"step": self.step, **self.validator.validate(self.step)}])

    def _validate_first(self) -> None:
        """Run the validation that is due before the first iteration: the initial one, or one that a stop cut short."""
        run = self.run
        if self.step == 0:
            metrics = self._validate() if self.settings.val_before_train else {}
            run.folder.append("metrics.jsonl", [{"step": 0, **metrics}])
        elif self._is_due(self.settings.test_freq) and not run.folder.ends_in_validation(self.step):
            run.folder.amend_metrics(self.step, self._validate())

    def _validate(self) -> Metrics:
        metrics = self.validator.validate(self.step)
        self._keep_sampler_state()
        return metrics

    def _keep_sampler_state(self) -> None:
        """For the next checkpoint, which must not hold what the sampler learns from a batch that a stop cuts short."""
        state = self.run.backend.sampler_state
        self._sampler_state = state.snapshot() if state else None

    def _count_as_trained(self, batch: Batch, step: int) -> Metrics:
        self.step, self._progress = step, self._progress_now()
        self._keep_sampler_state()
        self.run.trained.update(map(task_key, {each.task.id: each.task for each in batch.trained}.values()))
        if not (order := self.run.order).chooser:
            return {}
        names = {episode.task.id for episode in batch.episodes}
        repeated = len(names & order.outcomes.keys()) / len(names)
        order.record(step, task_outcomes(batch.episodes, self.run.config, step))
        return {CHOSEN_TASKS: repeated}

    def _progress_now(self) -> Progress:
        order = self.run.order
        return Progress(order.epoch, order.taken, [task.id for task in [*self.scheduler.pending, *order.put_back]])

    def _log(self, batch: Batch, metrics: Metrics, started: float) -> Metrics:
        run = self.run
        write_rollouts(run.folder.path / rollouts_name("train", self.step), batch.episodes, run.chat)
        metrics = metrics | run.backend.take_metrics() | {"timing_s/step": time.perf_counter() - started}
        run.terminal.iteration(self.step, metrics, batch.episodes)
        self._diagnosis.extend([metrics])
        run.terminal.findings(self.step, self._diagnosis.findings())
        return metrics

    def _is_due(self, frequency: int) -> bool:
        return frequency > 0 and (self.step % frequency == 0 or self.step == self.run.total_steps)

    def _is_time_to_save(self, has_validated: bool) -> bool:
        settings = self.settings
        is_best = has_validated and self.run.folder.best_step(settings.best_metric, self.step) == self.step
        is_late = bool(settings.save_minutes and time.monotonic() - self._saved_at > 60 * settings.save_minutes)
        return self._is_due(settings.save_freq) or (settings.save_freq > 0 and (is_best or is_late))

    def _save(self) -> None:
        folder = self.run.folder
        if self.step not in folder.checkpoint_steps():
            self.run.terminal.phase("saving")
            self.scheduler.alongside(folder.save_checkpoint, self.step, self._write, self._progress, self.settings)
            self._saved_at = time.monotonic()

    def _write(self, checkpoint: Path) -> None:
        self.run.backend.learners.save(checkpoint)
        if self._sampler_state:
            self._sampler_state.save(checkpoint)
        write_trained(checkpoint, self.run.trained)
        if self.run.order.chooser:
            write_outcomes(checkpoint, self.run.order.outcomes)

    def _save_what_is_whole(self) -> None:
        terminal = self.run.terminal
        if not self.step:
            return terminal.say("Stopped before the first iteration was done, so there is nothing to save.")
        try:
            if self.updater.is_half_done:
                raise RunError("the weights are half-way through an iteration")
            self._save()
        except Exception as error:
            kept = max(self.run.folder.checkpoint_steps(), default=0)
            terminal.warn(f"Step {self.step} was not saved: {error}\nThe same command resumes from step {kept}.")
        else:
            terminal.say(f"Stopped and saved at step {self.step}. Run the same command again to resume.")
