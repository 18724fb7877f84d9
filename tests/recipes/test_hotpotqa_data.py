"""HotpotQA's raw files, the release, indexes and the retriever."""

import asyncio
import json
import re
import shutil
import threading

import faiss
import numpy as np
import pytest

from agent_r1.data.task_split import load_tasks
from agent_r1.data.tasks import load_training_tasks
from agent_r1.episodes.flows import FlowFactory
from agent_r1.errors import DataError
from recipes.hotpotqa.data_preprocess import process_hotpotqa
from recipes.hotpotqa.env import build_index, build_retrieval_corpus, loading, retriever
from recipes.hotpotqa.env.corpus import Corpus
from recipes.hotpotqa.env.encoder import RELEASE_ENCODER, Encoder, load_encoder
from recipes.hotpotqa.env.index import load_index
from tests.helpers.hotpotqa import RECORDS, build, pull, save_encoder, write_raw
from tests.helpers.hub import parquet_bytes, serve_dataset
from tests.helpers.modelscope import serve_release
from tests.helpers.support import configure, write_jsonl

CORPUS = "hotpotqa_corpus/hpqa_corpus.jsonl"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("models") / "bge-large-en-v1.5")


@pytest.fixture(scope="module")
def built(encoder, tmp_path_factory):
    return build(write_raw(tmp_path_factory.mktemp("raw")), tmp_path_factory.mktemp("data"), encoder)


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built / "hotpotqa_corpus", tmp_path / "hotpotqa_corpus")


@pytest.fixture(autouse=True)
def release(built, tmp_path, monkeypatch):
    """In the published layout, whose rows have no aliases and whose index has no record."""
    row = {"data_source": "hotpotqa_distractor"}
    row |= {"reward_model": {"style": "rule", "ground_truth": "Author3"}, "extra_info": {"index": 0}}
    asked = {"train": "Who wrote Book3?", "validation": "Whose is Book3?", "musique_validation": "Book3 is by whom?"}
    rows = {name: row | {"prompt": [{"role": "user", "content": question}]} for name, question in asked.items()}
    files = {f"hotpotqa/{name}.parquet": parquet_bytes([own]) for name, own in rows.items()}
    files |= {name: (built / name).read_bytes() for name in (CORPUS, "hotpotqa_corpus/index.bin")}
    monkeypatch.chdir(tmp_path)
    with serve_release(files | {"hotpotqa_corpus/hpqa_corpus.npy": b"cache"}, tmp_path / "sdk") as served:
        yield served


def start(*overrides):
    """What a run does before it loads the model."""
    config = configure("recipe=hotpotqa", *overrides)
    train, val = load_tasks(config, print)
    FlowFactory(config.actor_rollout_ref.rollout.agent).check(train + val)
    return train, val


def opened(folder, encoder=None):
    corpus = Corpus(folder / "hpqa_corpus.jsonl")
    return retriever.Retriever(corpus, *load_index(corpus, encoder, "cpu"), 3)


def titles(searcher, *queries):
    async def search():
        return await asyncio.gather(*map(searcher.search, queries))

    return [hits[0].title for hits in asyncio.run(search())]


def hub_layout(record):
    names, sentences = zip(*record["context"], strict=True)
    fields = {key: record[key] for key in ("question", "answer", "type", "level")}
    return fields | {"id": record["_id"], "context": {"title": list(names), "sentences": list(sentences)}}


def test_the_hugging_face_layout_gives_what_the_official_one_does(built, tmp_path):
    (tmp_path / "copy/distractor").mkdir(parents=True)
    files = {
        f"distractor/{split}-00000-of-00001.parquet": parquet_bytes([*map(hub_layout, records)])
        for split, records in (("train", RECORDS[:20]), ("validation", RECORDS[20:]))
    }
    for name, data in files.items():
        (tmp_path / "copy" / name).write_bytes(data)
    pull("--source", "copy", "--no_index", "--local_save_dir", "a")
    with serve_dataset("hotpotqa/hotpot_qa", files, tmp_path / "hub") as python:
        python("-m", process_hotpotqa.__name__, "--huggingface", "--no_index", "--local_save_dir=b").check_returncode()
    for target in "ab":
        for name in (CORPUS, "hotpotqa/train.parquet", "hotpotqa/validation.parquet"):
            assert (tmp_path / target / name).read_bytes() == (built / name).read_bytes()
    corpus = Corpus(built / CORPUS)
    assert len(corpus) == 49 and corpus.read([0]) == [(0, "Book0", "It is a novel. Its writer is Author0.")]


