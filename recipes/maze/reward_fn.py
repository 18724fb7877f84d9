"""Reading the move of a reply. The environment pays 1 for the best move, or for reaching the goal."""

import re

from agent_r1 import read_reply
from recipes.maze.env.game import MOVES

MOVE = re.compile(rf"\b({'|'.join(MOVES)})\b")


def read_move(reply: str) -> str | None:
    """The one move that the reply names outside its reasoning. A reply that names several names none."""
    named = set(MOVE.findall(read_reply(reply).content.lower()))
    return named.pop() if len(named) == 1 else None
