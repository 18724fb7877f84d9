"""The environment interface: observations, actions and `AgentEnv`."""

import random
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Any

from agent_r1.chat import hermes
from agent_r1.registry import Registry
from agent_r1.trajectory import Message


@dataclass(frozen=True)
class Observation:
    """The whole next prompt, as exactly one of `text` (a user message), `messages` and `token_ids`."""

    text: str | None = None
    messages: list[Message] | None = None
    token_ids: list[int] | None = None
    anchor: str | None = None
    """The state, for GiGPO. By default the text, the last message or the ids."""
    images: Sequence[Any] = ()
    """Paths, bytes, arrays or Pillow's images, for the `<image>` marks of the text or the messages."""

    def __post_init__(self) -> None:
        if sum(form is not None for form in (self.text, self.messages, self.token_ids)) != 1:
            raise ValueError("An Observation takes exactly one of text, messages and token_ids.")
        if len(self.images) and self.token_ids is not None:
            raise ValueError("An Observation with images takes text or messages, and not token_ids.")


@dataclass(frozen=True)
class Action:
    """The model's reply, as an environment's `step` is given it."""

    text: str
    """The reply's text. `read_reply(action.text)` gives its reasoning, content and calls."""
    token_ids: list[int]
    truncated: bool = False
    """Whether the reply was cut off at the length limit."""


Transition = tuple[Observation | None, float | None, bool, dict[str, Any]]
"""What `step` returns: the next observation, the reward, done, and info.

Once done, the observation may be None, and any other is stored for the viewer.
A reward of None runs the reward function on the reply. Numbers in info become the
episode's metrics, the latest winning. A key such as `acc` or `success` says whether the episode succeeded, and
`termination` replaces the reason `env_done`. The viewer shows `tool_results`, a list of texts, under the reply's calls.
"""


class AgentEnv(ABC):
    """An environment, such as a game, built for each episode. A method may be async, or else runs in a thread."""

    tool_schemas: list[dict[str, Any]] | None = None
    rng: random.Random
    """The episode's seeded generator, set before `reset`. What is drawn from it repeats when a run is resumed."""
    write_call: hermes.WriteCall = staticmethod(hermes.write_call)
    """Writes a tool call in this model's format, for an example in a prompt. It is set before `reset`."""
    stays_in_trainer = False
    """Whether to keep it and its tools out of worker processes, as for one that calls a service or shares data."""

    @abstractmethod
    def reset(self, **row: Any) -> Observation | Awaitable[Observation]:
        """Return the first prompt. `row` has the task's columns, its messages as `raw_prompt`, and `is_validation`."""

    @abstractmethod
    def step(self, action: Action) -> Transition | Awaitable[Transition]:
        """Apply the reply, and return the next observation, the reward, done, and a dict of metrics."""

    async def _reward_if_cut_short(self) -> float | None:
        """The reward to add to the last step if the episode is cut short. None gives it the no-answer penalty."""
        return None

    async def close(self) -> None:  # noqa: B027
        """Release the environment's resources. It is called when the episode ends, for whatever reason."""


ENVS: Registry[type[AgentEnv]] = Registry("environment")
register_env = ENVS.register
"""`@register_env(name)` lets settings and rows choose an environment class by `env_type=name`."""
