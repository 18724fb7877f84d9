"""The ALFWorld score: 1 if the game reports that it is won, else 0."""

from collections.abc import Mapping
from typing import Any


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any] | None = None
) -> float:
    """1 if the environment reports a win in `extra_info["won"]`, else 0. What a reply claims counts for nothing."""
    if not extra_info or "won" not in extra_info:
        raise ValueError("Only the game can score an ALFWorld episode. Run it with the flow alfworld_agent.")
    return float(bool(extra_info["won"]))
