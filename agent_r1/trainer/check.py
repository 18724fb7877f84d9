"""Trying a run on a small sample, through the run's own loop, to see whether it can learn and what it will cost."""

import json
import math
import resource
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from agent_r1.backends.memory_check import device_bytes
from agent_r1.config.schema import Config
from agent_r1.config.secrets import hidden_in_errors
from agent_r1.data.order import order_of
from agent_r1.errors import RunError
from agent_r1.processes.workers.worker import RSS_UNIT
from agent_r1.runs.diagnosis import diagnose
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.naming import run_directory
from agent_r1.runs.terminal import Terminal
from agent_r1.services.managed import services_stopped_afterwards
from agent_r1.trainer.inputs import Inputs, stored_manifest
from agent_r1.trainer.launch import launch
from agent_r1.trainer.preflight import check_config
from agent_r1.trainer.reward_check import check_reward
from agent_r1.trainer.start import warm_start_config

SHARE_OF_THE_RUN = 1 / 20
"""How much of the run's rollouts the sample may take, so that with the start it stays within a tenth of its time."""
FEWEST_TASKS, TASKS_WITHOUT_SIGNAL, MOST_ITERATIONS = 2, 16, 8
Metrics = Mapping[str, float]


class _Enough(Exception):
    pass


class _OnlyProgress(Terminal):
    """A terminal for the sample's run, whose own lines would speak of a folder that is about to go."""

    def say(self, message: str, style: str = "") -> None:
        if message.startswith(("Loading", "Memory", "    ")):
            super().say(message, style)


@dataclass(frozen=True)
class Plan:
    """The sizes of the run, and those of its sample."""

    steps: int
    batch: int
    train_tasks: int
    val_tasks: int

    @property
    def sample_batch(self) -> int:
        return min(self.batch, max(FEWEST_TASKS, int(self.batch * self.steps * SHARE_OF_THE_RUN)))

    @property
    def sample_val_tasks(self) -> int:
        return min(self.val_tasks, max(FEWEST_TASKS, math.ceil(2 * self.val_tasks * SHARE_OF_THE_RUN)))

    def is_enough(self, lines: Sequence[Metrics]) -> bool:
        """A second iteration, where it is cheap, shows the time without the warm-up. Further ones look for signal."""
        has_signal = any(line.get("rollout/no_signal_groups", 0) < 1 for line in lines)
        is_timed = len(lines) > 1 or self.steps * SHARE_OF_THE_RUN < 2
        return is_timed and (has_signal or len(lines) * self.sample_batch >= TASKS_WITHOUT_SIGNAL)


@services_stopped_afterwards()
def check_run(config: Config, needs_signal: bool = True) -> None:
    """Print a verdict on a run, and raise if it has a fault, cannot fit or, with `needs_signal`, cannot learn."""
    terminal, started = Terminal(), time.monotonic()
    with hidden_in_errors(config._secrets), _scratch(config) as scratch:
        scorers, home = check_config(config, terminal.warn), RunFolder(scratch / "run")
        inputs = Inputs.read(config, home, None, None, terminal.say)
        check_reward(inputs, inputs.fit_to_model(terminal), scorers, terminal)
        config = _what_starts_first(config, terminal)
        if config is not inputs.config:
            (inputs := Inputs.read(config, home, None, None, lambda note: None)).fit_to_model(_OnlyProgress())
        tasks, trainer = inputs.split.train, config.trainer
        steps = trainer.total_training_steps or order_of(tasks, config).steps_until(trainer.total_epochs)
        plan = Plan(steps, min(config.data.train_batch_size, len(tasks)), len(tasks), len(inputs.split.val))
        _run_sample(config, plan, home)
        lines = home.metrics()
        problems = list(_describe_rollouts(config, plan, home, terminal))
        too_large = _describe_costs(config, plan, home, time.monotonic() - started, terminal)
    if too_large or (problems and needs_signal):
        raise RunError(" ".join([*too_large, *problems]))
    if problems:
        return terminal.warn(" ".join(problems))
    doubts = " But see the warnings above." if diagnose([_mean_line(lines[1:])]) else ""
    return terminal.say(f"This run can learn, and it fits.{doubts}", "bold green")


