"""What an environment is."""

import random
from abc import ABC, abstractmethod
from collections.abc import Awaitable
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

    def __post_init__(self) -> None:
        if sum(form is not None for form in (self.text, self.messages, self.token_ids)) != 1:
            raise ValueError("An Observation takes exactly one of text, messages and token_ids.")


@dataclass(frozen=True)
class Action:
    """The model's reply, as an environment's `step` is given it."""

    text: str
    """`read_reply(action.text)` gives its reasoning, content and calls."""
    token_ids: list[int]
    truncated: bool = False
    """The reply was cut off at the length limit."""


Transition = tuple[Observation | None, float | None, bool, dict[str, Any]]
"""The next observation (unused once done), the reward (None runs the reward function on the reply), done, and info.

Numbers in info become the episode's metrics, the latest winning. A key such as `acc` or `success` says whether the
episode succeeded, and `termination` replaces the reason `env_done`. The viewer shows `tool_results`, a list of texts,
under the reply's calls.
"""


class AgentEnv(ABC):
    """A game or a simulator, built for each episode. Each method may be async; a blocking one runs in a thread."""

    tool_schemas: list[dict[str, Any]] | None = None
    rng: random.Random
    """Set before `reset`, and seeded per episode: randomness drawn from it repeats when a run is resumed."""
    write_call: hermes.WriteCall = staticmethod(hermes.write_call)
    """Also set before `reset`: a tool's name and arguments as this model writes a call, for an example in a prompt."""
    stays_in_trainer = False
    """True keeps it and its tools out of the workers, for one that only talks to a service or shares the run's data."""

    @abstractmethod
    def reset(self, **row: Any) -> Observation | Awaitable[Observation]:
        """The first prompt. `row` holds the task's columns, its messages as `raw_prompt`, and `is_validation`."""

    @abstractmethod
    def step(self, action: Action) -> Transition | Awaitable[Transition]:
        """The next observation, the reward, whether the episode is done, and a dict whose numbers become metrics."""

    async def _reward_if_cut_short(self) -> float | None:
        """Added to the last step of an episode that is cut short. None has it charged for giving no answer."""
        return None

    async def close(self) -> None:  # noqa: B027
        """Called when the episode ends, for whatever reason."""


ENVS: Registry[type[AgentEnv]] = Registry("environment")
register_env = ENVS.register
"""`@register_env(name)` lets settings and rows choose an environment class by `env_type=name`."""
