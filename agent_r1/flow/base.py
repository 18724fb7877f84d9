"""A flow: given a task and a model handle, it produces the steps of an episode."""

import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from agent_r1.config.schema import Config
from agent_r1.model_input import HasPrompt
from agent_r1.registry import Registry
from agent_r1.trajectory import Message, Termination

Prompt = str | Sequence[Message] | Sequence[int]


class PromptTooLongError(Exception):
    """The prompt exceeds data.max_prompt_length or the model's context. Uncaught, it ends the episode."""


@dataclass
class AgentFlowStep(HasPrompt):
    """One model call, as `AgentFlowBase.generate` returns it. The flow may add a reward and extra fields."""

    prompt_ids: list[int]
    response_ids: list[int]
    response_mask: list[int] | None = None
    response_logprobs: list[float] | None = None
    reward_score: float | None = None
    """The step's reward. None runs the reward function on this step's reply."""
    extra_fields: dict[str, Any] = field(default_factory=dict)
    """Extra data: `anchor_obs` is the state for GiGPO, and the numbers in `reward_extra_info` become metrics."""
    text: str = ""
    truncated: bool = False


@dataclass
class AgentFlowOutput:
    """What a flow's `run` returns: the steps to train, in their order."""

    steps: list[AgentFlowStep]
    metrics: dict[str, Any] = field(default_factory=dict)
    termination: Termination | None = None
    """Why the episode ended. By default `stop`, or `response_too_long` when the last reply was cut off."""
    answered: bool | None = None
    """Whether the episode gave an answer. By default true, unless it was cut short with a last reward of 0."""


class ModelHandle(Protocol):
    async def generate(
        self, prompt: Prompt, sampling_params: Mapping[str, Any], tools: list[dict[str, Any]] | None
    ) -> AgentFlowStep: ...

    def write_call(self, name: str, arguments: dict[str, Any]) -> str: ...


class AgentFlowBase(ABC):
    """A flow as a class. Each episode builds one with `agent.flow_args`, and sets these attributes before `run`."""

    config: Config
    tokenizer: Any
    rng: random.Random
    _model: ModelHandle

    @abstractmethod
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentFlowOutput:
        """Run one episode. `row` holds the task's columns, its messages as `raw_prompt`, and `is_validation`."""

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: Mapping[str, Any] | None = None,
        tools: list[dict[str, Any]] | None = None,
    ) -> AgentFlowStep:
        """Call the model with a user message, messages or ids. `sampling_params` may change `max_tokens` and `stop`."""
        return await self._model.generate(prompt, sampling_params or {}, tools)


FLOWS: Registry[Any] = Registry("agent flow", "agent_r1.agents")
"""The registered flows: subclasses of AgentFlowBase or Workflow, and @rollout functions."""
register_flow = FLOWS.register
"""`@register_flow(name)` lets `agent.default_agent_flow`, or a row's `agent_name`, choose a flow by that name."""


@register_flow("single_step_agent")
class SingleStepAgentFlow(AgentFlowBase):
    """One reply to the task's prompt, scored by the reward function."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentFlowOutput:
        step = await self.generate(row["raw_prompt"], sampling_params)
        step.extra_fields["anchor_obs"] = "start"
        return AgentFlowOutput([step])
