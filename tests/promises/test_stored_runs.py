"""Run folders that the release wrote open whole: a tool-calling agent with a critic, and Countdown with LoRA."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoTokenizer

from agent_r1.viewer.app import create_app
from tests.promises import stored_runs
from tests.promises.stored_runs import LAST_STEP, STORED, STORED_STEP, agent_r1, load, logprobs, policy, rollouts

VALIDATION = f"val_{STORED_STEP:06d}"


@pytest.fixture(params=stored_runs.RUNS)
def run(request, tmp_path):
    stored_runs.copy(STORED, tmp_path / "stored", stored_runs.PLACEHOLDER, tmp_path / "stored")
    return tmp_path / "stored" / request.param


@pytest.fixture
def expected(run):
    return json.loads((STORED / f"expected/{run.name}.json").read_text())


def close_to(values):
    return pytest.approx(values, rel=1e-3, abs=1e-4)


def test_a_resumed_run_ends_where_the_release_did(run, expected):
    history = stored_runs.metrics(run)
    stored_runs.resume(run)

    lines = stored_runs.metrics(run)
    assert lines[: len(history)] == history and not (run / "previous").exists()
    for line, released in zip(lines[len(history) :], expected["resumed"], strict=True):
        assert {key: line.get(key) for key in released} == close_to(released)
    (weights,) = policy(run, LAST_STEP).glob("*.safetensors")
    released = load_file(STORED / f"expected/{run.name}.safetensors")
    torch.testing.assert_close(load_file(weights), released, atol=1e-4, rtol=0)


def test_eval_plays_the_episodes_that_the_release_did(run, expected, tmp_path):
    agent_r1("eval", run, "--output", tmp_path / "eval")

    assert json.loads((tmp_path / "eval/report.json").read_text())["pass_at"] == expected["pass_at"]
    for row, released in zip(rollouts(tmp_path / "eval", "val_000000"), rollouts(run, VALIDATION), strict=True):
        for column in ("task_id", "prompt_ids", "response_ids", "reward", "termination"):
            assert row[column] == released[column]
        assert row["logprobs"] == close_to(released["logprobs"])


def test_export_writes_the_trained_model(run, expected, tmp_path):
    agent_r1("export", run, tmp_path / "exported")

    rows, base, checkpoint = rollouts(run, VALIDATION), load(run.parent / "model"), policy(run, STORED_STEP)
    assert logprobs(base, rows) != close_to(expected["logprobs"])
    plain = PeftModel.from_pretrained(base, checkpoint) if run.name == "lora" else load(checkpoint)
    assert logprobs(plain, rows) == close_to(expected["logprobs"])
    assert logprobs(load(tmp_path / "exported"), rows) == close_to(expected["logprobs"])
    assert AutoTokenizer.from_pretrained(tmp_path / "exported").decode(rows[0]["prompt_ids"]) == rows[0]["prompt_text"]


def test_the_viewer_shows_the_run(run):
    client = create_app([run]).test_client()
    (listed,) = client.get("/api/runs").json

    def get(route, **query):
        response = client.get(f"/api/{route}", query_string={"run": listed["name"], **query})
        assert response.status_code == 200, response.text
        return response.json

    overview = get("overview")
    assert overview["iteration"] == STORED_STEP and "reward/mean" in json.dumps(overview["curves"])
    assert get("settings")["actor_rollout_ref.model.path"] == str(run.parent / "model")
    assert get("iterations") == {"train": [1, 2], "val": [0, 2], "measured_since": 0}
    for split, iteration in [("train", 1), ("train", 2), ("val", 0), ("val", 2)]:
        rows, steps = rollouts(run, f"{split}_{iteration:06d}"), []
        for task in sorted({row["task_id"] for row in rows}):
            ((trajectory,),) = get("group", split=split, iteration=iteration, task=task)["episodes"]
            steps += trajectory["steps"]
            calls = [[call["name"] for call in step["calls"]] for step in trajectory["steps"]]
            assert run.name == "lora" or calls == [["add"], []]
        shown = [(step["reply"], step["tokens"], step["reward"], step["value"]) for step in steps]
        assert shown == [(row["response_text"], row["response_tokens"], row["reward"], row["value"]) for row in rows]
