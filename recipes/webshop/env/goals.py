"""What a shopper is asked to buy."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent_r1.errors import DataError
from recipes.webshop.env.fields import first_of, text, texts

FORMAT_KEY = "agent_r1_format"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**28


@dataclass(frozen=True)
class Goal:
    """What a shopper must buy. The fields keep the names of the original WebShop's goals."""

    asin: str
    name: str
    category: str
    query: str
    product_category: str
    instruction_text: str
    attributes: list[str]
    goal_options: list[str] | dict[str, str]
    """The values of the wanted options. The original's synthetic goals give them by name."""
    price_upper: float


def read_goal(record: Any) -> Goal:
    if not isinstance(record, dict):
        raise ValueError(f"a goal must be an object with named fields, not {record!r:.60}.")
    if record.get(FORMAT_KEY, FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError("another version of agent_r1 wrote it.")
    needed = ("asin", "name", "query", "product_category", "goal_options", "price_upper")
    if missing := [field for field in needed if record.get(field) is None]:
        raise ValueError(f"the goal lacks {', '.join(missing)}.")
    cap = record["price_upper"]
    cap = float(cap) if isinstance(cap, str) and re.fullmatch(r" *[0-9]+(\.[0-9]+)? *", cap) else cap
    if type(cap) not in (int, float) or not cap > 0:
        raise ValueError(f"'price_upper' must be a positive number, not {cap!r:.60}.")
    # Where both are given, the longer one has the price cap.
    instruction = max((text(record.get(field), field) for field in ("instruction_text", "instruction")), key=len)
    attributes = texts(first_of(record, "instruction_attributes", "attributes"), "attributes")
    if not instruction or not attributes:
        raise ValueError("a goal needs an instruction_text and at least one of attributes.")
    return Goal(
        **{key: text(record.get(key), key) for key in ("asin", "name", "category", "query", "product_category")},
        instruction_text=instruction,
        attributes=attributes,
        goal_options=_goal_options(record["goal_options"]),
        price_upper=cap,
    )


def _goal_options(options: Any) -> list[str] | dict[str, str]:
    if isinstance(options, dict):
        return {name: text(value, "goal_options") for name, value in options.items()}
    if not isinstance(options, list):
        raise ValueError(f"'goal_options' must be a list of values, not {options!r:.60}.")
    return [text(each.get("value", each) if isinstance(each, dict) else each, "goal_options") for each in options]


def load_goals(path: Path) -> list[Goal]:
    """Read goals.json. A goal's index is its place in the file."""
    goals = []
    for index, record in enumerate(_records(path)):
        try:
            goals.append(read_goal(record))
            if record.get("goal_index", index) != index:
                raise ValueError(f"'goal_index' must count up from 0, but is {record['goal_index']!r:.20}.")
        except ValueError as error:
            raise DataError(f"{path}, row {index + 1}: {error} Pull the data again.") from error
    return goals


def _records(path: Path) -> list[Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it has over {MAX_FILE_BYTES // 2**20} MiB")
        records = json.loads(path.read_bytes())
        if not isinstance(records, list) or not records:
            raise ValueError("it is no list of goals")
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"{path} cannot be read ({error}). Make it with: agent-r1 dataset pull webshop") from error
    return records


def goal_record(index: int, goal: Goal) -> dict[str, Any]:
    """An entry of goals.json."""
    return {"goal_index": index, **vars(goal), FORMAT_KEY: FORMAT_VERSION}
