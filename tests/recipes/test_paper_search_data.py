"""Reading queries and papers for the paper_search recipe."""

import gzip
import json
import sqlite3
from contextlib import closing
from datetime import date

import pandas as pd
import pytest

from agent_r1 import cli
from agent_r1.data.task_split import load_tasks
from agent_r1.data.tasks import load_training_tasks
from agent_r1.errors import DataError
from recipes.paper_search.data_preprocess.rows import read_queries
from recipes.paper_search.env.corpus import Corpus, Period
from recipes.paper_search.papers import find_arxiv_id
from tests.helpers.modelscope import serve_release
from tests.helpers.paper_search import PAPERS, QUERIES, prepare, settings, write_raw
from tests.helpers.support import configure, write_jsonl


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (2210.0566, "2210.05660"),
        (805.051, "0805.0510"),
        ("1412.698", "1412.6980"),
        (" arXiv:2210.05663v12 ", "2210.05663"),
        ("https://arxiv.org/pdf/solv-int/9901001v2.pdf", "solv-int/9901001"),
        ("math.GT/0309136", "math/0309136"),
        *((wrong, None) for wrong in ("2213.05663", "1412.69801", 2210.056640625, "2210,05663", 2210, "", None)),
    ],
)
def test_arxiv_ids(given, expected):
    assert find_arxiv_id(given) == expected


def test_queries_read_the_same_from_a_spreadsheet_and_once_prepared(tmp_path):
    expected = read_queries(write_jsonl(tmp_path / "raw.jsonl", QUERIES[:1]))
    assert (expected[0].answers, expected[0].cutoff) == (["2001.00010", "1901.00010", "2101.00010"], date(2023, 6, 15))
    pd.json_normalize(QUERIES[:1]).rename(columns=str.title).to_csv(tmp_path / "sheet.csv", sep=";", index=False)
    assert read_queries(tmp_path / "sheet.csv") == expected
    assert read_queries(prepare(tmp_path, "--source", tmp_path / "sheet.csv") / "train.parquet") == expected
    train, val = load_tasks(
        configure(
            *settings(
                tmp_path, f"data.train_files={tmp_path / 'sheet.csv'}", f"data.val_files={tmp_path / 'train.parquet'}"
            )
        ),
        print,
    )
    assert train[0].metadata == val[0].metadata


