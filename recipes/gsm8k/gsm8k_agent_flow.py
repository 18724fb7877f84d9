"""The flows of the tool mode. The plain mode is the core's single_step_agent."""

from typing import Any

from agent_r1 import AgentEnvLoop, ToolEnv, register_flow
from recipes.gsm8k.tool import CalcGsm8kReward


@register_flow("gsm8k_tool")
class Gsm8kToolFlow(AgentEnvLoop):
    def __init__(self, **args: Any) -> None:
        # One check per step: several at once would let the model try a list of numbers.
        super().__init__(ToolEnv, **{"tools": [CalcGsm8kReward], "max_parallel_calls": 1, **args})


@register_flow("gsm8k_compact_tool")
class Gsm8kCompactToolFlow(Gsm8kToolFlow):
    def __init__(self, **args: Any) -> None:
        super().__init__(**{"short_calls": {"check": CalcGsm8kReward.name}, **args})
