"""Countdown puzzles: from a row of data, or from a seeded generator."""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations
from typing import Any

NUMBERS = range(1, 100)
TARGETS = range(10, 101)
MAX_NUMBERS = 12
WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,15}([.,]00?|([.,][0-9]{1,15})?[eE]\+?0?[0-9])?")
"""A whole number, also as spreadsheets write it: 36.0, 36,00 or 3.6E+01. 1.000 and 1,000 are ambiguous, and fail."""
COMMA_IN_A_NUMBER = re.compile(r"[0-9],(0|[0-9]{3})(?![0-9])")


@dataclass(frozen=True)
class Puzzle:
    target: int
    numbers: tuple[int, ...]

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Puzzle":
        truth = (row.get("reward_model") or {}).get("ground_truth")
        source = truth if isinstance(truth, Mapping) else row
        target, numbers = source.get("target"), source.get("numbers", source.get("nums"))
        if target is None or numbers is None:
            raise ValueError("a puzzle needs 'target' and 'nums', or a ground_truth with 'target' and 'numbers'.")
        if isinstance(numbers, str):
            numbers = _split(numbers)
        if not isinstance(numbers, list | tuple) or not 2 <= len(numbers) <= MAX_NUMBERS:
            raise ValueError(f"'nums' must list 2 to {MAX_NUMBERS} numbers, like [44, 19, 35], not {numbers!r:.60}.")
        puzzle = cls(_whole(target, "target"), tuple(_whole(number, "nums") for number in numbers))
        if min(puzzle.numbers) < 0:
            raise ValueError(f"'nums' must not be negative, but holds {min(puzzle.numbers)}.")
        return puzzle

    @property
    def key(self) -> tuple[int, ...]:
        """The puzzle's identity, which is equal for puzzles that differ only in the order of their numbers."""
        return (self.target, *sorted(self.numbers))


def _split(text: str) -> list[str]:
    text = text.strip().strip("[]()").strip()
    if re.search(r"[0-9],0[0-9]", text) or (COMMA_IN_A_NUMBER.search(text) and re.search(r"[\s;|]", text)):
        raise ValueError(
            f"'nums' is {text!r:.60}, where a comma may be part of a number. Write plain digits, like [1250, 19, 35]."
        )
    return re.split(r"[\s,;|]+", text)


def _whole(value: Any, column: str) -> int:
    text = str(value).strip().strip("'\"")
    if not WHOLE_NUMBER.fullmatch(text) or (number := Fraction(text.replace(",", "."))).denominator != 1:
        raise ValueError(f"'{column}' must hold whole numbers in plain digits, not {value!r:.60}.")
    return int(number)


def moves(numbers: Sequence[int]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each way to combine two numbers into a whole number that is not negative, and what then remains."""
    ordered = sorted(numbers, reverse=True)
    for first, second in combinations(range(len(ordered)), 2):
        high, low = ordered[first], ordered[second]
        rest = [number for index, number in enumerate(ordered) if index not in (first, second)]
        results = {"+": high + low, "-": high - low, "*": high * low}
        if low and high % low == 0:
            results["/"] = high // low
        for symbol, result in results.items():
            yield f"{high}{symbol}{low}", (*rest, result)


def generate(size: int, seed: int = 0) -> Iterator[Puzzle]:
    """An endless stream of distinct puzzles. Each target is where random moves led, so each puzzle has a solution."""
    rng = random.Random(seed)
    seen = set()
    while True:
        remaining = numbers = tuple(rng.choices(NUMBERS, k=size))
        while len(remaining) > 1:
            _, remaining = rng.choice(list(moves(remaining)))
        puzzle = Puzzle(remaining[0], numbers)
        if puzzle.target in TARGETS and puzzle.key not in seen:
            seen.add(puzzle.key)
            yield puzzle
