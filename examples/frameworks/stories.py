"""What the agents in this folder share: word problems, a calculator, a reward and a scripted policy."""

import operator
import random
import re
from collections.abc import Callable, Mapping
from typing import Any

from agent_r1 import Task

INSTRUCTIONS = "Use the tool, then answer with its number."
SIGNS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
THINGS = ("apples", "books", "coins", "eggs", "pens", "stamps")
STORIES = {
    "+": (
        "I have {a} {things} and find {b} more. How many now?",
        "A shop has {a} red and {b} blue {things}. How many in all?",
    ),
    "-": (
        "I have {a} {things} and lose {b}. How many are left?",
        "A shop has {a} {things} and sells {b}. How many remain?",
    ),
    "*": (
        "There are {a} boxes of {b} {things} each. How many {things}?",
        "{a} people each buy {b} {things}. How many are sold?",
    ),
    "/": (
        "{a} {things} are shared equally among {b} people. How many does each get?",
        "{a} {things} are split into {b} equal piles. How many per pile?",
    ),
}


def calculate(expression: str) -> str:
    """Work out a sum such as 12+34."""
    parts = re.fullmatch(r"\s*([0-9]{1,9})\s*([-+*/])\s*([1-9][0-9]{0,8})\s*", expression)
    return str(SIGNS[parts[2]](int(parts[1]), int(parts[3]))) if parts else "Give two numbers and a sign."


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> float:
    return float(re.findall(r"-?[0-9]+", solution_str)[-1:] == [str(ground_truth)])


def any_number(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> float:
    """For the warm start, which keeps the episodes that earn a reward, and is not to learn which sum is right."""
    return float(solution_str.strip().isdigit())


def word_problems(split: str, recipe: Mapping[str, Any]) -> list[dict[str, Any]]:
    rng, rows = random.Random(0), []
    for pair in rng.sample(range(90 * 90), 2200):
        b, other = (number + 10 for number in divmod(pair, 90))
        sign = rng.choice(list(SIGNS))
        question = rng.choice(STORIES[sign]).format(a=b * other, b=b, things=rng.choice(THINGS))
        rows.append({"question": question, "answer": SIGNS[sign](b * other, b)})
    return rows[:200] if split == "val" else rows[200:]


def demonstrator(task: Task, recipe: Mapping[str, Any]) -> Callable[[list[dict[str, Any]]], str]:
    """It shows how to call the tool, and guesses the sign."""
    expression = random.Random(task.id).choice(list(SIGNS)).join(re.findall(r"[0-9]+", task.instruction))
    call = f'<tool_call>\n{{"name": "calculate", "arguments": {{"expression": "{expression}"}}}}\n</tool_call>'
    replies = iter([call, calculate(expression)])
    return lambda messages: next(replies)
