"""The scripted policy of the warm start. The label decides when it stops, and never enters a query."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from agent_r1 import Message, Task
from agent_r1.chat.hermes import write_call
from recipes.hotpotqa.reward_fn import normalize

PASSAGE = re.compile(r"^\[(.+?)\] (.*)", re.MULTILINE)
NAME = re.compile(r"(?<=\s)[A-Z][\w'-]+(?: (?:of |the |de )*[A-Z][\w'-]+)*")
"""A run of capitalized words, except at a text's start, where a word has its capital anyway."""


def demonstrator(task: Task, recipe: Mapping[str, Any]) -> Callable[[list[Message]], str]:
    """A scripted policy that searches for names that it has read, and answers once a passage shows the answer."""
    is_compact, label = recipe["prompt_style"] == "compact", str(task.ground_truth)
    searched: set[str] = set()

    def player(messages: list[Message]) -> str:
        passages = [found for message in messages for found in PASSAGE.findall(message["content"])]
        read = normalize(" ".join(f"{title} {text}" for title, text in passages))
        if passages and (normalize(label) in ("yes", "no") or f" {normalize(label)} " in f" {read} "):
            return label if is_compact else f"<answer>{label}</answer>"
        known = [*searched, *(title for title, _ in passages)]
        leads = (name for name in _names(task.instruction, passages) if not any(name in each for each in known))
        searched.add(query := next(leads, task.instruction[:100]))
        return f"search[{query}]" if is_compact else write_call("search", {"query": query})

    return player


def _names(question: str, passages: list[tuple[str, str]]) -> Iterator[str]:
    """The names in the question, then in each passage. Those of several words come first: others may be adjectives."""
    names = [name for text in [question, *(text for _, text in passages)] for name in NAME.findall(text)]
    yield from sorted(names, key=lambda name: " " not in name)
