"""Speculative decoding's drafts: n-gram guesses at the next tokens, from the context and from earlier replies."""

import copy
import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from agent_r1.engine.request import Request

MAX_DRAFT = 8
ORDERS = (1, 2, 3, 4, 6)
"""The lengths of the contexts that are looked up."""
FREE_ROWS = {"cpu": 32, "cuda": 256}
"""By device, the number of rows that cost a forward pass as much as reading the weights does."""
LEAST_CHANCE = 0.3
MAX_CONTEXTS = 200_000
FADE = 0.5
"""The factor by which each count decays when the weights change."""
TRIAL_EVERY = 8
"""The interval, in reply tokens, of trial guesses while no kind of guess is good enough to draft."""
EVIDENCE = 256
IMAGE = chr(0x10FFFF)
"""The character that stands for any image token. It is never guessed."""
FILE = "drafter.json"


class Guess(NamedTuple):
    token: str
    kind: tuple[object, ...]
    """The evidence for the guess. Guesses of one kind are taken to be right equally often."""


@dataclass
class Context:
    """A request's tokens as characters, among which Python searches quickly."""

    text: str = ""
    guesses: list[list[Guess]] = field(default_factory=list)
    """The guesses not yet checked, for each position from the end of the text on."""


class Drafter:
    def __init__(self, device: str) -> None:
        self._free_rows = FREE_ROWS[device]
        self._followers: dict[str, dict[str, float]] = {}
        self._hits: dict[tuple[object, ...], float] = defaultdict(float)
        self._tries: dict[tuple[object, ...], float] = defaultdict(float)
        self._fruitless = 0
        """The number of attempts since the last one that gave a draft."""

    def least_chance(self, rows: int) -> float:
        """The lowest chance at which a guess pays: it costs a row, and if right saves a row and its share of a pass."""
        return max(LEAST_CHANCE, rows / (rows + self._free_rows))

    def draft(self, request: Request, context: Context, least_chance: float, most: int) -> list[int]:
        """Up to `most` tokens that follow the request's, all of which are right with at least this chance."""
        if self._fruitless > EVIDENCE and len(request.logprobs) % TRIAL_EVERY != 1:
            return []
        text = context.text = context.text + _as_text(request.tokens[len(context.text) :])
        chance, draft = 1.0, list[int]()
        while True:
            context.guesses.append(guesses := self._guesses(text))
            if not guesses or len(draft) == min(most, MAX_DRAFT):
                break
            best = max(guesses, key=self._chance)
            # Nothing is drawn after the end of a reply, so that token needs no row.
            if (chance := chance * self._chance(best)) < least_chance or ord(best.token) in request.eos_ids:
                break
            draft.append(ord(best.token))
            text += best.token
        self._fruitless = 0 if draft else self._fruitless + 1
        return draft

    def learn(self, request: Request, context: Context) -> None:
        """Check the guesses against the tokens that were drawn, and remember a reply that has ended."""
        for guesses, token in zip(context.guesses, request.tokens[len(context.text) :], strict=False):
            for guess in guesses:
                self._tries[guess.kind] += 1
                self._hits[guess.kind] += ord(guess.token) == token
        context.guesses = []
        if request.finish_reason:
            self._remember(_as_text(request.tokens[-len(request.logprobs) - ORDERS[-1] :]), len(request.logprobs))

    def fade(self) -> None:
        """Decay the counts for a new policy. A context that was seen once is dropped after two iterations."""
        faded = (
            (context, {token: count * FADE for token, count in counts.items() if count > FADE**2})
            for context, counts in self._followers.items()
        )
        self._followers = {context: counts for context, counts in faded if counts}
        for counts in (self._hits, self._tries):
            counts.update({kind: count * FADE for kind, count in counts.items()})

    def snapshot(self) -> "Drafter":
        own = copy.copy(self)
        own._followers = {context: counts.copy() for context, counts in self._followers.items()}
        own._hits, own._tries = self._hits.copy(), self._tries.copy()
        return own

    def save(self, checkpoint: Path) -> None:
        # As numbers, since JSON would join two neighbouring surrogates into one character.
        followers = [
            [list(map(ord, context)), list(map(ord, counts)), list(counts.values())]
            for context, counts in self._followers.items()
        ]
        kinds = [[kind, self._hits[kind], tries] for kind, tries in self._tries.items()]
        stored = {"format_version": 1, "followers": followers, "kinds": kinds, "fruitless": self._fruitless}
        (checkpoint / FILE).write_text(json.dumps(stored), encoding="utf-8")

    def load(self, checkpoint: Path) -> None:
        if not (checkpoint / FILE).is_file():
            return
        stored = json.loads((checkpoint / FILE).read_bytes())
        self._followers = {
            _as_text(context): dict(zip(_as_text(tokens), counts, strict=True))
            for context, tokens, counts in stored["followers"]
        }
        for kind, hits, tries in stored["kinds"]:
            self._hits[tuple(kind)], self._tries[tuple(kind)] = hits, tries
        self._fruitless = stored["fruitless"]

    def _chance(self, guess: Guess) -> float:
        return self._hits[guess.kind] / (self._tries[guess.kind] + 1)

    def _guesses(self, text: str) -> list[Guess]:
        (usual, order, share), (copied, length) = self._usual_follower(text), _own_follower(text)
        if usual == copied:
            return [Guess(usual, ("both", order, share, length))] if usual else []
        guesses = Guess(usual, ("replies", order, share, length > 2)), Guess(copied, ("own", length, share))
        return [guess for guess in guesses if guess.token not in ("", IMAGE)]

    def _usual_follower(self, text: str) -> tuple[str, int, int]:
        """What most often followed the longest known context, that length, and the token's share in fifths."""
        for order in reversed(ORDERS):
            if counts := self._followers.get(text[-order:]):
                token = max(counts, key=counts.__getitem__)
                return token, order, int(5 * counts[token] / (sum(counts.values()) + 0.5))
        return "", 0, 0

    def _remember(self, text: str, reply_length: int) -> None:
        for at in range(len(text) - reply_length, len(text)):
            for order in ORDERS:
                context = text[max(0, at - order) : at]
                if context in self._followers or len(self._followers) < MAX_CONTEXTS:
                    counts = self._followers.setdefault(context, {})
                    counts[text[at]] = counts.get(text[at], 0) + 1


def _own_follower(text: str) -> tuple[str, int]:
    """What last followed the longest ending that the text has had before, and that ending's length."""
    found, end = ("", 0), len(text) - 1
    for order in ORDERS:
        if (at := text.rfind(text[-order:], 0, end)) < 0:
            break
        end = at + order
        found = text[end], order
    return found


def _as_text(tokens: list[int]) -> str:
    return "".join([chr(token) if token >= 0 else IMAGE for token in tokens])
