"""Folders of 69b3a87 get a manifest: one with a default name, one that began with it, and an evaluation."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from agent_r1.cli import main
from tests.helpers.runs import asked, trained
from tests.promises import stored_runs
from tests.promises.stored_runs import (
    LATER,
    LATER_RUNS,
    STORED,
    agent_r1,
    later_command,
    later_run,
    load,
    logprobs,
    policy,
)

MORE = "trainer.total_training_steps=4"


@pytest.fixture
def home(tmp_path, monkeypatch):
    stored_runs.copy(LATER, tmp_path, stored_runs.PLACEHOLDER, tmp_path)
    shutil.copytree(STORED / "model", tmp_path / "model")
    shutil.copy(STORED / "agent.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", LATER_RUNS)
def test_the_same_command_resumes_to_the_releases_weights_and_from_then_on_notices_changes(home, name, capsys):
    run = later_run(name)
    history, held = stored_runs.metrics(run), asked(run, "val_000002")
    agent_r1("train", *later_command(name))
    assert "already has its 2 steps" in capsys.readouterr().out and (run / "manifest.json").is_file()
    agent_r1("train", *later_command(name), MORE)

    (weights,) = policy(run, 4).glob("*.safetensors")
    torch.testing.assert_close(load_file(weights), load_file(LATER / f"{name}.safetensors"), atol=1e-4, rtol=0)
    assert stored_runs.metrics(run)[:3] == history and asked(run, "val_000004") == held
    assert json.loads((run / "run.json").read_text()) == {"format_version": 2} and policy(run, 2).is_dir()
    with (home / "agent.py").open("a") as file:
        file.write("EDITED = True\n")
    assert main(["train", *later_command(name), MORE]) == 1 and "agent.py" in capsys.readouterr().err


def test_other_tasks_are_noticed_before_it_has_a_manifest(home, capsys):
    (home / "tasks.jsonl").write_text((home / "tasks.jsonl").read_text().replace("plus", "and"))
    assert main(["train", *later_command("full")]) == 1 and "the training tasks" in capsys.readouterr().err


def test_eval_and_export_know_what_it_trained_on(home):
    run = home / "lora"
    agent_r1("eval", run, "--output", "own")
    assert asked(home / "own", "val_000000") == asked(run, "val_000002")
    agent_r1("export", run, "exported")
    rows = stored_runs.rollouts(run, "val_000002")
    expected = PeftModel.from_pretrained(load(run / "start/1"), policy(run, 2))
    assert logprobs(load(home / "exported"), rows) == pytest.approx(logprobs(expected, rows), abs=1e-4)

    own = "profile=cpu", "custom_reward_function.path=agent.py", "data.max_response_length=2"
    agent_r1("eval", "tasks.jsonl", *own, "--model", "exported", "--output", "all")
    seen = trained(run) | trained(later_run("full"))
    assert len(played := asked(home / "all", "val_000000")) == 20 - len(seen) and not played & seen


def test_its_evaluations_episodes_keep_their_tasks(home, capsys):
    own = "profile=cpu", "model.path=model", "custom_reward_function.path=agent.py", "data.max_response_length=6"
    assert main(["train", *own, "algorithm=sft", "data={train_files:evaluation,val_files:tasks.jsonl}"]) == 1
    assert "Every training task is a validation task too" in capsys.readouterr().err
