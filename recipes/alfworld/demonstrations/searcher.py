"""A scripted policy. Of its game it knows only the task, the room's places, and the answers to its commands."""

import random
from collections.abc import Generator

from recipes.alfworld.demonstrations.goals import Goal, kind_of
from recipes.alfworld.demonstrations.priors import Priors
from recipes.alfworld.transcript import CLOSED, DONE, REFUSED, SEE, things_in

Play = Generator[str, str, None]
"""A generator that plays a game: it yields commands, and is sent their shortened answers."""
APPLIANCES = {"clean": "sinkbasin 1", "heat": "microwave 1", "cool": "fridge 1"}
SLIP_SHARE = 0.05
"""How often the policy tries a thing or a place that is not there. A model that never saw a refusal loops on one."""


class Searcher:
    """A scripted policy that searches the likeliest kind of place first, from its highest number down to 1.

    A small model that is shown to count upwards does not learn where to stop.
    """

    def __init__(self, goal: Goal, room: dict[str, int], priors: Priors, placing: str, rng: random.Random) -> None:
        self._goal, self._room, self._priors, self._placing, self._rng = goal, room, priors, placing, rng
        self._at: str | None = None
        self._seen: dict[str, list[str]] = {}
        self._closed: set[str] = set()

    def play(self) -> Play:
        goal = self._goal
        for _ in range(goal.count):
            thing = yield from self._find(goal.thing)
            self._seen[str(self._at)].remove(thing)
            yield f"take {thing} from {self._at}"
            if goal.treatment:
                yield from self._go(APPLIANCES[goal.treatment])
                yield f"{goal.treatment} {thing} with {self._at}"
            if goal.lamp:
                yield from self._light(goal.lamp)
            else:
                yield from self._deliver(thing, f"{goal.place} 1")

    def _light(self, lamp: str) -> Play:
        """Try the lamp at once, and then search for it afresh. A small model forgets where it has seen one."""
        here = self._seen[str(self._at)]
        if (yield f"use {next((each for each in here if kind_of(each) == lamp), f'{lamp} 1')}") != DONE:
            self._seen = {str(self._at): here}
            yield f"use {(yield from self._find(lamp))}"

    def _deliver(self, thing: str, place: str) -> Play:
        yield from self._go(place)
        if place in self._closed:
            yield from self._open(place)
        command = self._placing.format(o=thing, r=place)
        if (yield command) != DONE:
            yield from self._open(place)
            yield command
        self._seen[place] = [each for each in self._seen.get(place, []) if kind_of(each) != self._goal.thing]

    def _find(self, kind: str) -> Generator[str, str, str]:
        """Search for a thing of this kind, go to where it is, and return its name."""
        unseen = iter([place for place in self._by_promise(kind) if place not in self._seen])
        while True:
            for place, things in self._seen.items():
                if thing := next((each for each in things if kind_of(each) == kind), None):
                    yield from self._go(place)
                    return thing
            if self._at and kind != self._goal.lamp and self._rng.random() < SLIP_SHARE:
                yield f"take {kind} 1 from {self._at}"
            if (following := next(unseen, None)) is None:
                raise ValueError(f"The scripted policy looked everywhere, and found no {kind}.")
            yield from self._look_into(following)

    def _by_promise(self, thing: str) -> list[str]:
        # A thing that only has to be carried does not start where it belongs.
        unlikely = None if self._goal.treatment else self._goal.place
        kinds = sorted(self._room, key=lambda kind: (kind == unlikely, -self._priors.finds_per_command(thing, kind)))
        highest = {kind: self._room[kind] + (self._rng.random() < SLIP_SHARE) for kind in kinds}
        return [f"{kind} {number}" for kind in kinds for number in range(highest[kind], 0, -1)]

    def _look_into(self, place: str) -> Play:
        answer = yield from self._go(place)
        # The game refuses a walk to a place that is already within reach.
        if answer == REFUSED:
            self._note(place, answer := (yield f"examine {place}"))
        if answer == CLOSED:
            yield from self._open(place)
        self._seen.setdefault(place, [])

    def _go(self, place: str) -> Generator[str, str, str | None]:
        if place == self._at:
            return None
        self._at = place
        answer = yield f"go to {place}"
        if place not in self._seen:
            self._note(place, answer)
        return answer

    def _open(self, place: str) -> Play:
        self._closed.discard(place)
        self._note(place, (yield f"open {place}"))

    def _note(self, place: str, answer: str) -> None:
        if answer == CLOSED:
            self._closed.add(place)
        elif answer != REFUSED:
            self._seen[place] = things_in(answer) if answer.startswith(SEE) else []
