"""The scripted policy of the warm start. It never sees a query's answers, only what the model would be shown."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from agent_r1 import Message, Task
from agent_r1.chat.hermes import write_call

LISTED = re.compile(r"^\[(\S+)\] (?:\(score [0-9.]+\) )?(.*)", re.MULTILINE)
FILLER = frozenset(
    """
    a about an and any are as at be been by can could did discuss discussed do does example examples find focus focused
    for from give has have i in is it list me mention name of on or paper papers please propose proposed provide
    references related research show some studies study such tell that the their there these this to use used want was
    were what where which who with work works you
    """.split()  # noqa: SIM905
)
QUERY_WORDS = 10
PARAMETERS = {"search": "query", "expand": "paper_id"}


def demonstrator(task: Task, recipe: Mapping[str, Any]) -> Callable[[list[Message]], str]:
    """A scripted policy that searches for the request's keywords, then for the best paper's, and expands that paper."""
    listed: list[tuple[str, str]] = []

    def plan() -> Iterator[tuple[str, str]]:
        yield "search", (first := keywords(task.instruction))
        if listed:
            paper_id, title = listed[0]
            if keywords(title).casefold() != first.casefold():
                yield "search", keywords(title)
            yield "expand", paper_id

    calls = plan()

    def player(messages: list[Message]) -> str:
        listed.extend(LISTED.findall(messages[-1]["content"]))
        if not (call := next(calls, None)):
            return "Done."
        verb, argument = call
        is_compact = recipe["prompt_style"] == "compact"
        return f"{verb}[{argument}]" if is_compact else write_call(verb, {PARAMETERS[verb]: argument})

    return player


def keywords(text: str) -> str:
    words = re.findall(r"\w[\w-]*", text)
    return " ".join(([word for word in words if word.lower() not in FILLER] or words)[:QUERY_WORDS])
