"""What a WebShop purchase is worth, given the shop's score of it."""

from collections.abc import Mapping
from typing import Any

SUCCESS_FROM = 0.999


def is_success(task_score: float) -> bool:
    return task_score >= SUCCESS_FROM


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any] | None = None
) -> dict[str, float]:
    """The success and task score of a purchase, from the shop's `extra_info["task_score"]`. The reply is ignored."""
    if not extra_info or "task_score" not in extra_info:
        raise ValueError("Only the shop can score a WebShop episode. Run it with the flow webshop_agent.")
    task_score = float(extra_info["task_score"])
    success = float(is_success(task_score))
    return {"score": success, "acc": success, "task_score": task_score}