@contextmanager
def _scratch(config: Config) -> Iterator[Path]:
    """A folder on the run's own file system, which a cluster's nodes share."""
    place = next(each for each in run_directory(config).absolute().parents if each.is_dir())
    with tempfile.TemporaryDirectory(prefix=".check-", dir=place) as folder:
        yield Path(folder)


def _what_starts_first(config: Config, terminal: Terminal) -> Config:
    """The run from its warm start if that is trained, or else the warm start itself."""
    if not config.trainer.warm_start or config.imitates:
        return config
    warm = warm_start_config(config)
    home = RunFolder(run_directory(warm))
    if stored_manifest(warm, home) and home.checkpoint_steps()[-1] >= (warm.trainer.total_training_steps or 0):
        terminal.say(f"Starting from the warm start in {home.path}.")
        config = config.model_copy(deep=True)
        config.actor_rollout_ref.model.path, config.trainer.warm_start = str(home.path), False
        return config
    terminal.warn(
        "This run begins with a warm start that is not trained yet, so what follows is about the warm start alone. "
        "Train it with algorithm=sft and check again, or check the run without it with trainer.warm_start=false."
    )
    return warm


def _run_sample(config: Config, plan: Plan, home: RunFolder) -> None:
    sample, lines = config.model_copy(deep=True), []
    sample.data.train_batch_size, sample.data.val_max_samples = plan.sample_batch, plan.sample_val_tasks or -1
    own = {"default_local_dir": str(home.path), "logger": ["console"], "val_only": False, "critic_warmup": 0}
    own |= {"val_before_train": _validations(config, plan) > 0, "test_freq": -1, "save_freq": -1, "save_minutes": None}
    sample.trainer = sample.trainer.model_copy(
        update=own | {"total_training_steps": max(plan.steps, MOST_ITERATIONS + 1)}
    )

    def after(metrics: Metrics) -> None:
        lines.append(metrics)
        if plan.is_enough(lines) or len(lines) == MOST_ITERATIONS:
            raise _Enough

    # A run that is stopped saves, which shows the size of a checkpoint.
    with suppress(_Enough):
        launch(sample, after, _OnlyProgress())
    if failed := [
        json.loads(line) for file in home.path.glob("errors.jsonl") for line in file.read_bytes().splitlines()
    ]:
        Terminal().say(failed[0]["traceback"] or "", "dim")
        raise RunError(
            f"{len(failed)} episodes failed. On task {failed[0]['task_id']}: {failed[0]['error']}\n"
            "Fix the code or setting that this names; its traceback is above."
        )


def _mean_line(lines: Sequence[Metrics]) -> dict[str, float]:
    return {name: fmean(line.get(name, 0) for line in lines) for name in {name for line in lines for name in line}}


def _describe_rollouts(config: Config, plan: Plan, home: RunFolder, terminal: Terminal) -> Iterator[str]:
    """Print how the sample went, and yield why the run cannot learn."""
    line = _mean_line(lines := home.metrics()[1:])
    groups, data = len(lines) * plan.sample_batch, config.data
    if config.imitates:
        terminal.say(f"Sample: {groups} tasks, {line['demonstrations/kept']:.0%} kept, loss {line['actor/loss']:.3g}")
    else:
        accuracy = f", accuracy {line['reward/acc']:.1%}" if "reward/acc" in line else ""
        rollouts = config.actor_rollout_ref.rollout.n
        terminal.say(f"Sample: {groups} tasks x {rollouts} rollouts, mean reward {line['reward/mean']:.3g}{accuracy}")
        terminal.say(f"Signal: in {1 - line['rollout/no_signal_groups']:.0%} of the groups")
        endings = sorted(
            ((share, name) for name, share in line.items() if name.startswith("termination/")), reverse=True
        )
        terminal.say("Endings: " + ", ".join(f"{name.partition('/')[2]} {share:.0%}" for share, name in endings))
    steps = pq.read_table(list(home.path.glob("rollouts/train_*")), columns=["prompt_ids", "response_ids"])
    for part in ("prompt", "response"):
        lengths, key = pc.list_value_length(steps[f"{part}_ids"]).to_numpy(), f"max_{part}_length"
        terminal.say(
            f"Length of a {part}: mean {lengths.mean():.0f}, most {lengths.max()}, data.{key}={getattr(data, key)}"
        )
    for finding in diagnose([line]):
        if finding.name == "no_signal" and line["rollout/no_signal_groups"] == 1:
            yield f"This run cannot learn. {finding.problem} {finding.advice}"
        else:
            terminal.warn(f"{finding.problem} {finding.advice}")
    if line.get("actor/skipped_updates"):
        yield "This run cannot learn: its gradient is not finite. Set actor_rollout_ref.model.dtype=float32."
    if not config.actor_rollout_ref.actor.optim.lr:
        yield "This run cannot learn at a learning rate of 0. Set actor_rollout_ref.actor.optim.lr."


