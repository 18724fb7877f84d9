"""The vocabulary of a run: a task is rolled out into an episode, made of trajectories, made of steps."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from agent_r1.content import text_of
from agent_r1.model_input import HasPrompt

Message = dict[str, Any]
"""A chat message, with a `role` and a `content`."""
CORRECTNESS_KEYS = (
    ("acc", "is_correct", "correct"),
    ("success", "is_success", "solved", "is_solved", "won", "is_won", "passed", "is_passed", "accuracy"),
)
"""The metrics that say whether an episode is correct, by precedence. Those of one rank must all be true."""


class Termination(StrEnum):
    """Why an episode ended."""

    STOP = "stop"
    ENV_DONE = "env_done"
    MAX_STEPS = "max_steps"
    PROMPT_TOO_LONG = "prompt_too_long"
    RESPONSE_TOO_LONG = "response_too_long"
    POLICY_ERROR = "policy_error"
    TIMEOUT = "timeout"
    ERROR = "error"


CUT_SHORT = (
    Termination.MAX_STEPS,
    Termination.PROMPT_TOO_LONG,
    Termination.RESPONSE_TOO_LONG,
    Termination.POLICY_ERROR,
)
"""The terminations that may end an episode before it has answered."""


@dataclass(frozen=True)
class Task:
    """One row of a data set. `metadata` is the whole row."""

    id: str
    messages: list[Message]
    data_source: str = "default"
    ground_truth: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    source: str = ""
    """The name of the task's source under `task_sources`, in a run that has several."""

    def __getitem__(self, column: str) -> Any:
        return self.metadata[column]

    def get(self, column: str, default: Any = None) -> Any:
        return self.metadata.get(column, default)

    @property
    def source_name(self) -> str:
        """The name under which its rewards are compared and reported."""
        return self.source or self.data_source

    @property
    def instruction(self) -> str:
        """The text of the last user message, with `<image>` for each image."""
        return next(
            (text_of(message["content"]) for message in reversed(self.messages) if message["role"] == "user"), ""
        )


@dataclass(kw_only=True)
class Step(HasPrompt):
    """One model call: the exact ids that the model saw and the exact ids that it sampled.

    A `@rollout` flow gives only `id`, and if it likes `reward`, `anchor`, `action` and `metadata`.
    """

    id: str | None = None
    """The id of the gateway's response to this call."""
    # asyncio.run takes the repr of its result, which would unpack every prompt.
    prompt_ids: list[int] = field(default_factory=list, repr=False)
    response_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    model_response: str = ""
    chat_completions: list[Message] = field(default_factory=list)
    """The prompt's messages, if it came as a chat request."""
    tools: list[dict[str, Any]] | None = None
    """The tool schemas that were sent with the call, if it went to an external endpoint."""
    action: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    response_mask: list[int] | None = None
    """1 for each response token that is trained; None trains them all."""
    reward: float = 0.0
    anchor: str | None = None
    """The state before the action. GiGPO compares the steps that share one."""
    final_observation: str | None = None
    """On an episode's last step, what the environment answered, which no prompt holds."""
    next_anchor: str | None = None
    """The state of that observation."""
    truncated: bool = False
    advantage: float | None = None
    value: float | None = None
    weights_version: int | None = None
    """With trainer.max_staleness, how many iterations had trained the weights that sampled this step."""
    results: list[str] = field(default_factory=list)
    """The tools' results for the reply's calls, for display."""
    by_policy: bool = True
    """Whether the policy wrote the reply, and not a role's own endpoint."""

    @property
    def is_trained(self) -> bool:
        return any(self.response_mask) if self.response_mask else bool(self.response_ids)


@dataclass(kw_only=True)
class Trajectory:
    """The steps of one role. Advantages compare the trajectories that share a task and a name."""

    steps: list[Step] = field(default_factory=list)
    name: str = "agent"
    reward: float | None = None
    """The trajectory's reward, by default the episode's. Scoring adds it to the last step's reward."""
    group: str = ""
    """A label that limits the comparison to trajectories that share it, such as a judge's on the same candidates."""

    @property
    def compared_as(self) -> str:
        return f"{self.name}/{self.group}" if self.group else self.name

    @property
    def total_reward(self) -> float:
        return sum(step.reward for step in self.steps)


@dataclass(kw_only=True)
class Outcome:
    """The record of an episode's scoring, which decides whether it is correct and its no-answer penalty."""

    answered: bool = True
    unscored_steps: list[int] | None = None
    """The indices of the steps left to the reward function, if the flow rewards its steps one by one."""
    is_mistake: bool = False
    """Whether the episode ended in an exception for which the policy is to blame."""
    has_set_reward: bool = False
    """Whether that mistake was given `agent.policy_error_reward`."""
    reward: float | None = None
    last_rewards: list[float] = field(default_factory=list)
    penalties: list[float] = field(default_factory=list)
    """For each of the policy's trajectories, the sum of its negative rewards."""
    claims: dict[str, float] = field(default_factory=dict)
    """The metrics that the scorer reported. They decide correctness before the episode's other metrics do."""
    stated: bool | None = None
    """Whether the episode is correct, if user code has said so."""
    empty_answer_reward: float = 0.0
    charge: float = 0.0
    """The penalty that was added to the reward for ending without an answer."""

    @property
    def is_charged(self) -> bool:
        return not (self.answered or self.has_set_reward)


@dataclass(kw_only=True)
class Episode:
    """One attempt at a task. A failed episode has an `error` and is never trained on."""

    id: str = ""
    task: Task = field(default_factory=lambda: Task("", []))
    trajectories: list[Trajectory] = field(default_factory=list)
    termination: Termination = Termination.STOP
    is_correct: bool | None = None
    """Whether the episode solved its task. None if nothing says so and the rewards are not on a 0 to 1 scale."""
    metrics: dict[str, float] = field(default_factory=dict)
    artifacts: dict[str, Any] = field(default_factory=dict)
    """Data that the flow passes to the evaluator. A reward function is given the entry `answer`."""
    score: float | None = None
    """The reward of the episode as a whole. A flow that sets it is not evaluated."""
    error: str | None = None
    traceback: str | None = None
    seconds: float = field(default=0.0, compare=False)
    """The episode's wall-clock time, waiting for the model included."""
    outcome: Outcome = field(default_factory=Outcome, compare=False, repr=False)

    @property
    def steps(self) -> list[Step]:
        return [step for trajectory in self.trajectories for step in trajectory.steps]

    @property
    def policy_trajectories(self) -> list[Trajectory]:
        """The trajectories that the policy wrote, without those of roles that have their own endpoint."""
        return [each for each in self.trajectories if any(step.by_policy for step in each.steps)]

    @property
    def policy_steps(self) -> list[Step]:
        return [step for step in self.steps if step.by_policy]

    @property
    def last_reply(self) -> str:
        """The text of the policy's last reply, or an empty string."""
        return steps[-1].model_response if (steps := self.policy_steps) else ""

    @property
    def reward(self) -> float:
        return sum(trajectory.total_reward for trajectory in self.trajectories) if self.score is None else self.score
