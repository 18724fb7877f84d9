"""Merging steps that extend each other into one sequence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from agent_r1.backends.protocols.learner import TrainingSample
from agent_r1.engine.chains import chains


@dataclass(frozen=True)
class MergedRow:
    """One sequence, and the steps that are its prefixes, by their index in the batch. A filler row has none."""

    tokens: np.ndarray
    steps: dict[int, TrainingSample]


def merge(rows: Sequence[TrainingSample], with_last_target: bool) -> list[MergedRow]:
    """Merge rows that extend each other. Log-probs need `with_last_target`; values need only the tokens before it."""
    needed = [row.tokens[: row.targets[-1] + with_last_target] for row in rows]
    return [
        MergedRow(needed[chain[-1]], {index: replace(rows[index], tokens=needed[chain[-1]]) for index in chain})
        for chain in chains(needed)
    ]
