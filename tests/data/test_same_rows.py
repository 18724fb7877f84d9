"""A row means the same in every file format, and on every chat template."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from agent_r1 import AgentEnv, AgentEnvLoop, AgentR1Error, Observation
from agent_r1.data.catalog import dataset_overrides
from agent_r1.data.demonstrations import DEMONSTRATION
from agent_r1.data.identity import question_key
from agent_r1.data.tasks import load_training_tasks
from agent_r1.errors import DataError
from agent_r1.trainer.preflight import fitting_tasks
from tests.helpers.formats import FAMILIES, family_format
from tests.helpers.support import configure, play

FORMATS = ["parquet", "json", "jsonl", "csv"]
QUESTION = {"role": "user", "content": "2+3?"}
IN_PARTS = {"role": "user", "content": [{"type": "text", "text": "2+3?"}]}


def saved(folder, suffix, rows):
    path, names = folder / f"train.{suffix}", list({name: None for row in rows for name in row})
    if suffix == "parquet":
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), path)
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            cells = [[row.get(name, "") for name in names] for row in rows]
            texts = [[json.dumps(each) if isinstance(each, list | dict) else each for each in row] for row in cells]
            csv.writer(file).writerows([names, *texts])
    else:
        path.write_text(json.dumps(rows) if suffix == "json" else "\n".join(map(json.dumps, rows)))
    return path


def read(path, *overrides):
    """The tasks, and what the user was told."""
    notes, source = [], dataset_overrides(str(path)) if path.is_dir() else [f"data.train_files={path}"]
    return load_training_tasks(configure(*source, *overrides), notes.append), "\n".join(notes)


@pytest.mark.parametrize("suffix", FORMATS)
def test_nested_values_come_back_as_they_were_written(tmp_path, suffix):
    nested = [
        {"answer": ["5", "five"], "env_kwargs": {"size": 3}, "extra_info": {"tests": [{"a": 1}, {"b": [2]}]}},
        {"answer": ["6"], "env_kwargs": {"walls": {"n": 2}}, "extra_info": {"hint": "add"}},
    ]
    path = saved(tmp_path, suffix, [{"prompt": [IN_PARTS], **each} for each in nested])
    for tasks, notes in (read(path), read(tmp_path)):
        assert [{name: task[name] for name in nested[0]} for task in tasks] == nested and not notes
        assert [task.ground_truth for task in tasks] == [["5", "five"], ["6"]]
        assert all(task.messages == task["prompt"] == [QUESTION] for task in tasks)


@pytest.mark.parametrize("suffix", FORMATS)
def test_layouts_may_be_mixed_and_texts_stay_texts(tmp_path, suffix):
    rows = [{"prompt": "a", "answer": "[1, 2]"}, {"question": "[3, 4]", "answer": "7"}]
    tasks, _ = read(saved(tmp_path, suffix, rows))
    assert [(task.instruction, task.ground_truth) for task in tasks] == [("a", "[1, 2]"), ("[3, 4]", "7")]


def score_by_hint(data_source, solution_str, ground_truth, extra_info):
    return float(extra_info["hint"] is None and extra_info.get("hint", 1) == 1)


def test_a_null_in_parquet_may_be_asked_for_either_way(tmp_path, chat):
    rows = [{"prompt": "Q", "extra_info": {"id": 1, "hint": hint}} for hint in (None, "add")]
    reward = [f"custom_reward_function.path={__file__}", "custom_reward_function.name=score_by_hint"]
    episodes, _ = play(chat, lambda _: "5", read(saved(tmp_path, "parquet", rows))[0], *reward)
    assert [episode.reward for episode in episodes] == [1, 0]


def test_arrows_maps_and_json_are_objects(tmp_path):
    columns = {
        "extra_info": pa.array([{"a": 1}], pa.map_(pa.string(), pa.int64())),
        "answer": pa.array(['{"b": null}'], pa.json_()),
    }
    pq.write_table(pa.table({"prompt": ["Q"], **columns}), tmp_path / "a.parquet")
    (task,), _ = read(tmp_path / "a.parquet")
    assert (task["extra_info"], task.ground_truth) == ({"a": 1}, {"b": None})


def rows_from_pandas(split, recipe):
    return [{"prompt": np.array([QUESTION, QUESTION]), "reward_model": {"ground_truth": np.array([np.int64(5)])}}]


def test_numpy_values_are_plain():
    (task,) = load_training_tasks(configure(f"data.default_rows='{__file__}:rows_from_pandas'"), print)
    assert json.dumps([task.messages, task.ground_truth]) == json.dumps([[QUESTION, QUESTION], [5]])


def exchange(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return [QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "It is five."}]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_template_shows_all_of_a_prompt(tmp_path, stock_template, family):
    history = [{"role": "developer", "content": ["Be brief."]}, IN_PARTS, *exchange("add", '{"left": 271}')[1:]]
    (task,), _ = read(saved(tmp_path, "jsonl", [{"prompt": history}]))
    text = family_format(stock_template, family).render(task.messages)
    assert all(part in text for part in ("Be brief.", "2+3?", "left", "271", "It is five.")), text


@pytest.mark.parametrize("suffix", FORMATS)
def test_demonstrations_keep_their_own_calls_and_tools(tmp_path, suffix):
    rows = []
    for name, arguments in (("add", {"terms": [{"a": 1}, {"b": 2}]}), ("find", {"word": "x"})):
        properties = {key: {"anyOf": [{"type": "array"}, {"enum": ["x"]}]} for key in arguments}
        tool = {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}
        rows.append({"messages": exchange(name, arguments)[:2], "tools": [tool]})
    for task, row in zip(read(saved(tmp_path, suffix, rows), "algorithm=sft")[0], rows, strict=True):
        (said,), (call,) = task[DEMONSTRATION], row["messages"][1]["tool_calls"]
        assert (said.messages, said.tools) == ([QUESTION], row["tools"])
        assert said.reply == {"role": "assistant", "content": "", "tool_calls": [call | {"id": None}]}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("rows", "truths", "note"),
    [
        ([{"solution": "5"}], [None], "If 'solution' holds it"),
        ([{"answer": "5"}, {"question": "Total", "answer": "Gesamt"}], ["5", "Gesamt"], ""),
        ([{"level": "hard"}], [None], ""),
    ],
)
def test_what_is_odd_is_said(tmp_path, suffix, rows, truths, note):
    tasks, notes = read(saved(tmp_path, suffix, [{"question": "2+3?"} | row for row in rows]))
    assert [task.ground_truth for task in tasks] == truths and note in notes and bool(notes) == bool(note)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("rows", "fault"),
    [
        ([{"answer": "5"}, {"answer": " "}], "1 of 2 tasks have no answer"),
        ([{"prompt": [QUESTION]}, {"prompt": [QUESTION | {"content": ""}]}], "1 of 2 tasks ask nothing"),
    ],
)
def test_a_blank_among_filled_rows_is_refused_in_every_format(tmp_path, suffix, rows, fault):
    with pytest.raises(DataError, match=rf"(row 2|line [23]): {fault}"):
        read(saved(tmp_path, suffix, [{"question": "2+3?"} | row for row in rows]))


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(("figure", "adds_up"), [("12", True), ("6.0", True), ("=SUM(B2:B3)", True), ("42", False)])
def test_only_a_spreadsheets_true_total_is_no_task(tmp_path, suffix, figure, adds_up):
    rows = [{"question": question, "answer": answer} for question, answer in [("a", "5"), ("b", "7"), ("Sum", figure)]]
    tasks, notes = read(saved(tmp_path, suffix, rows))
    is_dropped = adds_up and suffix in ("csv", "tsv")
    assert [task.instruction for task in tasks] == ["a", "b", "Sum"][: 3 - is_dropped]
    assert ("is a row of totals" in notes) == is_dropped


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_row_means_the_same_in_every_layout(tmp_path, suffix):
    asked, reply = {"role": "user", "content": "2+3?"}, {"role": "assistant", "content": "It is 5."}
    layouts = [{"question": "2+3?"}, {"main_query": "2+3?"}, {"prompt": "2+3?"}, {"prompt": [asked]}]
    layouts += [
        {"messages": [asked]},
        {"messages": [asked, reply]},
        {"conversations": [{"from": "human", "value": "2+3?"}]},
    ]
    keys = set()
    for layout in layouts:
        (task,), _ = read(saved(tmp_path, suffix, [layout | {"Answer": "5", "task": "sum", "metadata": {"level": 2}}]))
        assert (task.messages, task.ground_truth, task["task"], task["level"]) == ([asked], "5", "sum", 2)
        assert task["reward_model"] == {"ground_truth": "5"}
        assert {name: task["extra_info"][name] for name in ("task", "level")} == {"task": "sum", "level": 2}
        keys.add(question_key(task))
    assert len(keys) == 1


def conversation(**marks):
    turns = [("user", "2+3?"), ("assistant", "6"), ("user", "No."), ("assistant", "5")]
    return {"messages": [{"role": role, "content": text} | (marks if text == "6" else {}) for role, text in turns]}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("marks", "trained"),
    [
        *(({name: False}, ["5"]) for name in ("loss", "train", "training", "trainable", "Loss")),
        *(({name: 0}, ["5"]) for name in ("weight", "loss_mask", "step_loss_mask")),
        ({"masked": True}, ["5"]),
        ({"loss": "false"}, ["5"]),
        ({"loss": True, "name": "a", "turn_id": 1}, ["6", "5"]),
        ({"loss": None}, ["6", "5"]),
    ],
)
def test_a_turn_that_is_marked_as_context_is_not_trained(tmp_path, suffix, marks, trained):
    (task,), _ = read(saved(tmp_path, suffix, [conversation(**marks)]), "algorithm=sft")
    assert [said.reply["content"] for said in task[DEMONSTRATION]] == trained


@pytest.mark.parametrize(
    ("row", "name"),
    [
        *(
            (conversation(**{name: value}), name)
            for name, value in {"mask": True, "label": False, "keep": False}.items()
        ),
        (conversation(weight=0.5), "weight"),
        (conversation(train_detail=[{"begin_offset": 0}]), "train_detail"),
        (conversation(weight=1, loss=False), "weight and loss"),
        (conversation(content=[{"type": "text", "text": "6", "train": False}]), "train"),
        (conversation() | {"loss_mask": [0, 0, 0, 1]}, "loss_mask"),
    ],
)
def test_a_field_that_may_change_what_is_trained_is_refused_by_name(tmp_path, row, name):
    with pytest.raises(AgentR1Error, match=f"line 1: .*{name}"):
        read(saved(tmp_path, "jsonl", [row]), "algorithm=sft")


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": [{"role": "usr", "content": "Q"}]}, "has the role 'usr'"),
        (
            {"prompt": [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]},
            "a.png: the image cannot be read",
        ),
        ({"problem": "Q", "result": "5"}, "problem, ?result"),
    ],
)
def test_what_cannot_be_a_task_is_named(tmp_path, suffix, row, message):
    with pytest.raises(DataError, match=f"train.{suffix}.*{message}"):
        read(saved(tmp_path, suffix, [row]))


class Seeded(AgentEnv):
    async def reset(self, seed, **row):
        return Observation(text=f"After {seed + 1}?")

    async def step(self, action):
        return None, 1.0, True, {}


class SeededFlow(AgentEnvLoop):
    def __init__(self):
        super().__init__(Seeded)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_seed_is_a_task(tmp_path, chat, suffix):
    tasks, notes = read(saved(tmp_path, suffix, [{"seed": 0}, {"seed": 7}]))
    flow = f"agent.default_agent_flow='{__file__}:SeededFlow'"
    _, prompts = play(chat, lambda _: "2", fitting_tasks(tasks, chat, configure(flow), print), flow)
    assert not notes and all(any(text in prompt for prompt in prompts) for text in ("After 1?", "After 8?"))
    with pytest.raises(DataError, match="has no prompt"):
        fitting_tasks(tasks, chat, configure(), print)
