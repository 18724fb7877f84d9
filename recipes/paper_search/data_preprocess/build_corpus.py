"""Building the local corpus from a table of papers and, if there is one, a file of links. Both are streamed."""

import hashlib
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from agent_r1 import files
from agent_r1.data.columns import is_blank
from agent_r1.data.json_rows import json_entries
from agent_r1.data.tables import iter_rows
from agent_r1.data.tasks import require_columns, row_errors
from agent_r1.data.text_index import build_text_index
from agent_r1.errors import DataError
from recipes.paper_search.env.corpus import DATABASE, FOLDER, INDEX, SCHEMA, Corpus, StoredPaper
from recipes.paper_search.papers import arxiv_id, arxiv_ids, find_arxiv_id, one_line, read_date, submitted_by

COLUMNS = ("arxiv_id", "id", "title", "abstract", "references", "published")
MAX_TITLE_CHARACTERS, MAX_ABSTRACT_CHARACTERS = 1000, 10_000
ADD_LINK = "INSERT OR IGNORE INTO links VALUES (?, ?)"
FINISH_LINKS = """
    DELETE FROM links WHERE citing = cited
        OR citing NOT IN (SELECT id FROM papers) OR cited NOT IN (SELECT id FROM papers);
    CREATE INDEX citations ON links (cited);
"""


def build_corpus(papers: Path, links: Path | None, data_dir: Path, overwrite: bool = False) -> None:
    target, digests = data_dir / FOLDER, [_digest(path) for path in (papers, links) if path]
    data_dir.mkdir(parents=True, exist_ok=True)
    with FileLock(data_dir / ".corpus.lock"):
        if target.exists() and not (target / DATABASE).exists():
            raise DataError(f"{target} exists and is not a paper corpus. Move it away.")
        if target.exists() and not overwrite:
            if Corpus(data_dir).sources != digests:
                raise DataError(f"{target} holds another corpus. Add --overwrite to replace it.")
            return
        with files.atomic(target) as partial:
            partial.mkdir()
            try:
                summary = _write(partial, papers, links, digests)
            except sqlite3.Error as error:
                raise DataError(f"Cannot write {target} ({error}). Check the space on its disk.") from error
            if target.exists():
                files.remove(target)
    print(f"{summary} in {target}")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write(folder: Path, papers: Path, links: Path | None, digests: list[str]) -> str:
    with closing(sqlite3.connect(folder / DATABASE)) as database:
        database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {SCHEMA}")
        database.executemany("INSERT INTO sources VALUES (?)", [(digest,) for digest in digests])
        database.executemany(ADD_LINK, _read_links(links) if links else [])
        rows = _store_papers(database, papers)
        database.executescript(FINISH_LINKS)
        texts = database.execute("SELECT id, title || ' ' || coalesce(abstract, '') FROM papers ORDER BY rowid")
        count = build_text_index(folder / INDEX, tqdm(texts, desc="Indexing", total=rows, unit=" papers"))
        (link_count,) = database.execute("SELECT count(*) FROM links").fetchone()
    repeats = f" ({rows - count} repeated ids left out)" if rows > count else ""
    return f"{count} papers{repeats} and {link_count} links between them"


def _store_papers(database: sqlite3.Connection, path: Path) -> int:
    rows = 0
    for place, row in tqdm(iter_rows(path, COLUMNS), desc=f"Reading {path.name}", unit=" papers"):
        with row_errors(str(path), place):
            paper, references = _read_paper(row), arxiv_ids(row.get("references"), "references")
        database.execute("INSERT OR IGNORE INTO papers VALUES (?, ?, ?, ?, ?)", paper)
        database.executemany(ADD_LINK, [(paper.id, cited) for cited in references])
        rows += 1
    return rows


def _read_paper(row: Mapping[str, Any]) -> StoredPaper:
    id_column = "id" if "id" in row and "arxiv_id" not in row else "arxiv_id"
    require_columns(dict(row), [id_column, "title"])
    if "abstract" not in row:
        raise ValueError(f"the column 'abstract' is missing (the row has: {', '.join(row)}). Add it, even if empty.")
    paper_id, published = arxiv_id(row[id_column], id_column), read_date(row.get("published"), "published")
    title, abstract = _text(row, "title", MAX_TITLE_CHARACTERS), _text(row, "abstract", MAX_ABSTRACT_CHARACTERS)
    public_by = min(filter(None, [published, submitted_by(paper_id)]))
    return StoredPaper(paper_id, title, abstract or None, str(published) if published else None, str(public_by))


def _text(row: Mapping[str, Any], column: str, most: int) -> str:
    value = row[column]
    if isinstance(value, list | dict):
        raise ValueError(f"the {column} must be text, but is {value!r:.60}.")
    return "" if is_blank(value) else one_line(str(value))[:most]


def _read_links(path: Path) -> Iterator[tuple[str, str]]:
    """Yield (citing, cited) pairs of arXiv ids. Invalid ids are skipped: such files are extracted from papers' text."""
    form = "It must be one JSON object in UTF-8 from each arXiv id to the list of those that it cites."
    is_empty = True
    for key, references in json_entries(path, list, form):
        if citing := find_arxiv_id(key):
            is_empty = False
            yield from ((citing, cited) for cited in map(find_arxiv_id, references) if cited)
    if is_empty:
        raise DataError(f"{path} has no arXiv id as a key. {form}")
