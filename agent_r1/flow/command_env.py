"""The base of environments that take one command per step, through one tool."""

import math
from typing import Any

from agent_r1.chat import hermes
from agent_r1.chat.reply import read_reply
from agent_r1.flow.environment import Action, Observation
from agent_r1.flow.tool_env import ToolEnv
from agent_r1.flow.tools import BaseTool

CUT_OFF = "Your last reply was cut off before its call was whole. Be briefer."


class CommandEnv(ToolEnv):
    """An environment that takes one command per step, through one tool.

    Only a reply's first call counts, and a reply without one uses up the step.
    """

    stays_in_trainer = True

    def __init__(self, tool: BaseTool) -> None:
        # The tool times its own engine or service. A limit here would also count the wait for a turn.
        super().__init__([tool], tool_timeout=math.inf)
        self._tool_name = tool.name

    async def reset(self, **row: Any) -> Observation:
        observation = await super().reset(**row)
        self.tool_metrics["truncated_replies"] = 0
        return observation

    async def run_command(self, action: Action) -> str:
        """Run the reply's first call, and return the tool's response or a message on why it could not run."""
        calls = read_reply(action.text).calls[:1]
        if action.truncated and not (calls and isinstance(calls[0], hermes.ToolCall)):
            self.tool_metrics["truncated_replies"] += 1
            return CUT_OFF
        if calls:
            return (await self._run_all(calls))[0][0]
        self.tool_metrics["tool_calls"] += 1
        return self._malformed(f"the reply held no call of {self._tool_name}")[0]

    async def _reward_if_cut_short(self) -> float:
        """No late reward and no penalty: every step has had its reward, and there is no answer to wait for."""
        return 0.0
