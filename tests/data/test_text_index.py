import json
import math
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_r1.data import text_index
from agent_r1.data.text_index import TextIndex, build_text_index
from agent_r1.errors import ConfigError, DataError

WORDS = [f"w{number}" for number in range(60)]


def indexed(folder, documents):
    build_text_index(folder / "index", iter(documents))
    return TextIndex(folder / "index")


def bm25(texts, query):
    documents = [text.split() for text in texts]
    mean_length = sum(map(len, documents)) / len(documents)
    scores = [0.0] * len(documents)
    for word in query.split():
        having = sum(word in document for document in documents)
        idf = math.log(1 + (len(documents) - having + 0.5) / (having + 0.5))
        for number, document in enumerate(documents):
            count = document.count(word)
            scores[number] += idf * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * len(document) / mean_length))
    return scores


def test_scores_are_those_of_the_bm25_formula_from_any_thread(tmp_path):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=rng.randint(3, 30))) for _ in range(300)]
    index = indexed(tmp_path, [(str(number), text) for number, text in enumerate(texts)])
    queries = [" ".join(rng.choices(WORDS, k=rng.randint(1, 12))) for _ in range(40)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda query: index.search(query, 10), queries))
    for query, hits in zip(queries, results, strict=True):
        expected = bm25(texts, query)
        assert [hit.score for hit in hits] == pytest.approx(sorted(expected, reverse=True)[:10], abs=1e-3)
        assert [hit.score for hit in hits] == pytest.approx([expected[int(hit.id)] for hit in hits], abs=1e-3)


def test_ties_keep_the_order_of_indexing_across_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(text_index, "WRITER_BYTES", 15_000_000)
    documents = [(str(n), f"{'lamp' if n % 100 == 0 else 'sofa'} a{n} b{n} c{n} d{n}") for n in range(40_000)]
    index = indexed(tmp_path, documents)
    assert len(json.loads((tmp_path / "index/meta.json").read_text())["segments"]) > 1
    assert [hit.id for hit in index.search("lamp", 5)] == ["0", "100", "200", "300", "400"]


@pytest.mark.parametrize("query", ["-Shoes", 'text:"shoe', "NOT shoe*", "(shoe^9 AND zebra", "shöe \ud800\0"])
def test_a_query_is_only_words(tmp_path, query):
    index = indexed(tmp_path, [("a", "running shoes \ud800"), ("b", "a hat")])
    assert [hit.id for hit in index.search(query, 10**12)] == ["a"]


def test_nothing_to_find(tmp_path):
    index = indexed(tmp_path, [("a", "the hat")])
    assert index.search("", 5) == index.search("the *", 5) == index.search("hat", 0) == []
    assert indexed(tmp_path, []).search("hat", 5) == []


def test_a_failed_build_leaves_the_earlier_index(tmp_path):
    def broken():
        yield "b", "hat"
        raise DataError("row 2")

    indexed(tmp_path, [("a", "hat")])
    with pytest.raises(DataError, match="row 2"):
        build_text_index(tmp_path / "index", broken())
    assert [path.name for path in tmp_path.iterdir()] == ["index"]
    assert TextIndex(tmp_path / "index").search("hat", 5)[0].id == "a"


def test_what_is_not_an_index_is_refused(tmp_path, monkeypatch):
    with pytest.raises(DataError, match="cannot be opened"):
        TextIndex(tmp_path)
    with pytest.raises(DataError, match="Move it away"):
        build_text_index(tmp_path, [])
    indexed(tmp_path, [])
    (tmp_path / "index" / text_index.MARKER).write_text('{"format": 2}')
    with pytest.raises(DataError, match="another version"):
        TextIndex(tmp_path / "index")
    monkeypatch.setitem(sys.modules, "tantivy", None)
    with pytest.raises(ConfigError, match="pip install tantivy"):
        TextIndex(tmp_path / "index")
