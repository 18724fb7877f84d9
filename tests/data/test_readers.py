"""The readers of files, folders and Hugging Face repositories."""

import json

import pytest

from agent_r1 import AgentR1Error
from agent_r1.data.catalog import dataset_overrides
from agent_r1.data.task_split import load_tasks, load_validation_tasks
from agent_r1.runs.naming import run_directory
from tests.helpers.hub import parquet_bytes, serve_dataset
from tests.helpers.support import configure, play, write_jsonl

HUB = "task_reader.huggingface_dat_repo"
SYSTEM = {"role": "system", "content": "Be brief."}
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/a-*}
  - {split: test, path: [main/b-*]}
- config_name: hard
  data_files: hard/*.jsonl
---
# Sums
"""


def user(text):
    return {"role": "user", "content": text}


def questions(word, count=1):
    return [{"question": f"{word} {number}", "answer": str(number)} for number in range(count)]


def asked(tasks):
    return [task.messages[-1]["content"] for task in tasks]


def read(path, *overrides):
    return load_validation_tasks(configure(*dataset_overrides(str(path)), *overrides), print)


def make_folder(folder, names, count=1):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / name, questions(name, count))
    return ["task_reader.type=huggingface_dat_repo", f"{HUB}.dataset_path={folder}"]


@pytest.mark.parametrize("kind", ["dataset_file", "jsonl_dataset_file"])
@pytest.mark.parametrize("section", ["dataset_file", "jsonl_dataset_file"])
def test_either_spelling_reads_both_splits(tmp_path, kind, section):
    paths = {split: write_jsonl(tmp_path / f"{split}.jsonl", questions(split)) for split in ("training", "validation")}
    keys = [f"task_reader.{section}.{split}.file_path={path}" for split, path in paths.items()]
    train, val = load_tasks(configure(f"task_reader.type={kind}", *keys), print)
    assert (asked(train), asked(val)) == (["training 0"], ["validation 0"])


def test_each_layout_gives_its_messages_and_answer(tmp_path):
    open_ended = {"data_source": "open"}
    rows = [
        {"main_query": "a", "init_messages": [SYSTEM], "metadata": {"answer": 0, "question": "other", "level": 2}},
        {"main_query": "b", "init_messages": [SYSTEM, user("b")], **open_ended},
        {"init_messages": [{"role": "User ", "content": "c"}], "metadata": None, "answer": float("nan"), **open_ended},
        {"Question": "d", "Ground Truth": "4"},
        {"prompt": "e", "answer": "unused", "reward_model": {"ground_truth": "5"}, "extra_info": {"own": 1}},
    ]
    tasks = read(write_jsonl(tmp_path / "a.jsonl", rows))
    assert [task.messages for task in tasks] == [[SYSTEM, user("a")], [SYSTEM, user("b")], *([user(t)] for t in "cde")]
    assert [task.ground_truth for task in tasks] == [0, None, None, "4", "5"]
    assert tasks[0].metadata["level"] == tasks[0].metadata["extra_info"]["level"] == 2
    assert tasks[4].metadata["extra_info"] == {"own": 1}


def test_a_spreadsheet_holds_the_same_fields_as_json(tmp_path):
    history = json.dumps([SYSTEM]).replace('"', '""')
    rows = f'a;"{history}";"{{""answer"": 1}}"\r\nb;[];"{{""answer"": 2}}"\r\n'
    text = f"\ufeffTasks\r\nMain_Query;init_messages;metadata\r\n{rows}"
    (tmp_path / "a.csv").write_bytes(text.encode())
    found = [(task.messages, task.ground_truth) for task in read(tmp_path / "a.csv")]
    assert found == [([SYSTEM, user("a")], 1), ([user("b")], 2)]


def test_a_recipe_words_and_scores_its_raw_rows(tmp_path, chat):
    puzzle, other = {"target": 6, "nums": [1, 2, 3]}, {"target": 6, "nums": [1, 1, 4]}
    tasks = read(
        write_jsonl(tmp_path / "a.jsonl", [puzzle, {"main_query": "6?", "metadata": other}]), "recipe=countdown"
    )
    assert asked(tasks) == ["6 from 3 2 1", "6?"]
    assert [
        episode.reward
        for episode in play(chat, lambda prompt: "1+1+4" if "6?" in prompt else "1+2+3", tasks, "recipe=countdown")[0]
    ] == [1, 1]
    (task,) = read(write_jsonl(tmp_path / "b.jsonl", [{"question": "1+1?", "answer": "So #### 2"}]), "recipe=gsm8k")
    assert task.ground_truth == "2" and "####" in asked([task])[0]


def test_missing_and_repeated_ids_never_merge_tasks(tmp_path):
    given = ["own", "twice", "twice", "", None, 0, 7, "7", "a.jsonl:4"]
    tasks = read(
        write_jsonl(tmp_path / "a.jsonl", [{"main_query": str(n), "task_id": each} for n, each in enumerate(given)])
    )
    assert [task.id.removeprefix("a.jsonl") for task in tasks] == ["own", ":2", ":3", ":4", ":5", "0", ":7", ":8", ":9"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, r"asks nothing \(it has: text\).*main_query"),
        ({"main_query": " ", "task_id": 1}, "asks nothing"),
        ({"main_query": ["a"]}, "'main_query' must hold text"),
        ({"main_query": "a", "init_messages": ["b"]}, "'init_messages' must hold a list of"),
        ({"init_messages": [{"role": None, "content": "a"}]}, "has the role None"),
        ({"main_query": "a", "metadata": "{oops"}, "'metadata' must hold an object"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(AgentR1Error, match=f"a.jsonl, line 2: .*{message}"):
        read(write_jsonl(tmp_path / "a.jsonl", [{"question": "fine"}, row]))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task_reader.type=dataset_file", r"Set task_reader.dataset_file.training.file_path"),
        ("task_reader.type=files", "'dataset_file', 'jsonl_dataset_file'"),
        ("task_reader.type=huggingface_dat_repo", f"needs {HUB}.dataset_path"),
        (f"task_reader.type=huggingface_dat_repo {HUB}.dataset_path=./absent", "neither a folder nor a repository"),
        (f"{HUB}.dataset_path=a/b", "Add task_reader.type=huggingface_dat_repo"),
        ("task_reader.type=dataset_file data.train_files=a.csv", "Both data.train_files and task_reader.type"),
        ("task_reader.type=env_service task_reader.env_service.env_url=localhost", "like http://"),
    ],
)
def test_a_mistake_in_the_settings_names_the_key(overrides, message):
    with pytest.raises(AgentR1Error, match=message):
        load_tasks(configure(*overrides.split()), print)


@pytest.mark.parametrize(
    ("names", "train", "val"),
    [
        (["train.jsonl", "train_socratic.jsonl", "test.jsonl", "dataset_info.json"], [0], [2]),
        (["data/train-01-of-02.json", "data/train-02-of-02.json", "data/validation-01.json", "test.txt"], [0, 1], [2]),
        (["train/a.jsonl", "test/a.jsonl", "dev/a.jsonl", ".cache/train/b.jsonl"], [0], [2]),
        (["Sums_Training.json", "Sums_Training.jsonl", "sums test.jsonl", "latest.jsonl"], [0], [2]),
        (["main/train.jsonl", "main/test.jsonl", "socratic/train.jsonl"], [0], [1]),
    ],
)
def test_a_folder_is_split_by_its_file_names(tmp_path, names, train, val):
    found = load_tasks(configure(*make_folder(tmp_path, names)), print)
    assert [asked(tasks) for tasks in found] == [[f"{names[index]} 0" for index in split] for split in (train, val)]


def test_a_card_decides_the_subsets_and_splits(tmp_path):
    reader = make_folder(tmp_path, ["main/a-1.jsonl", "main/b-1.jsonl", "hard/c.jsonl", "train.jsonl"])
    (tmp_path / "README.md").write_text(CARD)
    assert [*map(asked, load_tasks(configure(*reader), print))] == [["main/a-1.jsonl 0"], ["main/b-1.jsonl 0"]]
    assert asked(read(tmp_path, f"{HUB}.dataset_name=hard", f"{HUB}.validation_split=train")) == ["hard/c.jsonl 0"]
    mistakes = {"dataset_name=herd": "Did you mean 'hard'", "training_split=trian": "Did you mean 'train'"}
    for override, message in (mistakes | {"max_gb=1e-9": f"raise {HUB}.max_gb"}).items():
        with pytest.raises(AgentR1Error, match=message):
            load_tasks(configure(*reader, f"{HUB}.{override}"), print)


def test_a_missing_validation_split_is_held_out_and_eval_gets_the_same_rows(tmp_path):
    config, notes = configure(*make_folder(tmp_path, ["all.jsonl"], 50), f"{HUB}.validation_split=test"), []
    train, val = load_tasks(config, notes.append)
    assert (len(train), len(val)) == (45, 5) and not set(asked(train)) & set(asked(val))
    assert "no split 'test', only: train" in notes[0] and "5 of the 50 training tasks" in notes[1]
    assert load_validation_tasks(config, print) == val


def test_eval_uses_a_lone_file_whole_and_needs_no_training_split(tmp_path):
    path = write_jsonl(tmp_path / """my "größe's" ${a}, [1]=.jsonl""", questions("q", 30))
    assert len(read(path)) == 30 and len(read(path, "data.val_max_samples=2")) == 2
    make_folder(tmp_path / "benchmark", ["test.jsonl"], 4)
    assert len(read(tmp_path / "benchmark")) == 4
    assert dataset_overrides("countdown") == ["recipe=countdown"]
    for name, message in {"countdwn": "Did you mean 'countdown'", "data/absent.csv": "is no file"}.items():
        with pytest.raises(AgentR1Error, match=message):
            dataset_overrides(name)


def test_a_repository_is_downloaded_split_by_split_and_then_works_offline(tmp_path):
    files = {f"main/{name}-0.parquet": parquet_bytes(questions(name, 2)) for name in "ab"}
    files |= {"README.md": CARD.encode(), "hard/c.jsonl": b"{}"}
    program = (
        "from agent_r1.cli import main\n"
        "for line in ('us/sums', 'us/sums --split val', 'us/absent'): main(['dataset', 'inspect', *line.split()])"
    )
    with serve_dataset("us/sums", files, tmp_path) as python:
        online = python("-c", program)
        offline = python("-c", f"import os; os.environ['HF_HUB_OFFLINE'] = '1'\n{program}")
    assert "user: a 1" in online.stdout and "user: b 1" in online.stdout, online.stderr
    assert "Cannot download us/absent" in online.stderr and not list(tmp_path.rglob("c.jsonl"))
    assert offline.stdout == online.stdout and "downloaded earlier" in offline.stderr, offline.stderr


def test_another_source_evaluator_or_role_gets_another_folder_and_no_other_run_moves():
    service = (
        "task_reader.type=env_service task_reader.env_service.env_url='http://127.0.0.1:1' task_reader.env_service"
    )
    changes = [f"task_reader.type=dataset_file task_reader.dataset_file.training.file_path={name}" for name in "ab"]
    changes += [f"task_reader.type=huggingface_dat_repo {HUB}.dataset_path={name}" for name in ("a/b", "a/c")]
    changes += [f"{changes[-1]} {HUB}.training_split=x", "agent.evaluator=a", "agent.roles.judge.train=false"]
    changes += ["trainer.seed=0", f"{service}.env_type=a", f"{service}.env_type=b"]
    folders = [run_directory(configure(*change.split())) for change in changes]
    assert len(set(folders)) == len(changes)
    assert run_directory(configure(*changes[0].replace("dataset_file", "jsonl_dataset_file").split())) == folders[0]
    assert run_directory(configure(*changes[-1].split(), "task_reader.env_service.timeout=5")) == folders[-1]
