"""A maze on a square grid: how it is generated, walked and drawn."""

import io
import random
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from PIL import Image, ImageDraw

Cell = tuple[int, int]
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
SIZES = range(3, 17)
WALL_SHARE = 0.3
CELL_PIXELS = 64


@dataclass(frozen=True)
class Maze:
    size: int
    walls: frozenset[Cell]
    player: Cell
    goal: Cell

    def moved(self, move: str) -> "Maze":
        """A move into a wall, or off the grid, changes nothing."""
        cell = self.player[0] + MOVES[move][0], self.player[1] + MOVES[move][1]
        is_open = cell not in self.walls and 0 <= min(cell) <= max(cell) < self.size
        return replace(self, player=cell) if is_open else self

    def distance(self) -> int | None:
        """The fewest moves to the goal, or None if walls cut it off."""
        frontier, seen, moves = {self}, {self}, 0
        while frontier and all(each.player != self.goal for each in frontier):
            frontier = {each.moved(move) for each in frontier for move in MOVES} - seen
            seen, moves = seen | frontier, moves + 1
        return moves if frontier else None

    def best_moves(self) -> list[str]:
        distance = self.distance()
        return [move for move in MOVES if distance and self.moved(move).distance() == distance - 1]

    def __str__(self) -> str:
        signs = dict.fromkeys(self.walls, "#") | {self.goal: "G", self.player: "P"}
        return "/".join("".join(signs.get((y, x), ".") for x in range(self.size)) for y in range(self.size))


@lru_cache(maxsize=4096)
def generate(seed: int, size: int, max_distance: int) -> Maze:
    """A maze that starts in its middle. It has one best first move, and the seeds take the four in turn."""
    if size not in SIZES or max_distance < 1:
        raise ValueError(f"recipe.size must be from {SIZES[0]} to {SIZES[-1]}, and recipe.max_distance at least 1.")
    rng, cells = random.Random(seed), list(product(range(size), range(size)))
    player = size // 2, size // 2
    while True:
        goal = rng.choice(cells)
        if abs(player[0] - goal[0]) + abs(player[1] - goal[1]) > max_distance:
            continue
        walls = frozenset(cell for cell in cells if cell not in (player, goal) and rng.random() < WALL_SHARE)
        maze = Maze(size, walls, player, goal)
        if (maze.distance() or max_distance + 1) <= max_distance and maze.best_moves() == [list(MOVES)[seed % 4]]:
            return maze


@lru_cache(maxsize=1024)
def draw(maze: Maze, is_blank: bool = False) -> bytes:
    """The maze as a PNG: grey walls, a green square for the goal and a red circle for the player."""
    picture = Image.new("RGB", (maze.size * CELL_PIXELS,) * 2, "white")
    pen = ImageDraw.Draw(picture)

    def box(cell: Cell, margin: int = 0) -> tuple[int, ...]:
        y, x = (CELL_PIXELS * each for each in cell)
        return x + margin, y + margin, x + CELL_PIXELS - 1 - margin, y + CELL_PIXELS - 1 - margin

    if not is_blank:
        for cell in product(range(maze.size), range(maze.size)):
            pen.rectangle(box(cell), "grey" if cell in maze.walls else None, "lightgrey")
        pen.rectangle(box(maze.goal, 6), "limegreen")
        pen.ellipse(box(maze.player, 6), "red")
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