def test_the_real_sample_leaves_out_the_fullwiki_file(real_data, tmp_path):
    pull("--source", real_data / "hotpotqa", "--no_index")
    train, val = load_tasks(configure("recipe=hotpotqa", "data.val_max_samples=-1"), print)
    assert (len(train), len(val), len(Corpus(tmp_path / "data/corpus" / CORPUS))) == (240, 160, 3967)
    raw = load_training_tasks(
        configure("recipe=hotpotqa", f"data.train_files={real_data}/hotpotqa/hotpot_train_v1.1.json"), print
    )
    assert [(t.messages, t.ground_truth) for t in raw] == [(t.messages, t.ground_truth) for t in train]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(RECORDS[:3])[:-30], "line 1: not valid JSON"),
        (json.dumps([RECORDS[0], RECORDS[1] | {"answer": None}]), "row 2: the column 'answer' is empty"),
        (json.dumps(RECORDS[0] | {"context": ["text"]}), "line 1: the record needs a 'context'"),
        (json.dumps(RECORDS[0] | {"evidences": []}), "Add --dataset 2wikimultihopqa"),
        ("[]", "is empty"),
    ],
)
def test_a_faulty_raw_file_is_named_and_nothing_is_written(tmp_path, capsys, text, message):
    (tmp_path / "train.json").write_text(text)
    with pytest.raises(SystemExit):
        pull("--source", "train.json", "--no_index")
    assert message in capsys.readouterr().err and not [path for path in tmp_path.glob("data/**/*") if path.is_file()]


def test_pull_takes_only_its_part_of_the_release_and_a_run_uses_it(release, encoder, tmp_path):
    pull()
    assert sorted(release.downloads) == sorted(name for name in release.files if not re.search("musique|npy", name))
    assert start(f"recipe.embedding_model_name={encoder}")[0][0].ground_truth == "Author3"
    assert titles(opened(tmp_path / "data/corpus/hotpotqa_corpus", encoder), "Book3") == ["Book3"]


def test_a_run_fetches_the_questions_and_names_the_command_for_the_corpus(release):
    with pytest.raises(DataError, match=r"\(2.4 GB\):\n.*agent-r1 dataset pull hotpotqa\n"):
        start()
    assert release.downloads == ["hotpotqa/train.parquet", "hotpotqa/validation.parquet"]


def test_a_missing_corpus_for_cross_evaluation_shows_at_the_start(built, tmp_path):
    shutil.copytree(built, tmp_path / "data/corpus")
    with pytest.raises(DataError, match=r"\(650 MB\):\n.* pull hotpotqa --dataset musique\n"):
        start("recipe.cross_eval=[musique]")


def test_own_questions_are_not_mixed_with_the_releases_and_a_small_index_is_built(
    release, encoder, tmp_path, monkeypatch
):
    pull("--source", write_jsonl(tmp_path / "mine.jsonl", RECORDS), "--no_index")
    with monkeypatch.context() as patch, pytest.raises(DataError, match="49 passages:\n.*env.build_index --corpus_dir"):
        patch.setattr(loading, "SMALL_CORPUS_PASSAGES", 10)
        start()
    train, val = start(f"recipe.embedding_model_name={encoder}")
    assert (len(train), len(val)) == (22, 2) and not release.requests


def test_an_index_without_a_record_counts_as_bge_large(folder, encoder, tmp_path, monkeypatch):
    (folder / "index.json").unlink()
    with pytest.raises(DataError, match="counts as built with the encoder BAAI/bge-large-en-v1.5"):
        opened(folder, "sentence-transformers/all-MiniLM-L6-v2")
    with pytest.raises(DataError, match="49 vectors of 256 dimensions.* gives 8 dimensions"):
        opened(folder, save_encoder(tmp_path / "bge-large-en-v1.5", dimension=8))
    monkeypatch.setattr(
        "recipes.hotpotqa.env.index.load_encoder",
        lambda name, *_: {RELEASE_ENCODER: load_encoder(encoder, "cpu")}[name],
    )
    assert titles(opened(folder), "Book3") == ["Book3"]


def test_another_encoder_is_refused_and_a_moved_one_is_not(folder, encoder, tmp_path):
    with pytest.raises(DataError, match=f"was built with the encoder {encoder}, and .*other is another"):
        opened(folder, save_encoder(tmp_path / "other", seed=1))
    assert titles(opened(folder, str(shutil.copytree(encoder, tmp_path / "moved"))), "Book3") == ["Book3"]


