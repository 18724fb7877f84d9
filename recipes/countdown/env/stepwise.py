"""Countdown a move at a time."""

from collections import Counter
from typing import Any

from agent_r1 import Action, AgentEnv, Observation, Transition, read_reply
from recipes.countdown import prompts
from recipes.countdown.expression import NotAnExpression
from recipes.countdown.puzzles import Puzzle
from recipes.countdown.reward_fn import ANSWERED, SOLVED, marked_answer, read_equation


class StepwiseCountdown(AgentEnv):
    """Countdown as an environment in which each step combines two numbers.

    Only the last move is rewarded: 1 if it leaves the target, else 0.1. An illegal move ends the episode with 0.
    """

    def __init__(self, prompt_style: str) -> None:
        self._style = prompt_style

    async def reset(self, **row: Any) -> Observation:
        puzzle = Puzzle.from_row(row)
        self._target, self._remaining = puzzle.target, Counter(puzzle.numbers)
        return self._observe()

    async def step(self, action: Action) -> Transition:
        said = read_reply(action.text).visible
        if not self._move(marked_answer(said) or said):
            ending = {"termination": "response_too_long"} if action.truncated else {}
            return None, 0.0, True, {"acc": False, "illegal_move": True, **ending}
        if self._remaining.total() > 1:
            return self._observe(), 0.0, False, {"acc": False, "illegal_move": False}
        solved = self._remaining[self._target] == 1
        return None, SOLVED if solved else ANSWERED, True, {"acc": solved, "illegal_move": False}

    def _move(self, text: str) -> bool:
        try:
            value, used = read_equation(text)
        except NotAnExpression:
            return False
        if len(used) != 2 or not Counter(used) <= self._remaining or value is None or value < 0 or value % 1:
            return False
        self._remaining = self._remaining - Counter(used) + Counter([int(value)])
        return True

    def _observe(self) -> Observation:
        remaining = sorted(self._remaining.elements())
        messages = prompts.next_move(self._target, remaining, self._style)
        return Observation(messages=messages, anchor=" ".join(map(str, remaining)))
