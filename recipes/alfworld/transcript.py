"""The compact style: one growing transcript. It shortens the game's own text, and adds nothing to it."""

import re

from recipes.alfworld.env.scene import NOTHING_HAPPENS

THING = re.compile(r"\b([a-z]+) (\d+)\b")
"""A kind and a number, as in "cabinet 3". The things of a kind are numbered from 1."""
SEE, EMPTY, CLOSED, DONE, REFUSED = "see", "empty", "closed", "ok", "no"
CONFIRMATION = re.compile(r"You (pick up|put|move|close|clean|heat|cool|turn on) ")


def opening(view: str, goal: str) -> str:
    """The transcript's first message: the room's places and the task. Only the last place of each kind is named."""
    places = " ".join(f"{kind} {count}" for kind, count in count_kinds(view).items())
    return f"Room: {places}\nTask: {goal}"


def read_opening(text: str) -> tuple[str, str]:
    room, _, goal = text.partition("\nTask: ")
    return room, goal


def count_kinds(text: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for kind, number in THING.findall(text):
        counts[kind] = max(counts.get(kind, 0), int(number))
    return counts


def things_in(text: str) -> list[str]:
    return [found[0] for found in THING.finditer(text)]


def shorten(answer: str) -> str:
    """The game's answer in a few words, such as "ok" or "see apple 1". One of an unknown form stays as it is."""
    answer = answer.strip()
    if listing := re.search(r"(?:On the \w+ \d+|In it), you see (.*)", answer):
        return " ".join([SEE, *things]) if (things := things_in(listing[1])) else EMPTY
    if answer.endswith(" is closed."):
        return CLOSED
    if answer == NOTHING_HAPPENS:
        return REFUSED
    return DONE if CONFIRMATION.match(answer) else answer
