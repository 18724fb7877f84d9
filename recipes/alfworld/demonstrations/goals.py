"""Parsing a task's sentence into the goal that it asks for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from recipes.alfworld.transcript import DONE, things_in

TREATMENTS = {"clean": "clean", "hot": "heat", "heat": "heat", "cool": "cool"}
SENTENCES = (
    r"(?:look at|examine the) (?P<thing>\w+) (?:under|with) the (?P<lamp>\w+)",
    r"(?P<how>clean|heat|cool) some (?P<thing>\w+) and put it in (?P<place>\w+)",
    r"(?:put|find) (?:a|some|(?P<two>two)) (?:(?P<how>clean|hot|cool) )?(?P<thing>\w+) "
    r"(?:and put them )?(?:in|on) (?P<place>\w+)",
)


@dataclass(frozen=True)
class Goal:
    """A task's goal. Things and places are named by their kind, such as "apple"."""

    thing: str
    count: int
    treatment: str | None
    place: str | None
    lamp: str | None

    @classmethod
    def read(cls, sentence: str) -> "Goal":
        for pattern in SENTENCES:
            if found := re.fullmatch(pattern, sentence.strip().rstrip(".")):
                parts = found.groupdict()
                count, treatment = 2 if parts.get("two") else 1, TREATMENTS.get(parts.get("how") or "")
                return cls(parts["thing"], count, treatment, parts.get("place"), parts.get("lamp"))
        raise ValueError(f"the task {sentence!r:.100} is not worded like any of ALFWorld's six types.")

    def is_reached_by(self, steps: Sequence[tuple[str, str]]) -> bool:
        """Whether these steps, each a command and its shortened answer, reach the goal."""
        held, is_lit, treated = None, False, set()
        where: dict[str, str] = {}
        for command, answer in steps:
            verb, things = command.partition(" ")[0], things_in(command)
            if answer != DONE or not things:
                continue
            is_lit |= verb == "use" and kind_of(things[0]) == self.lamp
            if kind_of(things[0]) != self.thing:
                continue
            if verb == "take":
                held = things[0]
                where.pop(held, None)
            elif verb == self.treatment:
                treated.add(things[0])
            elif verb in ("put", "move"):
                held, where[things[0]] = None, things[-1]
        if self.lamp:
            return is_lit and held is not None
        ready = [place for thing, place in where.items() if not self.treatment or thing in treated]
        return any(kind_of(place) == self.place and ready.count(place) >= self.count for place in ready)


def kind_of(thing: str) -> str:
    return thing.partition(" ")[0]
