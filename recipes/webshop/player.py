"""The scripted policy of the warm start. It is not told the goal, and reads only what the model would be shown."""

import re
from collections.abc import Callable, Generator, Mapping
from typing import Any

from agent_r1 import Message, Task
from agent_r1.chat.hermes import write_call
from recipes.webshop.compact import OPTIONS

FILLER = re.compile(r"^find me |,? and price lower than .*", re.IGNORECASE)
NAMED_OPTION = re.compile(r"(?: with|, and) (?:(?! with )[^:,])+: ")
LISTED = re.compile(r"^\[(\w+)\] .* \$", re.MULTILINE)
VALUE = re.compile(r"\[(.*?)\](?= ?\[|$)")
MOST_OPENED = 3


def demonstrator(task: Task, recipe: Mapping[str, Any]) -> Callable[[list[Message]], str]:
    is_compact = recipe["prompt_style"] == "compact"
    visit: Generator[str, str, None] | None = None

    def player(messages: list[Message]) -> str:
        nonlocal visit
        shown = messages[-1]["content"]
        if visit is None:
            visit = _shop(shown if is_compact else shown.removeprefix("Instruction: ").partition("\n\n")[0])
            command = next(visit)
        else:
            command = visit.send(shown.rpartition("Current page:\n")[2].partition("\n\nAvailable actions")[0])
        return command if is_compact else write_call("env_step", {"command": command})

    return player


def _shop(instruction: str) -> Generator[str, str, None]:
    """Yield the commands that buy the first result with the instruction's options. It is sent each next page."""
    wish = FILLER.sub("", instruction)
    product, *named = NAMED_OPTION.split(wish)
    results = LISTED.findall((yield f"search[{' '.join([product, *named])}]"))[:MOST_OPENED]
    for label in results:
        page = yield f"click[{label}]"
        groups = [VALUE.findall(values) for _, values in OPTIONS.findall(page)]
        offered = [value for value in named if any(value in group for group in groups)]
        if offered == named or label == results[-1]:
            for value in offered or _mentioned(groups, wish):
                yield f"click[{value}]"
            break
        yield "click[< Prev]"
    while True:
        yield "click[Buy Now]"


def _mentioned(groups: list[list[str]], wish: str) -> list[str]:
    """The longest value of each option group that the instruction mentions, as a human one may do anywhere."""
    found = (
        [each for each in group if re.search(rf"(?<!\w){re.escape(each)}(?!\w)", wish.lower())] for group in groups
    )
    return [max(values, key=len) for values in found if values]
