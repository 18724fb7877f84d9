"""Every reader of users' files, against the ways in which people and their tools save them."""

import csv
import gzip
import io
import json
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import pytest

from agent_r1.config.load import load_config
from agent_r1.data import json_rows
from agent_r1.data.documents import read_passages
from agent_r1.data.generation import _read_examples
from agent_r1.data.splits import subsets_by_name, subsets_in_card
from agent_r1.data.tables import iter_rows, read_rows, write_rows
from agent_r1.data.tasks import load_training_tasks
from agent_r1.episodes.flows import _read_declarations
from agent_r1.errors import ConfigError, DataError
from recipes.alfworld.data_preprocess.trials import trial_row
from recipes.alfworld.env.games import GameFile
from recipes.countdown.data_preprocess.process_countdown import read_puzzles
from recipes.gsm8k.data_preprocess import process_gsm8k
from recipes.hotpotqa.data_preprocess.raw import find_splits, paragraphs, read_records
from recipes.hotpotqa.env.corpus import Corpus
from tests.helpers.support import configure, write_jsonl

NON_ASCII = "Zoë 北京 👩‍🔧"


@dataclass(frozen=True)
class Habit:
    word: str = "Ann"
    header: Callable = str
    number: Callable = int
    separator: str = ","
    title: str = ""
    text: Callable = str


HABITS = {
    "clean": Habit(),
    "bom": Habit(text=lambda text: "\ufeff" + text),
    "crlf": Habit(text=lambda text: text.replace("\n", "\r\n")),
    "blank lines": Habit(text=lambda text: "\n" + text.replace("\n", "\n\n")),
    "semicolons": Habit(separator=";"),
    "tabs": Habit(separator="\t"),
    "header case": Habit(header=lambda name: name.replace("_", " ").title()),
    "title row": Habit(title="Exported in May, by Ann\n\n"),
    "numbers as text": Habit(number=str),
    "non-ascii": Habit(word=NON_ASCII),
}


def saved_as(suffix, rows, habit):
    rows = [{habit.header(name): value for name, value in row.items()} for row in rows]
    if suffix == "json":
        return json.dumps(rows, ensure_ascii=False, indent=1)
    if suffix == "jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    text = io.StringIO()
    cells = [[json.dumps(value) if isinstance(value, list | dict) else value for value in row.values()] for row in rows]
    quoting = csv.QUOTE_ALL if habit.number is str else csv.QUOTE_MINIMAL
    csv.writer(text, delimiter=habit.separator, lineterminator="\n", quoting=quoting).writerows([rows[0], *cells])
    return text.getvalue()


configured = cache(configure)


def tasks(path, setting):
    config = configured(setting).model_copy(deep=True)
    reader = config.task_reader
    (reader.dataset_file.training.file_path if reader.type else config.data.train_files).append(str(path))
    return load_training_tasks(config, print)


def labelled(setting):
    """Each task's first line, and its label as text."""
    return lambda path: [
        (task.messages[-1]["content"].splitlines()[0], str(task.ground_truth)) for task in tasks(path, setting)
    ]


@dataclass(frozen=True)
class RowReader:
    row: Callable
    """From a word and a way to write numbers."""
    read: Callable
    clean: Callable = lambda word: (f"{word}, how many?", "1250")
    suffixes: list = field(default_factory=lambda: ["csv", "json", "jsonl"])


def question(word, number):
    return {"question": f"{word}, how many?", "answer": number(1250)}


def puzzle(word, number):
    return {"target": number(36), "nums": [number(79), number(17)], "note": word}


