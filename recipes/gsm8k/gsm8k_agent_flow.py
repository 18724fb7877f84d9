"""The flows of the tool mode. The plain mode is the core's single_step_agent."""

import re
from typing import Any

from agent_r1 import Action, AgentEnvLoop, Observation, ToolEnv, register_flow
from agent_r1.flow.environment import Transition
from agent_r1.flow.short_calls import with_short_calls
from recipes.gsm8k.tool import CalcGsm8kReward

TAGS = re.compile(r"<tool_response>\n|\n</tool_response>")


@register_flow("gsm8k_tool")
class Gsm8kToolFlow(AgentEnvLoop):
    env_class: type[ToolEnv] = ToolEnv

    def __init__(self, **args: Any) -> None:
        # One check per step: several at once would let the model try a list of numbers.
        super().__init__(self.env_class, **{"tools": [CalcGsm8kReward], "max_parallel_calls": 1, **args})


class CompactCheckEnv(ToolEnv):
    """`check[72]` calls the tool, whose response comes without tags."""

    async def reset(self, **row: Any) -> Observation:
        self.tool_schemas = None
        self._messages = list(row["raw_prompt"])
        return await super().reset(**row)

    async def step(self, action: Action) -> Transition:
        observation, reward, done, info = await super().step(
            with_short_calls(action, {"check": (CalcGsm8kReward.name, "answer")})
        )
        if observation:
            response = TAGS.sub("", observation.anchor or "")
            self._messages += [{"role": "assistant", "content": action.text}, {"role": "user", "content": response}]
            observation = Observation(messages=list(self._messages), anchor=response)
        return observation, reward, done, info


@register_flow("gsm8k_compact_tool")
class Gsm8kCompactToolFlow(Gsm8kToolFlow):
    env_class = CompactCheckEnv
