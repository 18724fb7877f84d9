"""The GSM8K score: 1 if the reply's final number equals the label, else 0."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from agent_r1 import read_reply
from agent_r1.flow.answers import NUMBER, final_number

__all__ = ["NUMBER", "compute_score", "final_number", "in_digits"]

SCIENTIFIC = re.compile(r"-?[0-9](\.[0-9]+)?[eE](-[0-9]{1,2}|\+?(0?[0-9]|10))")
"""A number in scientific notation, up to E+10. From 1.23457E+11 on, a spreadsheet may have dropped digits."""
SCALE_WORD = re.compile(r" (thousand|million|billion)\b")
STRICT = re.compile(r"#### (-?[0-9.,]+)")
STRICT_CHARACTERS = 300


def in_digits(value: Any) -> str:
    """The value as text without scientific notation. Spreadsheets write 7 as 7E+00, and Python 0.00001 as 1e-05."""
    text = str(value)
    return f"{Decimal(text):f}" if isinstance(value, float) or SCIENTIFIC.fullmatch(text) else text


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    method: str = "value",
) -> float:
    """1 if the reply's final number equals the label, else 0.

    `method="strict"` is verl's rule: the digits after the last `#### ` near the end, compared as text.
    """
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
    # Where a question counts in millions, the label of "4 million" is 4.
    return float(any(final_number(text) == label for text in {reply.content, SCALE_WORD.sub("", reply.content)}))
