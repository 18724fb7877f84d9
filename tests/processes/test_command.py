"""What a program of the flow `command` is told."""

import json
import sys

import pytest

from agent_r1.data.tasks import load_training_tasks
from tests.helpers.support import configure, play, write_jsonl

PROGRAM = """
import json, os, urllib.request
body = json.dumps({"model": "x", "input": "hi"}).encode()
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/responses", body))
print(json.dumps({"variables": dict(os.environ), "task": json.load(open(os.environ["AGENT_R1_TASK"]))}))
"""
SECRETS = ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "OPENAI_API_KEY", "DATABASE_URL", "MY_SEARCH_KEY", "ftp_proxy")


@pytest.fixture
def told(chat, tmp_path, monkeypatch):
    for name in SECRETS:
        monkeypatch.setenv(name, "hush")
    monkeypatch.setenv("LC_TIME", "C")
    (tmp_path / "agent.py").write_text(PROGRAM)
    row = {"question": "Why?", "topic": "sky", "target": "blue", "metadata": {"answer": "blue", "hint": "blue"}}
    tasks = load_training_tasks(configure(f"data.train_files={write_jsonl(tmp_path / 'tasks.jsonl', [row])}"), print)

    def run(*settings):
        flow = "agent.default_agent_flow=command", f"agent.flow_args.command=[{sys.executable},{tmp_path}/agent.py]"
        reward = "custom_reward_function={path:tests.helpers.agents,name:length_score}"
        (episode,), _ = play(chat, ["ok"], tasks, *flow, reward, *settings)
        assert episode.error is None
        return episode.artifacts["answer"], tasks[0]

    return run


def test_a_program_gets_no_secret_and_no_answer(told):
    text, task = told()
    assert "hush" not in text and "blue" not in text
    shown, messages = json.loads(text), [{"role": "user", "content": "Why?"}]
    assert shown["task"] == {"id": task.id, "messages": messages, "prompt": messages}
    assert shown["variables"]["LC_TIME"] == "C" and {"PATH", "ANTHROPIC_BASE_URL"} <= shown["variables"].keys()


def test_a_program_gets_what_the_user_names(told):
    shown = json.loads(told("agent.flow_args={pass_env:[HF_TOKEN,'MY_*'],pass_columns:topic}")[0])
    assert {name for name, value in shown["variables"].items() if value == "hush"} == {"HF_TOKEN", "MY_SEARCH_KEY"}
    assert shown["task"]["topic"] == "sky" and "blue" not in json.dumps(shown)