ROW_READERS = {
    "verl": RowReader(
        lambda word, number: {"prompt": f"{word}, how many?", "reward_model": {"ground_truth": number(1250)}},
        labelled("recipe=null"),
    ),
    "task reader": RowReader(
        lambda word, number: {"main_query": f"{word}, how many?", "ground_truth": number(1250)},
        labelled("task_reader.type=dataset_file"),
    ),
    "query_file": RowReader(question, _read_examples, lambda word: f"{word}, how many?"),
    "countdown": RowReader(
        puzzle,
        lambda path: [task.ground_truth for task in tasks(path, "recipe=countdown")],
        lambda word: {"target": 36, "numbers": [79, 17]},
    ),
    "countdown --source": RowReader(
        puzzle, lambda path: [each.key for each in read_puzzles([path], None)], lambda word: (36, 17, 79)
    ),
    "gsm8k": RowReader(question, labelled("recipe=gsm8k")),
    "gsm8k --source": RowReader(
        question,
        lambda path: [(row["question"], row["ground_truth"]) for row in process_gsm8k.read_split([path], "single", "")],
    ),
    "hotpotqa": RowReader(question, labelled("recipe=hotpotqa")),
    "hotpotqa --source": RowReader(
        lambda word, number: {"question": "Who?", "context": [[number(1885), [word, "wrote."]]]},
        lambda path: [paragraphs(record) for _, record in read_records(path)],
        lambda word: [("1885", f"{word} wrote.")],
    ),
    "hotpotqa corpus": RowReader(
        lambda word, number: {"title": number(1885), "text": word},
        lambda path: Corpus(path).read(range(len(Corpus(path)))),
        lambda word: (0, "1885", word),
        ["jsonl"],
    ),
}


@pytest.mark.parametrize("habit", HABITS.values(), ids=HABITS)
@pytest.mark.parametrize("reader", ROW_READERS.values(), ids=ROW_READERS)
def test_each_reader_of_rows_gives_the_clean_result(tmp_path, reader, habit):
    for suffix in reader.suffixes:
        path = tmp_path / f"a.{suffix}"
        text = saved_as(suffix, [reader.row(habit.word, habit.number)], habit)
        path.write_bytes(habit.text(habit.title + text).encode())
        if habit.title and suffix != "csv":
            # A title cannot be told from a damaged first row.
            with pytest.raises(DataError, match=rf"a.{suffix}, (line|passage) 1: .*JSON"):
                reader.read(path)
        else:
            assert reader.read(path) == [reader.clean(habit.word)], suffix


def conf(path):
    trainer = load_config(["profile=cpu"], conf=path).trainer
    return trainer.experiment_name, trainer.total_training_steps


def game(path):
    path.with_name("traj_data.json").write_text('{"task_type": "look_at_obj_in_light"}')
    return trial_row(path, "train", 0)["extra_info"]["goal_text"], json.loads(GameFile(path).read())["pddl_domain"]


TEXT_READERS = {
    "conf.yaml": (
        "trainer:\n  experiment_name: WORD\n  total_training_steps: NUMBER\n",
        conf,
        lambda word: (word, 12),
    ),
    "flows.yaml": (
        "- name: WORD\n  _target_: a.B\n",
        lambda path: _read_declarations(str(path)),
        lambda word: {word: {"_target_": "a.B"}},
    ),
    "README.md": (
        "---\nconfigs:\n- config_name: WORD\n  data_files: a.csv\n---\n",
        lambda path: subsets_in_card(path, ["a.csv"]),
        lambda word: {word: {"train": ["a.csv"]}},
    ),
    "notes.txt": (
        "WORD wrote this.\nAnd then this.\n",
        lambda path: read_passages([str(path)], 25),
        lambda word: [f"{word} wrote this.", "And then this."],
    ),
    "game.tw-pddl": (
        '{"solvable": true, "pddl_domain": "d", "pddl_problem": "p",\n"grammar": "Your task is to: find WORD"}\n',
        game,
        lambda word: (f"find {word}", "d"),
    ),
}


@pytest.mark.parametrize("habit", ["bom", "crlf", "blank lines", "numbers as text", "non-ascii"])
@pytest.mark.parametrize("name", TEXT_READERS)
def test_each_reader_of_text_gives_the_clean_result(tmp_path, name, habit):
    (template, read, clean), habit = TEXT_READERS[name], HABITS[habit]
    text = template.replace("WORD", habit.word).replace("NUMBER", json.dumps(habit.number(12)))
    (tmp_path / name).write_bytes(habit.text(text).encode())
    assert read(tmp_path / name) == clean(habit.word)


