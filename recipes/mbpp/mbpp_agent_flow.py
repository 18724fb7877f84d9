"""The flow of the tool mode. The single mode is the core's single_step_agent."""

from typing import Any

from agent_r1 import AgentEnvLoop, ToolEnv, register_flow


@register_flow("mbpp_tool")
class MbppToolFlow(AgentEnvLoop):
    def __init__(self, **args: Any) -> None:
        super().__init__(ToolEnv, **{"tools": ["python"], "max_parallel_calls": 2, **args})
