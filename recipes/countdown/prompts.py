"""Countdown prompts. The examples are fixed, and show the format only."""

from collections.abc import Sequence

from agent_r1 import Message
from recipes.countdown.expression import NotAnExpression, evaluate
from recipes.countdown.puzzles import Puzzle

STYLES = ("short", "reasoning")
SHORT_EXAMPLES = [(75, (58, 31, 14), "58+31-14"), (27, (86, 47, 12), "86-47-12"), (38, (72, 50, 16), "72-50+16")]
STEP_EXAMPLES = [(27, (86, 47, 12), "86-47"), (75, (58, 31, 14), "31-14"), (75, (58, 17), "58+17")]
JUDGE_EXAMPLES = [
    (Puzzle(75, (58, 31, 14)), ["58-31+14", "58+31-14"], "2"),
    (Puzzle(27, (86, 47, 12)), ["86-47-12", "86+47-12"], "1"),
    (Puzzle(38, (72, 50, 16)), ["72-50+16", "72-50-16"], "1"),
    (Puzzle(79, (41, 23, 15)), ["41+23-15", "41+23+15"], "2"),
]


def whole_puzzle(puzzle: Puzzle, style: str) -> list[Message]:
    if style != "reasoning":
        return _few_shot("Use each number once.", SHORT_EXAMPLES, puzzle.target, puzzle.numbers)
    request = (
        f"Make {puzzle.target} from the numbers {', '.join(map(str, puzzle.numbers))}. Use each of them exactly once, "
        "with + - * / and brackets. Reason step by step, then give only the expression in answer tags, like "
        "<answer>(5 + 3) * 2</answer>."
    )
    return [{"role": "user", "content": request}]


def next_move(target: int, remaining: Sequence[int], style: str) -> list[Message]:
    if style != "reasoning":
        return _few_shot("Combine two numbers.", STEP_EXAMPLES, target, remaining)
    request = (
        f"The target is {target}, and these numbers remain: {_descending(remaining)}. A move replaces two of them by "
        "their sum, difference, product or quotient, which must be whole and not negative. The last number left must "
        "be the target. Reason step by step, then give one move in answer tags, like <answer>5 + 3</answer>."
    )
    return [{"role": "user", "content": request}]


def choose_candidate(puzzle: Puzzle, candidates: Sequence[str], style: str) -> list[Message]:
    if style == "short":
        messages = [{"role": "system", "content": "Say which line is right."}]
        for example, lines, reply in JUDGE_EXAMPLES:
            messages += [_choice(example, lines), {"role": "assistant", "content": reply}]
        return [*messages, _choice(puzzle, candidates)]
    request = (
        f"Check these answers to a puzzle: make {puzzle.target} from the numbers {', '.join(map(str, puzzle.numbers))}."
        f"\n\n{_numbered(candidates)}\n\nAn answer is right if it uses each number exactly once, with only + - * / and "
        f"brackets, and equals {puzzle.target}. Reason step by step, then give the number of the first right one in "
        "answer tags, like <answer>1</answer>."
    )
    return [{"role": "user", "content": request}]


def calculator_line(candidate: str) -> str:
    """A candidate as `value=expression`. The value comes first, so that the judge has only to copy what follows it."""
    try:
        value, _ = evaluate(candidate)
    except NotAnExpression:
        value = None
    return f"{'?' if value is None else value}={candidate}"


def copy_line(puzzle: Puzzle, lines: Sequence[str]) -> list[Message]:
    messages = [{"role": "system", "content": "Copy the line that makes the target."}]
    for example, candidates, right in JUDGE_EXAMPLES:
        shown = list(map(calculator_line, candidates))
        messages += [_calculated(example, shown), {"role": "assistant", "content": shown[int(right) - 1]}]
    return [*messages, _calculated(puzzle, lines)]


def _calculated(puzzle: Puzzle, lines: Sequence[str]) -> Message:
    return {"role": "user", "content": "\n".join([*lines, f"Target: {puzzle.target}"])}


def _choice(puzzle: Puzzle, candidates: Sequence[str]) -> Message:
    return {
        "role": "user",
        "content": f"{_question(puzzle.target, puzzle.numbers)['content']}\n{_numbered(candidates)}",
    }


def _numbered(candidates: Sequence[str]) -> str:
    return "\n".join(f"{number}: {candidate}" for number, candidate in enumerate(candidates, 1))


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