@pytest.mark.parametrize(
    ("recipe", "name", "text", "expected"),
    [
        ("gsm8k", "a.csv", "Question, and what it gives\nquestion,answer\nQ,7E+00\n", [("Q", "7")]),
        ("gsm8k", "a.jsonl", '{"question": "Q", "answer": 1e-05}', [("Q", "0.00001")]),
        ("hotpotqa", "a.csv", "question,answer\nQ,A\n\ufeffquestion,answer\nR,B\n", [("Q", "A"), ("R", "B")]),
        ("hotpotqa", "a.jsonl", '{"question": "Q", "answer": 1885.0}\n\ufeff{"question": NaN}', [("Q", "1885")]),
        ("null", "a.csv", "```csv\nquestion,answer\nQ,A\n```\n", [("Q", "A")]),
        ("null", "a.tsv", "prompt\nOne, two\n", [("One, two", "None")]),
        ("null", "a.csv", 'prompt\n"Q\nprompt,ability\n"\n', [("Q", "None")]),
        ("null", "a.csv", 'prompt\n"[\n {""role"": ""user"", ""content"": 5}\n]"\n', [("5", "None")]),
        ("null", "a.json", '[{"prompt": "Q", "reward_model": {"Ground Truth": 7}}]', [("Q", "7")]),
    ],
)
def test_what_could_be_misread_is_not(tmp_path, recipe, name, text, expected):
    (tmp_path / name).write_bytes(text.encode())
    assert labelled(f"recipe={recipe}")(tmp_path / name) == expected