def test_linked_files_work_as_they_are(folder, tmp_path):
    (links := tmp_path / "links").mkdir()
    for name in ("hpqa_corpus.jsonl", "index.bin"):
        (links / name).symlink_to(folder / name)
    assert titles(opened(links), "Author5") == ["Author5"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("hpqa_corpus.jsonl", lambda data: data.replace(b"Town3", b"Town4"), "has changed since it was indexed"),
        ("hpqa_corpus.jsonl", lambda data: data[:-9], "passage 49: each line must be a JSON object"),
        ("index.bin", lambda data: data[:-9], "describes another index"),
        ("index.bin", lambda data: b"oops" + data[4:], "is not a whole faiss index"),
        ("index.json", lambda data: data.replace(b'"format":1', b'"format":2'), "from a newer agent_r1"),
    ],
)
def test_damaged_files_are_refused(folder, name, change, message):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(DataError, match=message):
        opened(folder)


def test_what_exists_is_replaced_only_on_request(folder, encoder, tmp_path, capsys):
    approximate = ["--corpus_dir", str(folder), "--embedding_model_name", encoder, "--index_type", "approximate"]
    fewer = ["--corpus_dir", str(folder), "--source", str(write_jsonl(tmp_path / "a.jsonl", RECORDS[:20]))]
    for main, options in ((build_retrieval_corpus.main, fewer), (build_index.main, approximate)):
        with pytest.raises(SystemExit):
            main(options)
        assert "Add --overwrite" in capsys.readouterr().err
        main([*options, "--overwrite"])
    index = faiss.read_index(str(folder / "index.bin"))
    assert isinstance(index, faiss.IndexIVF) and index.ntotal == 41
    books = [f"Book{number}" for number in range(20)]
    assert titles(opened(folder), *books) == books


def test_an_interrupted_build_resumes(folder, built, encoder, monkeypatch, capsys):
    (folder / "index.bin").unlink()
    encode, batches = Encoder.passages, []

    def interrupted_once(self, passages):
        batches.append(passages[0].id)
        if len(batches) == 3:
            raise KeyboardInterrupt
        return encode(self, passages)

    monkeypatch.setattr(build_index, "SHARD_PASSAGES", 10)
    monkeypatch.setattr(Encoder, "passages", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        build_index.build_index(folder, encoder)
    assert not (folder / "index.bin").exists()
    for _ in range(2):
        build_index.build_index(folder, encoder)
    assert batches == [0, 10, 20, 20, 30, 40] and "20/49" in capsys.readouterr().err
    assert (folder / "index.bin").read_bytes() == (built / "hotpotqa_corpus/index.bin").read_bytes()


def test_queries_are_batched_and_cached_while_the_event_loop_runs_on(folder, monkeypatch):
    searcher, encode, batches = opened(folder), Encoder.queries, []
    busy, go_on = threading.Event(), threading.Event()

    def held_up(self, texts):
        batches.append(texts)
        busy.set()
        assert go_on.wait(30)
        return encode(self, texts)

    async def episodes():
        impatient = asyncio.ensure_future(searcher.search("Book0"))
        await asyncio.to_thread(busy.wait, 30)
        others = asyncio.gather(*(searcher.search(f"Book{number % 4}") for number in range(16)))
        impatient.cancel()
        await asyncio.sleep(0)
        go_on.set()
        return [hits[0].title for hits in await others]

    monkeypatch.setattr(Encoder, "queries", held_up)
    assert asyncio.run(episodes()) == ["Book0", "Book1", "Book2", "Book3"] * 4
    assert titles(searcher, "Book2") == ["Book2"] and batches == [["Book0"], ["Book1", "Book2", "Book3"]]


def test_queries_of_mixed_lengths_keep_their_own_vectors(encoder):
    texts = [f"Book{number} " + "novel " * (number * 37 % 200) for number in range(24)]
    model = load_encoder(encoder, "cpu")
    assert model.queries(texts) == pytest.approx(np.concatenate([model.queries([text]) for text in texts]), abs=1e-5)


def test_the_cache_does_not_grow_with_the_number_of_queries(folder, monkeypatch):
    monkeypatch.setattr(retriever, "CACHED_QUERIES", 20)
    searcher = opened(folder)
    assert titles(searcher, *(f"Book3 {number}" for number in range(200))) == ["Book3"] * 200
    assert searcher._request.cache_info().currsize == 20
