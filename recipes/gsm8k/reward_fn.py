"""The GSM8K score: 1 if the reply's final number equals the label, else 0."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from agent_r1.model.hermes import OPEN

MARKER = re.compile(r"####|\\boxed\s*\{")
NUMBER = re.compile(
    r"""(?P<minus>(?<![\w)])[-−])?  # After a digit, a letter or a bracket, a dash is no sign.
        [$€£]?
        (?P<digits>[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])(?:\.[0-9]+)? | [0-9]+(?:\.[0-9]+)? | (?<![\w.])\.[0-9]+)""",
    re.VERBOSE,
)
LATEX_NOISE = {"{,}": ",", ",\\!": ",", "\\,": ",", "\\$": "$"}


def final_number(text: str) -> Decimal | None:
    """The number that follows the last #### or \\boxed{ (or the = on its line); without one, the last number."""
    for noise, plain in LATEX_NOISE.items():
        text = text.replace(noise, plain)
    lines = (part.lstrip().partition("\n")[0] for part in reversed(MARKER.split(text)[1:]))
    marked = (NUMBER.search(line.rpartition("=")[2]) for line in lines)
    matches = next(([match] for match in marked if match), None) or list(NUMBER.finditer(text))
    if not matches:
        return None
    return Decimal(("-" if matches[-1]["minus"] else "") + matches[-1]["digits"].replace(",", ""))


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any] | None = None
) -> float:
    label = final_number(str(ground_truth))
    if label is None:
        raise ValueError(f"The label {ground_truth!r:.60} holds no number.")
    # A reply that calls a tool is not an answer, whichever flow asks for its score.
    return float(OPEN not in solution_str and final_number(solution_str) == label)