def _validations(config: Config, plan: Plan) -> int:
    trainer = config.trainer
    return trainer.val_before_train + (math.ceil(plan.steps / trainer.test_freq) if trainer.test_freq > 0 else 0)


def _scales(config: Config, plan: Plan) -> tuple[float, float]:
    """How many of the sample's iterations, and how many of its validations, make the whole run."""
    validated = _validations(config, plan) * plan.val_tasks
    return plan.steps * plan.batch / plan.sample_batch, validated / max(1, plan.sample_val_tasks)


def expected_seconds(config: Config, plan: Plan, metrics: Sequence[Metrics]) -> tuple[float, float]:
    """The whole run's seconds of training and of validation, from the sample's metrics."""
    first, line = metrics[0], _mean_line(metrics[2:] or metrics[1:])
    more_tasks, more_validated = _scales(config, plan)
    training, validating = more_tasks * line["timing_s/step"], more_validated * first.get("timing_s/validation", 0)
    if not config.actor_rollout_ref.model.train_vision:
        # A task that comes again finds its images encoded.
        training -= line.get("timing_s/images", 0) * max(0, more_tasks - plan.train_tasks / plan.sample_batch)
        again = max(0, more_validated - plan.val_tasks / max(1, plan.sample_val_tasks))
        validating -= first.get("timing_s/validation_images", 0) * again
    return training, validating


def _describe_costs(config: Config, plan: Plan, home: RunFolder, spent: float, terminal: Terminal) -> list[str]:
    """Print the whole run's time, memory and disk, and return why it cannot fit."""
    metrics, trainer, problems = home.metrics(), config.trainer, []
    more_tasks, more_validated = _scales(config, plan)
    training, validating = expected_seconds(config, plan, metrics)
    starting = spent - sum(line.get("timing_s/step", 0) + line.get("timing_s/validation", 0) for line in metrics)
    minutes = f"{(starting + training + validating) / 60:.1f} minutes, of which {validating / 60:.1f} validate"
    terminal.say(f"Time: about {minutes}, for {plan.steps} iterations")

    if config.backend_spec.in_process:
        on_cpu = trainer.device == "cpu"
        peak = (
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
            if on_cpu
            else torch.cuda.max_memory_reserved()
        )
        terminal.say(f"Peak memory: about {peak / 1e9:.1f} GB, of {(device_bytes(config) or 0) / 1e9:.0f} GB")

    def size(pattern: str) -> int:
        return sum(file.stat().st_size for file in home.path.glob(pattern) if file.is_file())

    saves = math.ceil(plan.steps / trainer.save_freq) if trainer.save_freq > 0 else 0
    # Beside those that are kept there are the best one, and the one that is being written.
    kept = (
        saves if (trainer.max_actor_ckpt_to_keep or -1) < 0 else min(saves, (trainer.max_actor_ckpt_to_keep or 0) + 2)
    )
    rollouts = more_tasks * size("rollouts/train_*") / len(metrics[1:]) + more_validated * size("rollouts/val_*")
    disk, free = kept * size("checkpoints/**/*") + size("start/**/*") + rollouts, shutil.disk_usage(home.path).free
    terminal.say(f"Disk: up to {disk / 1e9:.1f} GB with {kept} checkpoints, of {free / 1e9:.0f} GB that are free")
    if disk > free + size("**/*"):
        problems.append(
            "This run cannot fit on the disk. Lower trainer.max_actor_ckpt_to_keep, or move trainer.default_local_dir."
        )
    return problems
