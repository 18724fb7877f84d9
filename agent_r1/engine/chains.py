"""Finding the token sequences that extend each other."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

MIN_FILL = 0.75
"""The share of a longer chain's length that a chain must fill to be padded into its batch."""


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def chains(sequences: Sequence[np.ndarray]) -> Iterator[list[int]]:
    """Group the indices into chains, in which each sequence extends the one before: a chain costs only its last.

    The order is a depth-first walk of the prefix tree, so a sequence shares its longest prefix with its neighbour.
    """
    chain: list[int] = []
    for index in _sorted(sequences):
        if chain and shared_length(sequences[chain[-1]], sequences[index]) < len(sequences[chain[-1]]):
            yield chain
            chain = []
        chain.append(index)
    if chain:
        yield chain


def _sorted(sequences: Sequence[np.ndarray]) -> list[int]:
    """The sequences' indices in depth-first order. Of the views of one array, only the longest is held as a key."""

    def key(tokens: np.ndarray) -> bytes:
        return tokens.astype(">u4").tobytes()

    longest = {(tokens.ctypes.data, tokens.strides): tokens for tokens in sorted(sequences, key=len)}
    leaves = sorted(map(key, longest.values()))
    return sorted(range(len(sequences)), key=lambda at: (bisect_left(leaves, key(sequences[at])), len(sequences[at])))


def chain_members(sequences: Sequence[np.ndarray], max_tokens: int) -> Iterator[list[int]]:
    """Batches of chains that hold at most `max_tokens` with their padding, unless one chain is longer."""
    members: list[int] = []
    count = width = 0
    for chain in sorted(chains(sequences), key=lambda chain: -len(sequences[chain[-1]])):
        length = len(sequences[chain[-1]])
        if members and ((count + 1) * width > max_tokens or length < MIN_FILL * width):
            yield members
            members, count, width = [], 0, 0
        members += chain
        count, width = count + 1, max(width, length)
    if members:
        yield members
