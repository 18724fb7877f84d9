"""A BM25 index of English text on disk, built from a stream and searched without loading it."""

import json
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from agent_r1 import files
from agent_r1.data.columns import encodable
from agent_r1.errors import ConfigError, DataError

FORMAT_VERSION = 1
MARKER = "agent_r1.json"
ANALYZER = "english"
WRITER_BYTES = 128_000_000
MAX_WORD_BYTES = 40
MAX_QUERY_CHARACTERS = 4096
"""The length at which a query is cut."""
SCORE_DECIMALS = 4
"""The decimals to which scores are rounded. Further ones depend on the order in which the terms were added up."""


class Hit(NamedTuple):
    id: str
    score: float


def build_text_index(folder: Path, documents: Iterable[tuple[str, str]]) -> int:
    """Index (id, text) pairs and count them. The folder appears whole, in place of an earlier index."""
    if folder.exists() and not (folder / MARKER).is_file():
        raise DataError(f"{folder} exists and is not a search index. Move it away.")
    tantivy = _tantivy()
    schema = tantivy.SchemaBuilder()
    schema.add_bytes_field("id", stored=True)
    schema.add_unsigned_field("position", fast=True)
    schema.add_text_field("text", tokenizer_name=ANALYZER, index_option="freq")
    with files.atomic(folder) as partial:
        partial.mkdir()
        index = tantivy.Index(schema.build(), str(partial))
        index.register_tokenizer(ANALYZER, _analyzer())
        count = _write(index, documents)
        (partial / MARKER).write_text(json.dumps({"format": FORMAT_VERSION}), encoding="utf-8")
        if folder.exists():
            files.remove(folder)
    return count


class TextIndex:
    """A full-text index that `build_text_index` wrote. Any number of threads may search at once."""

    def __init__(self, folder: Path) -> None:
        self._tantivy = _tantivy()
        try:
            if json.loads((folder / MARKER).read_bytes()) != {"format": FORMAT_VERSION}:
                raise ValueError("another version of agent_r1 wrote it")
            index = self._tantivy.Index.open(str(folder))
            index.config_reader("manual")
        except (OSError, ValueError) as error:
            raise DataError(f"The search index {folder} cannot be opened ({error}). Build it again.") from error
        self._schema, self._searcher = index.schema, index.searcher()

    def __len__(self) -> int:
        return self._searcher.num_docs

    def search(self, query: str, limit: int) -> list[Hit]:
        """The best documents with any of the query's words. Of equal scores, the one indexed first comes first."""
        limit = min(limit, len(self))
        if limit <= 0:
            return []
        found = self._with_ties(self._any_word(query), limit)
        positions = self._searcher.fast_field_values("position", [address for _, address in found])
        ranked = sorted(zip(found, positions, strict=True), key=lambda pair: (-pair[0][0], pair[1]))
        return [Hit(self._searcher.doc(address)["id"][0].decode(), score) for (score, address), _ in ranked[:limit]]

    def _any_word(self, query: str) -> Any:
        """A query that matches any word of the text. It is built from terms, so nothing is read as query syntax."""
        tantivy = self._tantivy
        words = Counter(_analyzer().analyze(encodable(query[:MAX_QUERY_CHARACTERS])))
        clauses = []
        for word, count in sorted(words.items()):
            term = tantivy.Query.term_query(self._schema, "text", word, "freq")
            clauses.append((tantivy.Occur.Should, tantivy.Query.boost_query(term, count)))
        return tantivy.Query.boolean_query(clauses)

    def _with_ties(self, query: Any, limit: int) -> list[tuple[float, Any]]:
        """The best `limit` hits, and all that tie with the last: tantivy's own order of ties differs between builds."""
        wanted = 2 * limit
        while True:
            hits = self._searcher.search(query, wanted, count=False).hits
            found = [(round(score, SCORE_DECIMALS), address) for score, address in hits]
            if len(found) < wanted or found[-1][0] < found[limit - 1][0]:
                return found
            wanted *= 8


def _write(index: Any, documents: Iterable[tuple[str, str]]) -> int:
    tantivy, count = _tantivy(), 0
    writer = index.writer(WRITER_BYTES, num_threads=1)
    try:
        for name, text in documents:
            document = tantivy.Document(text=encodable(text))
            document.add_bytes("id", name.encode())
            document.add_unsigned("position", count)
            writer.add_document(document)
            count += 1
        writer.commit()
    finally:
        writer.wait_merging_threads()
    return count


def _analyzer() -> Any:
    tantivy = _tantivy()
    builder = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple())
    for step in (
        tantivy.Filter.remove_long(MAX_WORD_BYTES),
        tantivy.Filter.lowercase(),
        tantivy.Filter.ascii_fold(),
        tantivy.Filter.stopword("english"),
        tantivy.Filter.stemmer("english"),
    ):
        builder = builder.filter(step)
    return builder.build()


def _tantivy() -> ModuleType:
    try:
        import tantivy
    except ImportError as error:
        raise ConfigError(f"Text search needs tantivy. Run: {sys.executable} -m pip install tantivy") from error
    return tantivy
