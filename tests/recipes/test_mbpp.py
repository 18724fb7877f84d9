import csv
import json

import pytest

from agent_r1.cli import main
from agent_r1.data.task_split import load_tasks
from agent_r1.data.tasks import load_training_tasks
from agent_r1.errors import DataError
from recipes.mbpp.data_preprocess import process_mbpp
from recipes.mbpp.data_preprocess.rows import REPOSITORY, prepare_row
from recipes.mbpp.reward_fn import compute_score
from tests.helpers.endpoint import chat_endpoint
from tests.helpers.hub import parquet_bytes, serve_dataset
from tests.helpers.support import configure, play, read_rollouts, tool_call, write_jsonl
from tests.recipes.test_players import assert_append_only, demonstrate, success

pytestmark = pytest.mark.usefixtures("has_sandbox")
RIGHT = "Like this:\n```python\ndef add(x):\n    return x + 11\n```"


def problem(number):
    tests = [f"assert add({x}) == {x + number}" for x in (1, 20, 300)]
    code = f"def add(x): \r\n\treturn x + {number}"
    return {"task_id": number, "text": f"Add {number}.", "code": code, "test_setup_code": "", "test_list": tests}


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "mbpp.jsonl", map(problem, [10, 11, 510, 511, 600, 601, 974]))


def test_the_published_splits_hold_and_the_prompt_shows_one_test(source):
    train, val = load_tasks(configure("recipe=mbpp", f"recipe.source={source}"), print)
    assert [[task["task_id"] for task in split] for split in (train, val)] == [[511, 600, 601, 974], [11, 510]]
    prompt = val[0].instruction
    assert "Add 11." in prompt and "add(1) == 12" in prompt and "add(20)" not in prompt and "return" not in prompt


def test_every_layout_gives_the_same_tasks(source, tmp_path):
    def shown(path):
        config = configure("recipe=mbpp", "recipe.mode=tool", f"data.train_files={path}")
        return [(task.messages, task.ground_truth) for task in load_training_tasks(config, print)]

    rows = [problem(11), problem(510)]
    process_mbpp.main(["--source", str(source), "--local_save_dir", str(tmp_path / "out")])
    sanitized = [{"prompt": row["text"], "test_imports": [], "test_list": row["test_list"]} for row in rows]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        lines = [["Text", "Test List"], *([row["text"], json.dumps(row["test_list"])] for row in rows)]
        csv.writer(file, delimiter=";").writerows(lines)
    others = [tmp_path / "out/test.parquet", write_jsonl(tmp_path / "s.jsonl", sanitized), tmp_path / "a.csv"]
    assert [shown(path) for path in others] == [shown(write_jsonl(tmp_path / "raw.jsonl", rows))] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [({"test_list": []}, "test_list"), ({"test_list": ["assert ("]}, "not Python"), ({"task_id": 11}, "twice")],
)
def test_a_bad_row_is_named(change, message, tmp_path):
    path = write_jsonl(tmp_path / "bad.jsonl", [problem(11), problem(600) | change])
    with pytest.raises(DataError, match=f"bad.jsonl, line 2: .*{message}"):
        load_tasks(configure("recipe=mbpp", f"recipe.source={path}"), print)


def test_the_download_is_split_by_ids(tmp_path):
    splits = {"prompt": [1], "test": [11, 12], "validation": [511], "train": [601, 602]}
    files = {f"full/{name}-00000-of-00001.parquet": parquet_bytes([*map(problem, ids)]) for name, ids in splits.items()}
    with serve_dataset(REPOSITORY, files, tmp_path / "cache") as python:
        done = python("-m", process_mbpp.__name__, "--local_save_dir", str(tmp_path / "out"))
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["2", "3"], done.stderr


def test_only_the_final_replys_last_block_is_scored(chat, source):
    overrides = ["recipe=mbpp", f"recipe.source={source}", "recipe.mode=tool", "rollout.n=1"]
    task = load_tasks(configure(*overrides), print)[1][0]
    overfit = "```python\ndef add(x): return 12\n```"
    for reply, reward in {f"{overfit}\n{RIGHT}": 1, f"{RIGHT}\n{overfit}": 0, "It works.": 0}.items():
        replies = [RIGHT + tool_call("python", code="print(6 * 7)"), reply]
        (episode,), _ = play(chat, replies, [task], *overrides, "data.max_response_length=300")
        assert episode.steps[0].results == ["42"] and [step.reward for step in episode.steps] == [0, reward]


@pytest.mark.parametrize("mode", ["single", "tool"])
def test_the_scripted_policy_solves_its_problems(chat, source, mode):
    episodes = demonstrate(chat, ["recipe=mbpp", f"recipe.source={source}", f"recipe.mode={mode}"], 2)
    assert success(episodes) == 1
    if mode == "tool":
        assert_append_only(episodes)
        assert episodes[0].steps[0].results == ["ok"]


def test_eval_takes_a_file_and_an_endpoint(source, tmp_path):
    with chat_endpoint(lambda request: RIGHT) as endpoint:
        flags = ["--base-url", endpoint.url, "--model", "m", "--output", str(tmp_path / "eval")]
        assert main(["eval", str(source), "recipe=mbpp", *flags]) == 0
    rewards = {row["task_id"]: row["reward"] for row in read_rollouts(tmp_path / "eval", "val_000000")}
    assert len(rewards) == 7 and [name for name, reward in rewards.items() if reward] == ["11"]


def test_all_real_problems_load_and_the_unusual_solutions_pass(real_data):
    path = real_data / "mbpp/mbpp.jsonl"
    train, val = load_tasks(configure("recipe=mbpp", f"recipe.source={path}", "data.val_max_samples=-1"), print)
    assert (len(train), len(val)) == (460, 500)
    # A built-in's name, objects, types as arguments and a module that the tests do not import.
    unusual = {126, 367, 533, 596, 601, 912, 927}
    for row in map(json.loads, path.read_text().splitlines()):
        if row["task_id"] in unusual or row["task_id"] % 100 == 0:
            truth = prepare_row(row, {"mode": "single"})["reward_model"]["ground_truth"]
            assert compute_score("mbpp", f"```python\n{row['code']}\n```", truth)["score"] == 1, row["task_id"]
