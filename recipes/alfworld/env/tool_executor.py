"""The tool through which a model acts in its game."""

from typing import Any

from agent_r1 import BaseTool, ToolResponse, ToolResult
from recipes.alfworld.env.scene import Playable

MAX_COMMAND_CHARACTERS = 100


class EnvStep(BaseTool):
    """One per episode. A command that is not admissible goes to the game too, which says that nothing happens."""

    name = "env_step"
    description = "Carry out one command."
    parameters = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
    game: Playable

    def __init__(self) -> None:
        self.commands: list[str] = []
        self.inadmissible = 0

    async def execute(self, args: dict[str, Any], **kwargs: Any) -> ToolResult:
        # Every later prompt repeats it, so it is kept to one short line.
        command = " ".join(args["command"].split())[:MAX_COMMAND_CHARACTERS]
        self.commands.append(command)
        self.inadmissible += command not in self.game.scene.commands
        return ToolResponse((await self.game.step(command)).text), None, {}
