"""Queries, from PaSa's raw rows or from verl-style ones."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, Self

from agent_r1 import Message
from agent_r1.data.columns import with_known_names
from agent_r1.data.layouts import VERL_COLUMNS
from agent_r1.data.release import fetch_release, require_data
from agent_r1.data.tables import read_rows
from agent_r1.data.tasks import parse_structured, require_columns, row_errors
from recipes.paper_search.papers import arxiv_ids, one_line, read_date

DATA_SOURCE = "bytedance/pasa"
RELEASE_FOLDER = "pasa"
RELEASE_MEGABYTES = 2
TRAIN_FILE, TEST_FILE = "train.parquet", "test.parquet"
DATE_COLUMNS = ("published_time", "source_meta.published_time")
RAW_COLUMNS = ("question", "answer_arxiv_id", "source_meta", "qid", *DATE_COLUMNS)
MAX_QUERY_CHARACTERS = 2000


@dataclass(frozen=True)
class Query:
    text: str
    answers: list[str]
    """The arXiv ids of the papers that answer it. The release's queries have none."""
    cutoff: date | None
    """Only papers from before this day may be found."""
    qid: str

    @classmethod
    def of_row(cls, row: Mapping[str, Any]) -> Self:
        return cls.of_task(row["prompt"], row) if row.get("prompt") else cls._of_raw(row)

    @classmethod
    def _of_raw(cls, row: Mapping[str, Any]) -> Self:
        # A run's reader knows only the required columns.
        row = with_known_names(row, [*RAW_COLUMNS, "answer"])
        require_columns(row, ["question"])
        if row.get("answer") and "answer_arxiv_id" not in row:
            raise ValueError("the query has an answer but no answer_arxiv_id, and papers are matched by id. Add it.")
        answers = arxiv_ids(row.get("answer_arxiv_id"), "answer_arxiv_id")
        return cls(_text(row["question"]), answers, _published(row), str(row.get("qid") or ""))

    @classmethod
    def of_task(cls, prompt: str | Sequence[Message], row: Mapping[str, Any]) -> Self:
        details = row.get("extra_info") or {}
        answers = arxiv_ids((row.get("reward_model") or {}).get("ground_truth"), "reward_model.ground_truth")
        cutoff = read_date(details.get("cutoff"), "extra_info.cutoff")
        return cls(_text(_last_message(prompt)), answers, cutoff, str(details.get("qid") or ""))

    def row(self, index: int = 0) -> dict[str, Any]:
        """The query as a verl-style row, with the columns of the release's files."""
        return {
            "data_source": DATA_SOURCE,
            "prompt": [{"role": "user", "content": self.text}],
            "ability": "paper_search",
            "reward_model": {"style": "rule", "ground_truth": self.answers or None},
            "extra_info": {"index": index, "qid": self.qid, "cutoff": str(self.cutoff or "")},
        }


def _last_message(prompt: Any) -> Any:
    last = prompt[-1] if isinstance(prompt, list) else prompt
    return last.get("content") if isinstance(last, dict) else last


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"the question must be text, but is {value!r:.60}.")
    if len(value) > MAX_QUERY_CHARACTERS:
        raise ValueError(f"the question has {len(value)} characters. Shorten it to {MAX_QUERY_CHARACTERS}.")
    return one_line(value)


def _published(row: Mapping[str, Any]) -> date | None:
    meta = row.get("source_meta") or {}
    try:
        nested = (json.loads(meta) if isinstance(meta, str) else meta).get("published_time")
    except (ValueError, AttributeError):
        raise ValueError(f'source_meta must be like {{"published_time": "20241031"}}, not {meta!r:.60}.') from None
    return read_date(next(filter(None, [nested, *map(row.get, DATE_COLUMNS)]), None), "published_time")


def prepare_row(row: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    query = Query.of_row(row)
    if recipe["reward"] == "labels" and not query.answers:
        raise ValueError(
            "recipe.reward=labels needs the query's answers, and it has none (the release's queries never do). "
            "Use queries with an answer_arxiv_id, or recipe.reward=selector."
        )
    return dict(row) if row.get("prompt") else query.row() | {"data_source": row.get("data_source") or DATA_SOURCE}


def read_queries(path: Path) -> list[Query]:
    queries = []
    for place, row in read_rows(path, [*RAW_COLUMNS, *VERL_COLUMNS]):
        with row_errors(str(path), place):
            queries.append(Query.of_row(parse_structured(row)))
    return queries


def fetch_queries(data_dir: Path) -> None:
    # In this order, since a run takes a folder with the training file to be complete.
    fetch_release(RELEASE_FOLDER, data_dir, [TEST_FILE, TRAIN_FILE])


def default_rows(split: str, recipe: Mapping[str, Any]) -> list[dict[str, Any]]:
    data_dir = Path(recipe["data_dir"]).expanduser()
    path = data_dir / (TRAIN_FILE if split == "train" else TEST_FILE)
    if split != "train" and (data_dir / TRAIN_FILE).exists() and not (path.exists() or path.is_symlink()):
        return []
    require_data("paper_search", data_dir, [path], RELEASE_MEGABYTES, lambda: fetch_queries(data_dir))
    return [row for _, row in read_rows(path, RAW_COLUMNS)]
