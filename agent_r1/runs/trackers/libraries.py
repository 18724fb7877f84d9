"""Adapters for TensorBoard, W&B, SwanLab and MLflow, with their telemetry and their probing of the machine off."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class Experiment:
    project: str
    name: str
    settings: dict[str, Any]
    folder: Path
    id: str | None
    """The tracker's own id of the run, if the run was tracked before."""
    next_step: int


class Tracker(Protocol):
    id: str | None
    place: str
    """Where a person finds the metrics."""

    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, experiment: Experiment) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.id: str | None = None
        self.place = str(experiment.folder)
        self._writer = EventFileWriter(self.place)
        # This hides what was logged after the checkpoint that the run resumes from.
        restart = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=experiment.next_step, session_log=restart))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary={"value": values}))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, experiment: Experiment) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # Its system monitor may query a cloud's metadata address.
        settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
        self._run = wandb.init(
            project=experiment.project,
            name=experiment.name,
            config=experiment.settings,
            dir=experiment.folder,
            id=experiment.id,
            resume="allow",
            settings=settings,
        )
        # Its own step may only rise, and ours goes back to the checkpoint on a resume.
        self._run.define_metric("*", step_metric="step")
        self.id: str | None = self._run.id
        self.place = (not self._run.offline and self._run.url) or str(experiment.folder)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def close(self) -> None:
        self._run.finish()


class SwanLab:
    def __init__(self, experiment: Experiment) -> None:
        import swanlab

        probe = dict.fromkeys(("hardware", "runtime", "requirements", "git", "monitor"), False)
        settings = swanlab.Settings(interactive=False, probe=probe, terminal={"proxy_type": "none"})
        self._run = swanlab.init(
            project=experiment.project,
            name=experiment.name,
            config=experiment.settings,
            log_dir=str(experiment.folder),
            id=experiment.id,
            resume="allow",
            settings=settings,
        )
        self.id: str | None = self._run.id
        self.place = (self._run.mode == "online" and self._run.url) or str(experiment.folder)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics, step=step)

    def close(self) -> None:
        self._run.finish()


class MLflow:
    def __init__(self, experiment: Experiment) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._mlflow = mlflow
        mlflow.set_experiment(experiment.project)
        run = mlflow.start_run(experiment.id, run_name=experiment.name, log_system_metrics=False)
        self.id: str | None = run.info.run_id
        # A parameter can never be changed, and a resumed run may have other settings.
        settings = {_mlflow_name(key): value for key, value in experiment.settings.items()}
        mlflow.log_params({key: value for key, value in settings.items() if key not in run.data.params})
        self.place = f"run {self.id} in {re.sub('//[^/]*@', '//', mlflow.get_tracking_uri())}"

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._mlflow.log_metrics({_mlflow_name(name): value for name, value in metrics.items()}, step)

    def close(self) -> None:
        self._mlflow.end_run()


def _mlflow_name(name: str) -> str:
    """The name with what MLflow refuses replaced. It takes only names that could be a relative path."""
    return re.sub(r"[^\w./ -]|(?<![^/])[./]|/$", "_", name.replace("@", "_at_"))[:250]
