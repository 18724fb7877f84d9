"""The Countdown score: 1 for a solution, 0.1 for a wrong answer, 0 for no answer."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from agent_r1 import read_reply
from recipes.countdown.expression import NotAnExpression, evaluate

SOLVED, ANSWERED, NO_ANSWER = 1.0, 0.1, 0.0
ANSWER_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.IGNORECASE | re.DOTALL)
BOX_MARK = re.compile(r"\\boxed\s*\{|[{}]")


def compute_score(
    data_source: str, solution_str: str, ground_truth: Mapping[str, Any], extra_info: Mapping[str, Any] | None = None
) -> float:
    said = read_reply(solution_str).visible
    marked = marked_answer(said)
    try:
        value, used = read_equation(said if marked is None else marked)
    except NotAnExpression:
        return NO_ANSWER if marked is None else ANSWERED
    numbers = ground_truth["numbers"] if "numbers" in ground_truth else ground_truth["nums"]
    solved = value == int(ground_truth["target"]) and sorted(used) == sorted(map(int, numbers))
    return SOLVED if solved else ANSWERED


def marked_answer(reply: str) -> str | None:
    """The content of the <answer> tag or \\boxed{} that opens last."""
    answers = [(match.start(), *match.span(1)) for match in ANSWER_TAG.finditer(reply)]
    open_braces = []
    for mark in BOX_MARK.finditer(reply):
        if mark[0] != "}":
            open_braces.append(mark)
        elif open_braces and (opening := open_braces.pop())[0] != "{":
            answers.append((opening.start(), opening.end(), mark.start()))
    return reply[slice(*max(answers)[1:])] if answers else None


def read_equation(text: str) -> tuple[Fraction | None, list[int]]:
    """An expression, perhaps followed by `= result`. A result that is not its value leaves it without one."""
    text = text.strip().removesuffix(".")
    expression, equals, claim = text.partition("=")
    # In {a + b = c} the braces close after the result.
    closing = "}" * (expression.count("{") - expression.count("}")) if equals else ""
    value, used = evaluate(expression + closing)
    if equals:
        claimed, claim_numbers = evaluate(closing.replace("}", "{") + claim)
        if claimed != value or len(claim_numbers) != 1:
            return None, used
    return value, used
