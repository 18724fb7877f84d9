"""The ALFWorld flow: the core's loop over a game."""

from typing import Any

from agent_r1 import AgentEnvLoop, register_flow
from recipes.alfworld.env.alfworld_wrapper import AlfworldEnv
from recipes.alfworld.env.transcript_env import TranscriptEnv
from recipes.alfworld.prompts import COMPACT


@register_flow("alfworld_agent")
class AlfworldAgentFlow(AgentEnvLoop):
    def __init__(self, **args: Any) -> None:
        super().__init__(TranscriptEnv if args.get("prompt_style") == COMPACT else AlfworldEnv, **args)
