"""What a call earns, and how well a list of papers matches a query's answers."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from recipes.paper_search.papers import arxiv_ids, find_arxiv_id
from recipes.paper_search.settings import Settings

REPEAT_PENALTY = -0.5


def call_reward(new_scores: Iterable[float], cost: float, settings: Settings) -> float:
    """A call's reward: the sum of the best scores among the papers that it added, less its cost. 0 if it added none."""
    best = sorted(new_scores, reverse=True)[: settings.reward_top_k]
    if settings.use_discrete_reward:
        best = [float(score >= settings.score_threshold) for score in best]
    return sum(best) - cost if best else 0.0


def retrieval_figures(found: Sequence[str], answers: Collection[str]) -> dict[str, float]:
    hits = len(set(found) & set(answers))
    return {
        "precision": hits / len(found) if found else 0.0,
        "recall": hits / len(answers),
        "f1": 2 * hits / (len(found) + len(answers)),
    }


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any] | None = None
) -> dict[str, float]:
    """The recall of `extra_info["papers"]`, the ids that an episode found. What a reply claims counts for nothing."""
    if not extra_info or "papers" not in extra_info:
        raise ValueError("Only the papers that an episode found can be scored. Run it with paper_search_agent.")
    if not (answers := arxiv_ids(ground_truth, "ground_truth")):
        raise ValueError("The query has no answers to score against. Give it an answer_arxiv_id.")
    found = dict.fromkeys(find_arxiv_id(paper) or paper for paper in extra_info["papers"])
    figures = retrieval_figures(list(found), answers)
    return {"score": figures["recall"], "acc": float(figures["recall"] == 1), **figures}
