"""Validation during a run: the loss on demonstrations, and rollouts of the other tasks."""

import time

import numpy as np

from agent_r1.config.task_sources import by_source
from agent_r1.data.demonstrations import can_roll_out
from agent_r1.episodes.agent_checks import cannot_be_scored
from agent_r1.runs.rollouts import rollouts_name, write_rollouts
from agent_r1.trainer.advantages import teacher_gaps, training_steps
from agent_r1.trainer.batch_sources import Demonstrations
from agent_r1.trainer.metrics import validation_metrics
from agent_r1.trainer.run import Run
from agent_r1.trainer.scheduler import SynchronousScheduler


class Validator:
    def __init__(self, run: Run, scheduler: SynchronousScheduler) -> None:
        self._run, self._scheduler = run, scheduler
        self._demonstrations = Demonstrations(run, scheduler)

    def validate(self, step: int) -> dict[str, float]:
        run, scheduler = self._run, self._scheduler
        started, metrics, policy = time.perf_counter(), {}, run.backend.learners.policy
        run.terminal.say(f"validating on {len(run.val_tasks)} tasks", "dim")
        if rows := [item.row for item in training_steps(self._demonstrations.shown(run.val_tasks))]:
            metrics["val-aux/loss"] = -float(np.concatenate(policy.score(rows)).mean())
        if tasks := [task for task in run.val_tasks if can_roll_out(task, run.config)]:
            with scheduler.synced(step):
                episodes = scheduler.validating(step)(tasks)
            write_rollouts(run.folder.path / rollouts_name("val", step), episodes, run.chat)
            unscored = {name for name, own in by_source(run.config).items() if cannot_be_scored(own)}
            if scored := [episode for episode in episodes if episode.task.source not in unscored]:
                metrics |= validation_metrics(scored, run.config.actor_rollout_ref.rollout.val_kwargs.n)
            if run.teacher and (items := training_steps(episodes)):
                metrics["val-aux/teacher_kl"] = float(np.concatenate(teacher_gaps(items, run.teacher, policy)).mean())
        # Taken in any case, or validation's tokens would count toward the next iteration.
        if (encoding := run.backend.take_metrics().get("timing_s/images")) is not None:
            metrics["timing_s/validation_images"] = encoding
        run.terminal.validation(step, metrics)
        return metrics | {"timing_s/validation": time.perf_counter() - started}
