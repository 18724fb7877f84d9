"""The scripted policy of `algorithm=sft`. It finds a solution by trying moves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agent_r1 import Message, Task
from recipes.countdown import prompts
from recipes.countdown.puzzles import Puzzle, moves

MOST_NUMBERS = 6
Plan = list[tuple[str, int]]
"""Each move, such as 79-60, with its result."""


def demonstrator(task: Task, recipe: Mapping[str, Any]) -> Callable[[list[Message]], str]:
    puzzle = Puzzle.from_row(task.metadata)
    if len(puzzle.numbers) > MOST_NUMBERS:
        raise ValueError(f"The scripted policy solves puzzles of up to {MOST_NUMBERS} numbers. Leave out larger ones.")
    plan = _solve(puzzle.target, puzzle.numbers, set()) or []
    steps, expression = iter(plan), _expression(puzzle.numbers, plan) if plan else ""

    def player(messages: list[Message]) -> str:
        if recipe["mode"] == "stepwise":
            answer, _ = next(steps, ("", 0))
        elif messages[-1]["content"] == task.instruction:
            answer = expression
        else:
            # As the judge, it has only its own answers to choose from.
            answer = prompts.calculator_line(expression) if recipe["prompt_style"] == "compact" else "1"
        return f"<answer>{answer}</answer>" if answer and recipe["prompt_style"] == "reasoning" else answer

    return player


def _solve(target: int, numbers: Sequence[int], tried: set[tuple[int, ...]]) -> Plan | None:
    if len(numbers) == 1:
        return [] if numbers[0] == target else None
    for move, remaining in moves(numbers):
        if (state := tuple(sorted(remaining))) not in tried:
            tried.add(state)
            if (rest := _solve(target, remaining, tried)) is not None:
                return [(move, remaining[-1]), *rest]
    return None


def _expression(numbers: Sequence[int], plan: Plan) -> str:
    """A plan's moves as one expression, with brackets only where they are needed."""
    terms = [(str(number), str(number), "") for number in numbers]

    def take(value: str, bracketed: str) -> str:
        _, text, outermost = terms.pop([term[0] for term in terms].index(value))
        return f"({text})" if outermost and outermost in bracketed else text

    for move, result in plan:
        symbol = next(each for each in "+-*/" if each in move)
        high, low = move.split(symbol)
        left = take(high, "+-" if symbol in "*/" else "")
        right = take(low, {"+": "", "-": "+-", "*": "+-", "/": "+-*/"}[symbol])
        terms.append((str(result), f"{left}{symbol}{right}", symbol))
    return terms[0][1]
