"""Finding the token sequences that extend each other."""

from collections.abc import Iterator, Sequence

import numpy as np


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def chains(sequences: Sequence[np.ndarray]) -> Iterator[list[int]]:
    """Every index once, in runs in which each sequence extends the one before: a run costs only its last member.

    The order is a depth-first walk of the prefix tree, so a sequence shares its longest prefix with its neighbour.
    """
    chain: list[int] = []
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u4").tobytes()):
        if chain and shared_length(sequences[chain[-1]], sequences[index]) < len(sequences[chain[-1]]):
            yield chain
            chain = []
        chain.append(index)
    if chain:
        yield chain
