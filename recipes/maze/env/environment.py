"""The maze as an environment, which shows it only as a picture."""

from typing import Any

from agent_r1 import Action, AgentEnv, Message, Observation, Transition
from recipes.maze.env.game import draw, generate
from recipes.maze.prompts import NEXT_MOVE
from recipes.maze.reward_fn import read_move


class MazeEnv(AgentEnv):
    # A move takes microseconds, and a group's episodes share their pictures.
    stays_in_trainer = True

    def __init__(self, mode: str = "step", blank: bool = False) -> None:
        self._mode, self._is_blank = mode, blank

    async def reset(self, **row: Any) -> Observation:
        self._maze = generate(row["seed"], row["size"], row["max_distance"])
        self._messages: list[Message] = list(row["raw_prompt"])
        self._pictures: list[bytes] = []
        return self._observation()

    async def step(self, action: Action) -> Transition:
        if (move := read_move(action.text)) is None:
            return None, 0.0, True, {"acc": 0.0, "named_a_move": 0.0}
        is_best, self._maze = move in self._maze.best_moves(), self._maze.moved(move)
        won = float(is_best if self._mode == "step" else self._maze.player == self._maze.goal)
        info = {"acc": won, "named_a_move": 1.0}
        if won or self._mode == "step":
            return None, won, True, info
        self._messages += [{"role": "assistant", "content": action.text}, {"role": "user", "content": NEXT_MOVE}]
        return self._observation(), 0.0, False, info

    def _observation(self) -> Observation:
        self._pictures.append(draw(self._maze, self._is_blank))
        return Observation(messages=list(self._messages), images=list(self._pictures), anchor=str(self._maze))
