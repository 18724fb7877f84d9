"""An export's model card, and pushing it with the hubs' real clients."""

import os
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard

from agent_r1 import compare
from tests.helpers.model_hubs import NAME, model_hub

HUBS = ["huggingface", "modelscope"]


def push(folder, name, hub, *more, **variables):
    command = [sys.executable, "-m", "agent_r1.cli", "export", folder, "--push", NAME, "--hub", name, *more]
    return subprocess.run(command, env=os.environ | hub.variables | variables, capture_output=True, text=True)


@pytest.fixture
def exported(tmp_path):
    (folder := tmp_path / "export").mkdir()
    (folder / "config.json").write_text("{}")
    return folder


def test_an_export_has_a_card_without_paths_and_arrives_whole_and_private(project, tiny_model):
    project.train("model.lora_rank=2", "custom_reward_function.reward_kwargs.api_key=hunter2-0123456789")
    project.command("export", "run", "model")
    card, after = ModelCard.load(project.folder / "model/README.md"), compare("run").rows[1]
    assert card.data.library_name == "transformers" and "| algorithm.name | grpo |" in card.text
    assert f"| {after.values[0]:.1%} | {after.count}" in card.text and str(after.difference) in card.text
    assert not any(private in str(card) for private in (str(tiny_model), str(project.folder), "hunter2"))
    for name in HUBS:
        with model_hub(name, project.folder / "home") as hub:
            done = push("model", name, hub)
        assert done.returncode == 0, done.stderr
        assert hub.is_private and hub.files == {
            each.name: each.read_bytes() for each in (project.folder / "model").iterdir()
        }


@pytest.mark.parametrize("name", HUBS)
def test_nothing_goes_to_a_public_repository_unasked(name, exported, tmp_path):
    with model_hub(name, tmp_path / "home", is_private=False) as hub:
        assert "is not private, so nothing was pushed" in push(exported, name, hub).stderr and not hub.files
        assert push(exported, name, hub, "--public").returncode == 0 and hub.files


@pytest.mark.parametrize(("name", "variable"), list(zip(HUBS, ["HF_TOKEN", "MODELSCOPE_API_TOKEN"], strict=True)))
def test_a_refused_token_is_named(name, variable, exported, tmp_path):
    with model_hub(name, tmp_path / "home") as hub:
        done = push(exported, name, hub, **{variable: "another"})
    assert done.returncode == 1 and f"the token in {variable}" in done.stderr and "Traceback" not in done.stderr
