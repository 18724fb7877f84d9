"""The local corpus: papers and links in SQLite, beside a BM25 index. Neither is loaded into memory."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import Literal, NamedTuple

from agent_r1.data.text_index import TextIndex
from agent_r1.errors import DataError

FORMAT_VERSION = 1
FOLDER, DATABASE, INDEX = "corpus", "papers.sqlite", "index"
SCHEMA = f"""
    PRAGMA user_version = {FORMAT_VERSION};
    CREATE TABLE papers (id TEXT UNIQUE, title TEXT, abstract TEXT, published TEXT, public_by TEXT);
    CREATE TABLE links (citing TEXT, cited TEXT, PRIMARY KEY (citing, cited)) WITHOUT ROWID;
    CREATE TABLE sources (sha256 TEXT);
"""
COLUMNS = "papers.id, title, abstract, published, public_by"
FIRST_CANDIDATES, MOST_CANDIDATES = 100, 10_000


class StoredPaper(NamedTuple):
    id: str
    title: str
    abstract: str | None
    published: str | None
    public_by: str
    """The earlier of the day of publication and the last day of the arXiv id's month."""


class Period(NamedTuple):
    first: date = date.min
    last: date = date.max


def require_corpus(data_dir: Path) -> None:
    if not (data_dir / FOLDER / DATABASE).is_file():
        raise DataError(
            f"There is no paper corpus in {data_dir / FOLDER}, and the data release has none. Build one:\n"
            "    agent-r1 dataset pull paper_search --corpus PAPERS.jsonl\n"
            "or set recipe.paper_url=https://api.semanticscholar.org/graph/v1. If you have a corpus elsewhere, set "
            "recipe.data_dir. recipes/paper_search/README.md says where to get papers."
        )


class Corpus:
    """Searches and reads the local corpus. Any number of threads may read at once."""

    def __init__(self, data_dir: Path) -> None:
        require_corpus(data_dir)
        self._database = (data_dir / FOLDER / DATABASE).absolute()
        try:
            if self._query("PRAGMA user_version") != [(FORMAT_VERSION,)]:
                raise sqlite3.DatabaseError("another version of agent_r1 wrote it")
            self.sources = [digest for (digest,) in self._query("SELECT sha256 FROM sources ORDER BY rowid")]
        except sqlite3.Error as error:
            raise DataError(
                f"{self._database} cannot be opened ({error}). Build it again, with --overwrite."
            ) from error
        self._index = TextIndex(data_dir / FOLDER / INDEX)

    def __len__(self) -> int:
        return len(self._index)

    def get(self, paper_id: str) -> StoredPaper | None:
        return next(iter(self._papers("papers WHERE id = ?", [paper_id])), None)

    def search(self, query: str, limit: int, period: Period) -> list[StoredPaper]:
        """The papers that best match a query, best first. The period is applied to the best MOST_CANDIDATES matches."""
        wanted = max(FIRST_CANDIDATES, limit)
        while True:
            ids = [hit.id for hit in self._index.search(query, wanted)]
            found = self._papers(
                "json_each(?) AS hits CROSS JOIN papers ON papers.id = hits.value "
                "WHERE public_by BETWEEN ? AND ? ORDER BY hits.key LIMIT ?",
                [json.dumps(ids), str(period.first), str(period.last), limit],
            )
            if len(found) == limit or len(ids) < wanted or wanted == MOST_CANDIDATES:
                return found
            wanted = min(10 * wanted, MOST_CANDIDATES)

    def linked(
        self, paper_id: str, kind: Literal["citing", "cited"], limit: int, offset: int, period: Period
    ) -> list[StoredPaper]:
        """The papers that cite this paper, or that it cites, newest first."""
        own, other = ("cited", "citing") if kind == "citing" else ("citing", "cited")
        return self._papers(
            f"links CROSS JOIN papers ON papers.id = {other} WHERE {own} = ? AND public_by BETWEEN ? AND ? "
            "ORDER BY public_by DESC, papers.id DESC LIMIT ? OFFSET ?",
            [paper_id, str(period.first), str(period.last), limit, offset],
        )

    def _papers(self, source: str, values: Sequence[str | int]) -> list[StoredPaper]:
        return [StoredPaper(*row) for row in self._query(f"SELECT {COLUMNS} FROM {source}", values)]

    def _query(self, statement: str, values: Sequence[str | int] = ()) -> list[tuple]:
        with closing(sqlite3.connect(f"{self._database.as_uri()}?mode=ro", uri=True)) as database:
            return database.execute(statement, values).fetchall()
