"""Countdown prompts. The examples are fixed, and show the format only."""

from collections.abc import Sequence

from agent_r1.trajectory import Message
from recipes.countdown.puzzles import Puzzle

STYLES = ("short", "reasoning")
SHORT_EXAMPLES = [(75, (58, 31, 14), "58+31-14"), (27, (86, 47, 12), "86-47-12"), (38, (72, 50, 16), "72-50+16")]
STEP_EXAMPLES = [(27, (86, 47, 12), "86-47"), (75, (58, 31, 14), "31-14"), (75, (58, 17), "58+17")]


def whole_puzzle(puzzle: Puzzle, style: str) -> list[Message]:
    if style == "short":
        return _few_shot("Use each number once.", SHORT_EXAMPLES, puzzle.target, puzzle.numbers)
    request = (
        f"Make {puzzle.target} from the numbers {', '.join(map(str, puzzle.numbers))}. Use each of them exactly once, "
        "with + - * / and brackets. Reason step by step, then give only the expression in answer tags, like "
        "<answer>(5 + 3) * 2</answer>."
    )
    return [{"role": "user", "content": request}]


def next_move(target: int, remaining: Sequence[int], style: str) -> list[Message]:
    if style == "short":
        return _few_shot("Combine two numbers.", STEP_EXAMPLES, target, remaining)
    request = (
        f"The target is {target}, and these numbers remain: {_descending(remaining)}. A move replaces two of them by "
        "their sum, difference, product or quotient, which must be whole and not negative. The last number left must "
        "be the target. Reason step by step, then give one move in answer tags, like <answer>5 + 3</answer>."
    )
    return [{"role": "user", "content": request}]


def _few_shot(
    instruction: str, examples: Sequence[tuple[int, Sequence[int], str]], target: int, numbers: Sequence[int]
) -> list[Message]:
    messages = [{"role": "system", "content": instruction}]
    for example_target, example_numbers, reply in examples:
        messages += [_question(example_target, example_numbers), {"role": "assistant", "content": reply}]
    return [*messages, _question(target, numbers)]


def _question(target: int, numbers: Sequence[int]) -> Message:
    # The target comes first, so that a causal model can relate each number to it as it reads.
    return {"role": "user", "content": f"{target} from {_descending(numbers)}"}


def _descending(numbers: Sequence[int]) -> str:
    return " ".join(map(str, sorted(numbers, reverse=True)))
