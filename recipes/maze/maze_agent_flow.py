"""The flow of both modes."""

from typing import Any

from agent_r1 import AgentEnvLoop, register_flow
from recipes.maze.env.environment import MazeEnv


@register_flow("maze_agent")
class MazeFlow(AgentEnvLoop):
    def __init__(self, **args: Any) -> None:
        super().__init__(MazeEnv, **args)
