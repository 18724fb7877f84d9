"""What one validation of a run, or one evaluation, found on each task."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq

from agent_r1.errors import RunError
from agent_r1.runs.report import wilson
from agent_r1.runs.rollouts import rollouts_name

COLUMNS = ("task_id", "episode_id", "trajectory_id", "reward", "is_correct", "task_key", "source", "by_policy")


@dataclass
class Attempts:
    """A task's attempts. One that failed is not correct, and has no reward."""

    key: str | None = None
    verdicts: list[bool | None] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Scores:
    """The attempts at the tasks of one source, by the tasks' ids."""

    tasks: dict[str, Attempts]
    file: Path

    @property
    def has_accuracy(self) -> bool:
        judged = [each for each in self.tasks.values() if each.rewards] or self.tasks.values()
        return all(None not in each.verdicts for each in judged)

    @property
    def is_binary(self) -> bool:
        return self.has_accuracy and all(len(each.verdicts) == 1 for each in self.tasks.values())

    def values(self) -> dict[str, float]:
        """Each task's share of correct attempts or, without verdicts, its mean reward if it has any."""
        if self.has_accuracy:
            return {name: fmean(map(bool, each.verdicts)) for name, each in self.tasks.items()}
        return self.mean_rewards()

    def mean_rewards(self) -> dict[str, float]:
        return {name: fmean(each.rewards) for name, each in self.tasks.items() if each.rewards}

    @property
    def mean(self) -> float:
        return fmean(self.values().values())

    @property
    def counts(self) -> str:
        verdicts = [verdict for each in self.tasks.values() for verdict in each.verdicts]
        if self.is_binary or not self.has_accuracy:
            return f"{sum(map(bool, verdicts))} of " * self.has_accuracy + f"{len(self.tasks)} tasks"
        return f"{sum(map(bool, verdicts))} of {len(verdicts)} attempts at {len(self.tasks)} tasks"

    @property
    def interval(self) -> tuple[float, float] | None:
        return wilson(self.mean, len(self.tasks)) if self.has_accuracy else None

    def first_prompts(self) -> dict[str, str]:
        rows = pq.read_table(self.file, columns=["task_id", "prompt_text"], filters=[("step_index", "==", 0)])
        return {row["task_id"]: row["prompt_text"] for row in reversed(rows.to_pylist())}


def read_scores(run: Path, step: int) -> dict[str, Scores]:
    """The scores of each source at a step. There are none if the step had no validation with rollouts."""
    if not (file := run / rollouts_name("val", step)).is_file():
        return {}
    try:
        rows = pq.read_table(file, columns=[name for name in COLUMNS if name in pq.read_schema(file).names]).to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise RunError(f"Cannot read {file} as rollouts ({error}). Restore it from a copy.") from error
    rewards: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for row in rows:
        if row.get("by_policy", True):
            rewards[row["episode_id"]][row["trajectory_id"]] += row["reward"]
    sources: dict[str, dict[str, Attempts]] = defaultdict(lambda: defaultdict(Attempts))
    for episode, row in {row["episode_id"]: row for row in rows}.items():
        attempts = sources[row.get("source") or ""][row["task_id"]]
        attempts.key = row.get("task_key")
        attempts.verdicts.append(row["is_correct"])
        attempts.rewards.append([0.0, *rewards[episode].values()][-1])
    for failure in _failures(run, step):
        task = failure.get("task_id") or failure["episode_id"].rpartition(":")[0]
        known = [name for name, tasks in sources.items() if task in tasks]
        attempts = sources[next(iter(known), None) or failure.get("source") or next(iter(sources), "")][task]
        attempts.key = attempts.key or failure.get("task_key")
        attempts.verdicts.append(False)
    return {name: Scores(dict(tasks), file) for name, tasks in sources.items()}


def _failures(run: Path, step: int) -> list[dict[str, str]]:
    file = run / "errors.jsonl"
    try:
        lines = [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1] if line] if file.is_file() else []
        own = (each for each in lines if each["step"] == step and each.get("validation", step == 0))
        return list({each["episode_id"]: each for each in own}.values())
    except (ValueError, LookupError, TypeError) as error:
        raise RunError(f"Cannot read {file} ({error}). Fix or remove that line.") from error