@pytest.mark.parametrize(
    ("option", "change", "message"),
    [
        ("--source", {"question": ["x"]}, "question must be text"),
        ("--source", {"question": "x" * 2001}, "Shorten it to 2000"),
        ("--source", {"answer_arxiv_id": ["Attention"]}, "'Attention', which is no arXiv id"),
        ("--source", {"source_meta": {"published_time": "01/02/2024"}}, "like 2024-10-31"),
        ("--source", {"source_meta": "soon"}, "source_meta must be"),
        ("--corpus", {"arxiv_id": "10.1093/mind"}, "no arXiv id"),
        ("--corpus", {"title": ""}, "'title' is empty"),
        ("--corpus", {"references": [7]}, "references has 7"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_written(tmp_path, capsys, option, change, message):
    good = (QUERIES if option == "--source" else PAPERS)[0]
    with pytest.raises(SystemExit):
        prepare(tmp_path / "data", option, write_jsonl(tmp_path / "rows.jsonl", [good, good | change]))
    error = capsys.readouterr().err
    assert "rows.jsonl, line 2" in error and message in error and not list(tmp_path.glob("data/[!.]*"))


def test_arxivs_snapshot_with_a_file_of_links(tmp_path, capsys):
    rows = [
        {"id": each, "title": "A\n  title", "abstract": " Text. "} for each in (704.001, "hep-th/9901001", "0704.0010")
    ]
    snapshot, links = write_jsonl(tmp_path / "snapshot.json", rows), tmp_path / "links.json.gz"
    links.write_bytes(gzip.compress(json.dumps({"0704.0010v1": ["hep-th/9901001v2", "1111.1111", "junk"]}).encode()))
    corpus = Corpus(prepare(tmp_path, "--corpus", snapshot, "--links", links))
    assert "2 papers (1 repeated ids left out) and 1 links" in capsys.readouterr().out
    assert corpus.linked("hep-th/9901001", "citing", 9, 0, Period()) == [
        ("0704.0010", "A title", "Text.", None, "2007-04-30")
    ]
    with pytest.raises(SystemExit):
        prepare(tmp_path, "--corpus", snapshot, "--links", snapshot, "--overwrite")
    assert "must be one JSON object" in capsys.readouterr().err and len(Corpus(tmp_path)) == 2


def test_a_corpus_is_replaced_only_on_request(tmp_path, capsys):
    with pytest.raises(DataError, match="dataset pull paper_search --corpus"):
        Corpus(tmp_path)
    raw, few = write_raw(tmp_path / "raw"), write_jsonl(tmp_path / "few.jsonl", PAPERS[:4])
    for _ in range(2):
        prepare(tmp_path, "--source", raw)
    with pytest.raises(SystemExit):
        prepare(tmp_path, "--corpus", few)
    assert "--overwrite" in capsys.readouterr().err and len(Corpus(tmp_path)) == 80
    prepare(tmp_path, "--source", raw, "--corpus", few, "--overwrite", "--answerable")
    assert [query.qid for query in read_queries(tmp_path / "test.parquet")] == ["volcanoes"]
    with closing(sqlite3.connect(tmp_path / "corpus/papers.sqlite")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(DataError, match="another version"):
        Corpus(tmp_path)


def test_without_test_queries_some_are_held_out(tmp_path):
    prepare(tmp_path, "--source", write_jsonl(tmp_path / "mine.jsonl", QUERIES))
    assert [len(tasks) for tasks in load_tasks(configure(*settings(tmp_path)), print)] == [18, 2]


def test_the_releases_queries_are_fetched_and_have_no_labels(tmp_path):
    row = {"data_source": "bytedance/pasa", "agent_name": "paper_search_agent", "extra_info": {"index": 0}}
    row |= {"reward_model": {"style": "rule", "ground_truth": None}}
    rows = [row | {"prompt": [{"role": "user", "content": f"Any on {topic}?"}]} for topic in "abcd"]
    splits = {"train": rows[:3], "test": rows[3:]}
    files = {f"pasa/{name}.parquet": pd.DataFrame(own).to_parquet() for name, own in splits.items()}
    with serve_release(files, tmp_path) as release:
        assert len(read_queries(prepare(tmp_path / "pulled") / "train.parquet")) == 3
        train, val = load_tasks(configure(*settings(tmp_path / "fetched")), print)
    assert (len(train), len(val), val[0].ground_truth, len(release.downloads)) == (3, 1, None, 4)
    with pytest.raises(DataError, match="row 1: recipe.reward=labels needs the query's answers"):
        load_tasks(configure(*settings(tmp_path / "fetched", "recipe.reward=labels")), print)


def test_a_run_reads_answers_and_dates_under_a_spreadsheets_headers(tmp_path):
    (tmp_path / "q.csv").write_text("Question,Answer arXiv ID,Published Time\nWhich?,2001.00001,20240131\n")
    (task,) = load_training_tasks(configure("recipe=paper_search", f"data.train_files={tmp_path / 'q.csv'}"), print)
    assert (task.ground_truth, task["extra_info"]["cutoff"]) == (["2001.00001"], "2024-01-31")


def test_training_queries_that_an_earlier_pull_holds_out_are_refused(tmp_path, capsys):
    for name, questions in {"train": "One?", "test": "Two?", "all": "One?\nTwo?"}.items():
        (tmp_path / f"{name}.csv").write_text(f"question\n{questions}\n")
    pull = ["dataset", "pull", "paper_search", "--local_save_dir", str(tmp_path / "out"), "--source"]
    assert cli.main([*pull, str(tmp_path)]) == 0
    with pytest.raises(SystemExit):
        cli.main([*pull, str(tmp_path / "all.csv")])
    assert "1 of the training queries are also in" in capsys.readouterr().err
