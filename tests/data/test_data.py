import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from agent_r1 import AgentR1Error
from agent_r1.data.order import TaskOrder
from agent_r1.data.task_split import load_tasks
from agent_r1.trainer.preflight import fitting_tasks
from tests.helpers.support import configure, make_task, write_jsonl

CLEAN = [{"target": 36, "numbers": [79, 17, 60]}, {"target": 98, "numbers": [44, 19, 35]}]
ROWS = [{"target": truth["target"], "nums": truth["numbers"]} for truth in CLEAN]


def read(path, recipe="countdown"):
    return load_tasks(configure(f"recipe={recipe}", f"data.train_files={path}", f"data.val_files={path}"), print)[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'target,nums\n36,"[79, 17, 60]"\n98,"[44, 19, 35]"\n'),
        ("a.CSV", "\ufeffTarget ; NUMS\r\n\r\n36;[79, 17, 60]\r\n;\r\n98;[44, 19, 35]"),
        ("a.csv", "Puzzles, as of May\n\n,target,nums,\n0,36.0,[79 17 60],\n1,9.8E+01,[44 19 35],\n"),
        ("a.csv", 'sep=;\nnums;target;note\n"79;17;60";36,00;größer\n44,19,35;98\n'),
        ("a.tsv", "target\tnums\n36\t79 17 60\n98\t(44, 19, 35)\n"),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=2)),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.jsonl", '\n{"Target": "36", "nums": ["79", 17.0, 60], "note": "\u2028"}\r\n\r\n' + json.dumps(ROWS[1])),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert [task.ground_truth for task in read(tmp_path / name)] == CLEAN


def test_what_pandas_writes_from_a_parquet_file_reads_the_same(tmp_path):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "a.parquet")
    pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "a.csv")
    for name in ("a.parquet", "a.csv"):
        assert [task.ground_truth for task in read(tmp_path / name)] == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"", "is empty"),
        ("a.parquet", b"not parquet", "cannot be read"),
        ("a.json", b"[]", "is empty"),
        ("a.csv", b"target,nums\n", "is empty"),
        ("a.csv", b"36,1 2 3\n", "no header line"),
        (
            "a.csv",
            b"target,numbers\n36,1 2 3\n",
            r"line 2: the column 'nums' is missing \(the row has: target, numbers",
        ),
        ("a.csv", b"target,nums\n36,1 2\n,1 2\n", "line 3: the column 'target' is empty"),
        ("a.csv", b"target,nums\n36,[1, 2, 3]\n", "line 2: 4 cells under 2 column names"),
        ("a.csv", b"target,nums,Target\n36,1 2,37\n", "differ only in letter case"),
        ("a.csv", b"target;nums\n1.000;1 2 3\n", "line 2: 'target' must hold whole numbers"),
        ("a.csv", "target,nums\n1,1 2\n".encode("utf-16"), "Save it as UTF-8"),
        ("a.jsonl", b'{"target": 1, "nums": [1, 2]}\n{"target": 1,', "line 2: not valid JSON"),
        ("a.jsonl", b'{"target": 1, "nums": [1.5, 2]}', "line 1: 'nums' must hold whole numbers"),
        ("a.jsonl", b'{"target": 1, "nums": [1]}', "must list 2 to 12 numbers"),
        ("a.json", b"[1]", "row 1: a row must be an object"),
        ("a.xlsx", b"PK", "unknown kind"),
    ],
)
def test_a_bad_file_is_named_with_its_row_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(AgentR1Error, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_prepared_data_of_a_later_format_is_refused(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS).replace_schema_metadata({"agent_r1_format": "2"}), tmp_path / "a.parquet")
    with pytest.raises(AgentR1Error, match="newer agent_r1"):
        read(tmp_path / "a.parquet")


def test_verl_rows_need_no_recipe(tmp_path):
    row = {
        "prompt": [{"role": "user", "content": "Hi"}],
        "reward_model": {"ground_truth": "7"},
        "env_kwargs": '{"a": 1}',
    }
    (task,) = read(write_jsonl(tmp_path / "a.jsonl", [row]), recipe="null")
    assert (task.messages, task.ground_truth, task.metadata["env_kwargs"]) == (row["prompt"], "7", {"a": 1})


def test_files_of_one_name_give_different_task_ids(tmp_path):
    paths = [tmp_path / folder / "train.jsonl" for folder in "ab"]
    for path in paths:
        path.parent.mkdir()
        write_jsonl(path, ROWS)
    assert len({task.id for task in read(f"[{paths[0]},{paths[1]}]")}) == 4


def test_without_val_files_rows_are_held_out_with_their_repeats(tmp_path):
    rows = [{"target": target, "nums": nums} for target in range(50) for nums in ([1, 2, 3], [3, 2, 1])]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    train, val = load_tasks(configure("recipe=countdown", f"data.train_files={path}"), print)
    targets = [{task.ground_truth["target"] for task in tasks} for tasks in (train, val)]
    assert len(val) == 10 and not targets[0] & targets[1] and len(targets[0] | targets[1]) == 50


def test_over_long_prompts_are_dropped_only_when_asked(chat):
    tasks = [make_task("user" * 30, name="many bytes, few tokens"), make_task("z" * 100, name="long")]
    with pytest.raises(AgentR1Error, match="task long has"):
        fitting_tasks(tasks, chat, configure("data.max_prompt_length=60"), print)
    config = configure("data.max_prompt_length=60", "data.filter_overlong_prompts=true")
    assert fitting_tasks(tasks, chat, config, print) == tasks[:1]


def test_each_epoch_visits_each_task_once_in_an_order_of_its_own():
    order = TaskOrder(range(10), batch_size=4, seed=0, shuffle=True)
    epochs = [[task for step in steps for task in order.take()] for steps in ((1, 2, 3), (4, 5, 6))]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10)) and epochs[0] != epochs[1]
    resumed, other = (TaskOrder(range(10), 4, seed, True) for seed in (0, 1))
    for each in (resumed, other):
        each.go_to_step(4, 4)
    assert resumed.take() == epochs[1][4:8] != other.take()
