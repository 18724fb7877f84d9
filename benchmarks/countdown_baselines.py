"""What can be scored on Countdown without looking at the target."""

from collections.abc import Sequence
from itertools import permutations, product
from statistics import fmean

from recipes.countdown.puzzles import Puzzle, moves
from recipes.countdown.reward_fn import SOLVED, compute_score


def best_fixed_pattern(puzzles: Sequence[Puzzle]) -> tuple[float, str]:
    """The best single expression in a >= b >= c, chosen with hindsight on these very puzzles."""
    patterns = [
        shape.format(x, first, y, second, z)
        for shape in ("({}{}{}){}{}", "{}{}({}{}{})")
        for x, y, z in permutations("abc")
        for first, second in product("+-*/", repeat=2)
    ]
    return max((fmean(_solves(pattern, puzzle) for puzzle in puzzles), pattern) for pattern in patterns)


def _solves(pattern: str, puzzle: Puzzle) -> bool:
    names = dict(zip("abc", map(str, sorted(puzzle.numbers, reverse=True)), strict=True))
    answer = pattern.translate({ord(name): number for name, number in names.items()})
    return compute_score("countdown", answer, {"target": puzzle.target, "numbers": puzzle.numbers}) == SOLVED


def random_legal_player(puzzles: Sequence[Puzzle]) -> float:
    """The exact success rate of a player who picks uniformly among the legal moves."""
    return fmean(_chance(puzzle.target, puzzle.numbers) for puzzle in puzzles)


def _chance(target: int, numbers: tuple[int, ...]) -> float:
    return (
        float(numbers[0] == target) if len(numbers) == 1 else fmean(_chance(target, rest) for _, rest in moves(numbers))
    )
