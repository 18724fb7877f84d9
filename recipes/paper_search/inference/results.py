"""The folder that inference writes and evaluation reads."""

from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from agent_r1.errors import DataError
from agent_r1.files import write_text
from recipes.paper_search.data_preprocess.rows import Query
from recipes.paper_search.env.pool import Pool

PLAN_FILE = "inference.json"
M = TypeVar("M", bound=BaseModel)


class Plan(BaseModel):
    """The settings and queries of an inference run, by which a resume is checked and a missing result is noticed."""

    format: Literal[1] = 1
    settings: dict[str, Any]
    queries: list[Query]


class Details(BaseModel):
    title: str
    score: float | None
    found_by: str
    expanded: bool


class Sample(BaseModel):
    format: Literal[1] = 1
    ordered_ids: list[str]
    """The papers' ids, in the order found."""
    sorted_ids: list[str]
    """The papers' ids, best first."""
    details: dict[str, Details]


def sample_path(folder: Path, index: int) -> Path:
    return folder / f"sample_{index}.json"


def save_sample(path: Path, pool: Pool) -> None:
    details = {
        paper_id: Details(title=entry.paper.title, score=entry.score, found_by=entry.found_by, expanded=entry.expanded)
        for paper_id, entry in pool.entries.items()
    }
    best_first = [entry.paper.id for entry in pool.best_first()]
    save(path, Sample(ordered_ids=list(details), sorted_ids=best_first, details=details))


def save(path: Path, content: BaseModel) -> None:
    write_text(path, content.model_dump_json(indent=1))


def load(path: Path, model: type[M]) -> M:
    try:
        return model.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except (ValidationError, UnicodeDecodeError):
        raise DataError(
            f"{path} is damaged, or from a newer agent_r1. Upgrade, or delete it and run the inference again."
        ) from None
