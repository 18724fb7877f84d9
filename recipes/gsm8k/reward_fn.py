"""The GSM8K score: 1 if the reply's final number equals the label, else 0."""

import re
from collections.abc import Mapping
from decimal import Context, Decimal
from typing import Any

from agent_r1 import read_reply

MARKED = re.compile(r"####\s*(?P<line>[^\n#]*)|\\boxed\s*\{(?P<box>[^{}]*(?:\{[^{}]*\}[^{}]*)?)\}")
NUMBER = re.compile(
    r"""(?P<minus>(?<![\w)])[-−])?  # After a digit, a letter or a bracket, a dash is no sign.
        [$€£]?
        (?P<digits>[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])(?:\.[0-9]+)? | [0-9]+(?:\.[0-9]+)? | (?<![\w.])\.[0-9]+)
        (?:/(?P<divisor>[1-9][0-9]*))?""",
    re.VERBOSE,
)
SCIENTIFIC = re.compile(r"-?[0-9](\.[0-9]+)?[eE](-[0-9]{1,2}|\+?(0?[0-9]|10))")
"""From 1.23457E+11 on, a spreadsheet may have dropped digits."""
STRICT = re.compile(r"#### (-?[0-9.,]+)")
STRICT_CHARACTERS = 300
LATEX = [
    (re.compile(r"\{,\}|,\\!|\\,"), ","),
    (re.compile(r"\\\$"), "$"),
    (re.compile(r"\\[dt]?frac\{([0-9]+)\}\{([0-9]+)\}"), r"\1/\2"),
]


def final_number(text: str) -> Decimal | None:
    """The number in the last \\boxed{}, or that opens the last #### line; failing that, the last number of all."""
    for pattern, plain in LATEX:
        text = pattern.sub(plain, text)
    match = _marked_number(text) or next(reversed(list(NUMBER.finditer(text))), None)
    if match is None:
        return None
    value = Decimal(("-" if match["minus"] else "") + match["digits"].replace(",", ""))
    # Without traps, a quotient of a million digits is infinite instead of an error.
    return Context(traps=[]).divide(value, Decimal(match["divisor"])) if match["divisor"] else value


def in_digits(value: Any) -> str:
    """Spreadsheets write 7 as 7E+00, and Python 0.00001 as 1e-05."""
    text = str(value)
    return f"{Decimal(text):f}" if isinstance(value, float) or SCIENTIFIC.fullmatch(text) else text


def _marked_number(text: str) -> re.Match[str] | None:
    marks = list(MARKED.finditer(text))
    if not marks:
        return None
    answer = (marks[-1]["box"] or marks[-1]["line"] or "").rpartition("=")[2]
    match = NUMBER.search(answer)
    # "#### Step 3" is a Markdown heading, not an answer.
    is_heading = match and marks[-1]["line"] and any(char.isalpha() for char in answer[: match.start()])
    return None if is_heading else match


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    method: str = "value",
) -> float:
    """`strict` is verl's rule: the digits after the last `#### ` near the end, compared as text."""
    if method not in ("value", "strict"):
        raise ValueError(f"custom_reward_function.reward_kwargs.method must be value or strict, not {method!r}.")
    label = final_number(in_digits(ground_truth))
    if label is None:
        raise ValueError(f"The label {ground_truth!r:.60} holds no number.")
    # A reply that calls a tool is not an answer, whichever flow asks for its score.
    reply = read_reply(solution_str)
    if reply.calls:
        return 0.0
    if method == "strict":
        answers = STRICT.findall(solution_str[-STRICT_CHARACTERS:])
        return float(bool(answers) and answers[-1].replace(",", "") == f"{label:f}")
    return float(final_number(reply.content) == label)
