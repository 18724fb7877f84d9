"""The vocabulary of a run: a task is rolled out into an episode, made of trajectories, made of steps."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

Message = dict[str, Any]


class Termination(StrEnum):
    """Why an episode ended."""

    STOP = "stop"
    ENV_DONE = "env_done"
    MAX_STEPS = "max_steps"
    PROMPT_TOO_LONG = "prompt_too_long"
    RESPONSE_TOO_LONG = "response_too_long"
    TIMEOUT = "timeout"
    ERROR = "error"


@dataclass(frozen=True)
class Task:
    """One row of a data set. `metadata` is the whole row."""

    id: str
    messages: list[Message]
    data_source: str = "default"
    ground_truth: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class Step:
    """One model call: the exact ids that the model saw and the exact ids that it sampled."""

    prompt_ids: list[int]
    response_ids: list[int]
    logprobs: list[float]
    response_mask: list[int] | None = None
    """1 for each response token that is trained; None trains them all."""
    reward: float = 0.0
    anchor: str | None = None
    """The state before the action. GiGPO compares the steps that share one."""
    truncated: bool = False
    advantage: float | None = None
    value: float | None = None


@dataclass(kw_only=True)
class Trajectory:
    """The steps of one role. Advantages compare the trajectories that share a task and a name."""

    steps: list[Step] = field(default_factory=list)
    name: str = "agent"

    @property
    def total_reward(self) -> float:
        return sum(step.reward for step in self.steps)


@dataclass(kw_only=True)
class Episode:
    """One attempt at a task. A failed episode has an `error` and is never trained on."""

    id: str
    task: Task
    trajectories: list[Trajectory] = field(default_factory=list)
    termination: Termination = Termination.STOP
    is_correct: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    traceback: str | None = None

    @property
    def steps(self) -> list[Step]:
        return [step for trajectory in self.trajectories for step in trajectory.steps]

    @property
    def reward(self) -> float:
        return sum(trajectory.total_reward for trajectory in self.trajectories)