def test_roles_and_aliases_are_understood(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": [{"Role": " User", "Content": "Q"}]}])
    assert tasks(path, "recipe=null")[0].messages == [{"role": "user", "content": "Q"}]
    write_jsonl(path, [{"question": "Q", "answer": "A", "Answer Aliases": '["B", "C"]'}])
    assert tasks(path, "recipe=hotpotqa")[0].metadata["extra_info"]["answers"] == ["A", "B", "C"]


@pytest.mark.parametrize(
    ("recipe", "name", "content", "message"),
    [
        ("countdown", "a.csv", b"target;nums\n5;1,250 3\n", "line 2: .* a comma may be part of a number"),
        ("countdown", "a.csv", b'target,nums\n5,"2,00;3,00"\n', "line 2: .* a comma may be part of a number"),
        ("gsm8k", "a.csv", b"question;answer\nQ;2,5\n", "line 2: the answer must be a number"),
        ("gsm8k", "a.csv", b"question,answer\nQ,1.23457E+11\n", "line 2: the answer must be a number"),
        ("gsm8k", "a.csv", b'question,answer\nQ,1\n"R,2\nS,3\n', "line 3: .* starts with a quote"),
        ("gsm8k", "a.jsonl", b'{"question": NaN, "answer": 1}', "line 1: the column 'question' is empty"),
        ("gsm8k", "a.jsonl", rb'{"question": "\ud800", "answer": 1}', "line 1: .* half of a character"),
        ("null", "a.jsonl", b'{"prompt": [{"role": "user", "content": null}]}', "line 1: .* has no content"),
        ("null", "a.csv", b'prompt\n"[{""a"":' + b"[" * 50_000 + b'"', "line 2: .* not valid JSON"),
        ("null", "a.jsonl.gz", gzip.compress(b'{"prompt": "Q"}')[:-9], "cannot be read"),
        ("null", "a.parquet.gz", gzip.compress(b"PAR1"), "unknown kind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_damaged_is_named(tmp_path, recipe, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        tasks(tmp_path / name, f"recipe={recipe}")


def test_aliases_that_multiply_are_refused(tmp_path):
    lines = [f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]" for level in range(15)]
    (tmp_path / "a.yaml").write_text("\n".join(["a0: &a0 [1, 1]", *lines]))
    with pytest.raises(ConfigError, match="over 20,000 values"):
        conf(tmp_path / "a.yaml")


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl"])
def test_a_gzipped_file_gives_the_same_rows(tmp_path, suffix):
    content = ("\ufeff" + saved_as(suffix, [question(NON_ASCII, str)], Habit())).encode()
    plain, packed = tmp_path / f"a.{suffix}", tmp_path / f"a.{suffix}.GZ"
    plain.write_bytes(content)
    packed.write_bytes(gzip.compress(content))
    assert read_rows(packed, ["question"]) == read_rows(plain, ["question"])


def test_a_split_in_two_formats_is_read_once(tmp_path):
    names = ["train.jsonl", "train.jsonl.gz", "train.csv"]
    for name in names:
        (tmp_path / name).touch()
    once = {"train": [tmp_path / "train.jsonl"]}
    assert process_gsm8k.find_splits(tmp_path) == find_splits(tmp_path, "train") == once
    assert subsets_by_name([*names, "test.csv.gz"]) == {"": {"train": ["train.jsonl"], "test": ["test.csv.gz"]}}


def outcome(path):
    try:
        return repr(read_rows(path, ["a"]))
    except DataError as error:
        return str(error)


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff [{"A": [1.5, 1e3, 100000000000000000000000, {"b": "é\\n"}]}, {}, {"a": true}]',
        '[{"a": 1}, {"a": NaN, "b": 1}, {"a": 3}]',
        '[{"a": 1},\n{"a": 2},\n]',
        '[{"a": 1}] [{"a": 2}]',
        '[{"a": 1}, 2]',
        "[      ]",
    ],
)
def test_a_streamed_list_gives_the_same_rows_and_errors(tmp_path, monkeypatch, text):
    (path := tmp_path / "a.json").write_bytes(text.encode())
    whole = outcome(path)
    monkeypatch.setattr(json_rows, "STREAM_FROM_CHARACTERS", 4)
    assert outcome(path) == whole


def test_a_streamed_list_has_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "STREAM_FROM_CHARACTERS", 4)
    monkeypatch.setattr(json_rows, "MAX_UNSTREAMED_CHARACTERS", 8)
    for text, message in (("[" * 10_000, "nests more than 500"), ('[{"a": 1}, {"a": NaN}]', "row 2: not valid JSON")):
        (path := tmp_path / "a.json").write_text(text)
        assert message in outcome(path)


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl", "parquet"])
def test_rows_are_not_held_in_memory(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(json_rows, "STREAM_FROM_CHARACTERS", 1000)
    rows, path = [{"text": f"{number:02000}"} for number in range(6000)], tmp_path / f"a.{suffix}"
    write_rows(rows, path) if suffix == "parquet" else path.write_text(saved_as(suffix, rows, Habit()))
    tracemalloc.start()
    try:
        count = sum(1 for _ in iter_rows(path, ["text"]))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 6000 and peak < 6e6


@pytest.mark.parametrize("title", ["Data Source,Kaggle", "Task ID,17"])
def test_a_title_or_an_own_column_that_reads_like_one_of_ours_stays_what_it_is(title, tmp_path):
    (tmp_path / "a.csv").write_text(f"{title}\nquestion,answer,Agent Name\nWho?,Me,Bond\n")
    reader = f"task_reader={{type:dataset_file,dataset_file:{{training:{{file_path:'{tmp_path / 'a.csv'}'}}}}}}"
    (task,) = load_training_tasks(configure(reader), print)
    assert (task.instruction, task.ground_truth, task["extra_info"]["Agent Name"]) == ("Who?", "Me", "Bond")


@pytest.mark.parametrize("header", ["Question;Answer", "Prompt;Ground Truth"])
def test_training_reads_a_spreadsheet_as_inspecting_it_does(header, tmp_path):
    (tmp_path / "a.csv").write_text(f"\ufeff{header}\r\nHow many?;50\r\n", encoding="utf-8")
    (task,) = load_training_tasks(configure(f"data.train_files={tmp_path / 'a.csv'}"), print)
    assert (task.instruction, task.ground_truth) == ("How many?", "50")
