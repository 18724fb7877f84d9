"""The Countdown score: 1 for a solution, 0.1 for a wrong answer, 0 for no answer."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from agent_r1 import read_reply
from agent_r1.flow.answers import marked_answer, stated_answer, without_latex
from recipes.countdown.expression import MAX_CHARACTERS, NotAnExpression, evaluate

SOLVED, ANSWERED, NO_ANSWER = 1.0, 0.1, 0.0
WRAPPING = re.compile(r"^(?:```[a-z]*\n|\*\*|[\s$`])+|(?:\*\*|[\s$`.!])+$")


def compute_score(
    data_source: str, solution_str: str, ground_truth: Mapping[str, Any], extra_info: Mapping[str, Any] | None = None
) -> float:
    said = read_reply(solution_str).visible
    marked = marked_answer(said)
    answer = said if marked is None else marked
    try:
        value, used = read_equation(stated_answer(answer) or answer)
    except NotAnExpression:
        return NO_ANSWER if marked is None else ANSWERED
    numbers = ground_truth["numbers"] if "numbers" in ground_truth else ground_truth["nums"]
    solved = value == int(ground_truth["target"]) and sorted(used) == sorted(map(int, numbers))
    return SOLVED if solved else ANSWERED


def read_equation(text: str) -> tuple[Fraction | None, list[int]]:
    """Evaluate an expression that may come with its result or further steps, as in `9 = (1+2)*3 = 3*3`.

    Returns its value, which is None if the sides differ, and its numbers.
    """
    if len(text := text.strip()) > MAX_CHARACTERS:
        raise NotAnExpression(f"longer than {MAX_CHARACTERS} characters")
    sides = WRAPPING.sub("", without_latex(text)).split("=")
    # In {a + b = c} the braces close after the result.
    around = max(0, sides[0].count("{") - sides[0].count("}")) if len(sides) > 1 else 0
    sides[0] += "}" * around
    sides[-1] = "{" * around + sides[-1]
    read = [evaluate(side) for side in sides]
    value, used = next((side for side in read if len(side[1]) > 1), read[0])
    return value if all(other == value for other, _ in read) else None, used
