"""Arithmetic as people write it, read with exact fractions. Only the four operators exist, and nothing is run."""

import operator
import re
from collections.abc import Callable
from fractions import Fraction

MAX_CHARACTERS = 500
MAX_NESTING = 50
OPERATORS: dict[str, Callable[[Fraction, Fraction], Fraction]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}
BRACKETS = {"(": ")", "[": "]", "{": "}"}
SPELLINGS = [
    (re.compile(r"\\left|\\right|\\displaystyle|\\[,;:! ()\[\]]|[$`]"), " "),
    (re.compile(r"\\times|\\cdot|\\ast|\\\*|[×xX·⋅∗✕＊]"), "*"),
    (re.compile(r"\\div|[÷∕／]"), "/"),
    (re.compile(r"[−–－]"), "-"),
    (re.compile(r"(?<=[0-9)])\s*(?=\()"), "*"),
    (re.compile(r"\\[dt]frac"), r"\\frac"),
    (re.compile(r"\\(?=[{}])"), ""),
]
TOKEN = re.compile(r"[0-9]+|\\frac|\S")


class NotAnExpression(ValueError):
    pass


def evaluate(text: str) -> tuple[Fraction | None, list[int]]:
    """An expression's value, which is None after a division by zero, and its numbers in the order of their use."""
    if len(text) > MAX_CHARACTERS:
        raise NotAnExpression(f"longer than {MAX_CHARACTERS} characters")
    for pattern, plain in SPELLINGS:
        text = pattern.sub(plain, text)
    parser = _Parser(TOKEN.findall(text))
    value = parser.sum(depth=0)
    parser.expect("")
    return None if parser.divided_by_zero else value, parser.numbers


class _Parser:
    def __init__(self, tokens: list[str]) -> None:
        self._tokens = tokens[::-1]
        self.numbers: list[int] = []
        self.divided_by_zero = False

    def _peek(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _take(self) -> str:
        return self._tokens.pop() if self._tokens else ""

    def expect(self, token: str) -> None:
        if (found := self._take()) != token:
            raise NotAnExpression(f"expected {token!r}, found {found!r}")

    def sum(self, depth: int) -> Fraction:
        value = self._product(depth)
        while self._peek() in ("+", "-"):
            value = self._apply(self._take(), value, self._product(depth))
        return value

    def _product(self, depth: int) -> Fraction:
        value = self._factor(depth)
        while self._peek() in ("*", "/"):
            value = self._apply(self._take(), value, self._factor(depth))
        return value

    def _factor(self, depth: int) -> Fraction:
        if depth > MAX_NESTING:
            raise NotAnExpression(f"nested deeper than {MAX_NESTING}")
        token = self._take()
        if token.isascii() and token.isdigit():
            self.numbers.append(int(token))
            return Fraction(int(token))
        if token in ("+", "-"):
            return self._apply(token, Fraction(0), self._factor(depth + 1))
        if token == "\\frac":
            return self._apply("/", self._factor(depth + 1), self._factor(depth + 1))
        if token in BRACKETS:
            value = self.sum(depth + 1)
            self.expect(BRACKETS[token])
            return value
        raise NotAnExpression(f"unexpected {token!r}")

    def _apply(self, symbol: str, left: Fraction, right: Fraction) -> Fraction:
        if symbol == "/" and right == 0:
            self.divided_by_zero = True
            return left
        return OPERATORS[symbol](left, right)
