"""An ALFWorld game in the compact style."""

from pathlib import Path
from typing import Any

from agent_r1 import Action, Message, Observation, read_reply
from recipes.alfworld import transcript
from recipes.alfworld.demonstrations.recordings import find_recording
from recipes.alfworld.env.alfworld_wrapper import AlfworldEnv
from recipes.alfworld.env.replay import Replay
from recipes.alfworld.env.scene import Playable


class TranscriptEnv(AlfworldEnv):
    """An ALFWorld environment in which each prompt extends the last. A reply is a bare command, or an env_step call."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tool_schemas = None
        self._messages: list[Message] = []

    async def _start_game(self) -> Playable:
        row = self.task_row
        if row.get("is_demonstration") and (
            recording := find_recording(Path(row["data_dir"]), row["extra_info"]["game_relative_path"])
        ):
            return Replay(recording, super()._start_game)
        return await super()._start_game()

    async def _act(self, action: Action) -> str:
        self._messages.append({"role": "assistant", "content": action.text})
        reply = read_reply(action.text)
        if reply.calls:
            return await super()._act(action)
        self.tool_metrics["truncated_replies"] += action.truncated
        response, _, _ = await self._tool.execute({"command": reply.content.strip().partition("\n")[0]})
        self._view = response.text
        return ""

    def _observe(self, notice: str = "") -> Observation:
        text = transcript.shorten(self._view) if self._messages else transcript.opening(self._view, self._goal)
        self._messages.append({"role": "user", "content": notice or text})
        return Observation(messages=list(self._messages), anchor=self._tool.game.scene.state)
