import gc
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from agent_r1.chat.loading import load_chat_format
from agent_r1.errors import SandboxError
from agent_r1.processes.sandbox.sandbox import require_sandbox
from tests.helpers import tiny
from tests.helpers.runs import Project
from tests.helpers.support import ROOT

# Tiny models gain nothing from threads, and lose much to them on a busy machine.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
# A full collection walks all that torch, transformers and the collected tests hold.
gc.set_threshold(50_000, 20, 100)
# Under nohup or in the background these are ignored, which the runs that the tests signal would inherit.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def chat(tiny_model):
    return load_chat_format(str(tiny_model))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("AGENT_R1_TEST_DATA"):
        pytest.skip("AGENT_R1_TEST_DATA does not name a folder with the benchmark samples")
    return Path(os.environ["AGENT_R1_TEST_DATA"])


@pytest.fixture(scope="session")
def stock_template():
    folder = Path(sys.prefix, "chat-templates/trl/chat_templates")
    if not folder.is_dir():
        pytest.skip("the stock chat templates are installed by scripts/test.sh")
    return lambda name: (folder / f"{name}.jinja").read_text()


@pytest.fixture(scope="session")
def has_sandbox():
    try:
        require_sandbox()
    except SandboxError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture
def tiny_run(tiny_model, tmp_path):
    """Overrides for a few quick Countdown iterations whose rewards vary, so that every algorithm has a gradient."""
    return [
        "recipe=countdown",
        f"model.path={tiny_model}",
        "model.train_only=[]",
        f"trainer.default_local_dir={tmp_path / 'run'}",
        f"custom_reward_function.path={ROOT / 'tests/helpers/agents.py'}",
        "custom_reward_function.name=length_score",
        f"data.default_rows={ROOT / 'tests/helpers/agents.py'}:few_puzzles",
        "data.train_batch_size=3",
        "data.max_response_length=5",
        "data.val_max_samples=4",
        "rollout.n=4",
        "agent.isolation=thread",
        "actor.optim.lr=1e-2",
        "actor.optim.lr_warmup_steps=0",
        "trainer.total_training_steps=2",
    ]


@pytest.fixture
def fewer_puzzles(monkeypatch):
    """For commands that run Countdown as it is, whose 8,500 default puzzles take a second to read."""
    monkeypatch.setattr("recipes.countdown.data_preprocess.rows.GENERATED", {"val": (0, 40), "train": (40, 400)})


@pytest.fixture
def project(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return Project(tmp_path, tiny_model, capsys)
