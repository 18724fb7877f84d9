"""An ALFWorld game as an environment."""

from contextlib import AsyncExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from agent_r1 import Action, CommandEnv, Observation, Transition
from agent_r1.errors import ConfigError, install_advice
from recipes.alfworld.env.games import find_game
from recipes.alfworld.env.pool import Limits, shared_pool
from recipes.alfworld.env.scene import Playable
from recipes.alfworld.env.tool_executor import EnvStep
from recipes.alfworld.prompts import split_opening, step_prompt
from recipes.alfworld.reward_fn import compute_score


class AlfworldEnv(CommandEnv):
    """An ALFWorld environment in which each step has a fresh prompt."""

    def __init__(self, prompt_style: str, workers: int, max_open_games: int, engine_timeout: float) -> None:
        if find_spec("alfworld") is None:
            raise ConfigError(f"This recipe needs the ALFWorld engine. {install_advice('alfworld')}")
        self._tool = EnvStep()
        super().__init__(self._tool)
        self._style = prompt_style
        self._limits = Limits(workers, max_open_games, engine_timeout)
        self._exits = AsyncExitStack()

    async def reset(self, **row: Any) -> Observation:
        await super().reset(**row)
        self._tool.game = await self._start_game()
        self._view, self._goal = split_opening(self._tool.game.scene.text)
        return self._observe()

    async def step(self, action: Action) -> Transition:
        notice = await self._act(action)
        won, extra_info = self._tool.game.scene.won, self.task_row["extra_info"]
        reward = compute_score(self.task_row["data_source"], action.text, None, {"won": won})
        info = self.tool_metrics | {"acc": reward, "inadmissible_commands": self._tool.inadmissible}
        if family := extra_info.get("task_family"):
            info[f"success/{family}"] = reward
        return self._observe(notice), reward, won, info

    async def close(self) -> None:
        await self._exits.aclose()

    async def _start_game(self) -> Playable:
        file = find_game(Path(self.task_row["data_dir"]), self.task_row["extra_info"]["game_relative_path"])
        return await self._exits.enter_async_context(shared_pool(self._limits).open(file))

    async def _act(self, action: Action) -> str:
        """Send the reply's command to the game. Returns what to tell the model if none reached it, or else ""."""
        played = len(self._tool.commands)
        result = await self.run_command(action)
        if len(self._tool.commands) == played:
            return result
        self._view = result
        return ""

    def _observe(self, notice: str = "") -> Observation:
        scene = self._tool.game.scene
        messages = step_prompt(
            self._style, self._goal, self._tool.commands, notice, self._view, scene.commands, self.write_call
        )
        return Observation(messages=messages, anchor=scene.state)
