"""The papers that an episode has collected."""

from collections.abc import Sequence
from dataclasses import dataclass

from recipes.paper_search.papers import Paper, find_arxiv_id


@dataclass
class Entry:
    paper: Paper
    score: float | None
    """The selector's score, if there is a selector."""
    rank: int
    """Its place in the results of the call that found it."""
    found_by: str
    expanded: bool = False


class Pool:
    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self.entries: dict[str, Entry] = {}
        """The entries by paper id, in the order found."""

    def add(self, results: Sequence[tuple[Paper, float | None]], found_by: str) -> list[Entry]:
        """Add the results that are new and not below the threshold, and return their entries."""
        new = []
        for rank, (paper, score) in enumerate(results):
            if paper.id not in self.entries and (score is None or score >= self._threshold):
                self.entries[paper.id] = Entry(paper, score, rank, found_by)
                new.append(self.entries[paper.id])
        return new

    def find(self, paper_id: str) -> Entry | None:
        return self.entries.get(find_arxiv_id(paper_id) or paper_id)

    def best_first(self) -> list[Entry]:
        return sorted(self.entries.values(), key=lambda entry: (-(entry.score or 0), entry.rank))
