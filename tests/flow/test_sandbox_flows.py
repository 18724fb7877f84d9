"""The tools `python` and `shell`, the `command` flow in a sandbox, and the checks before a run."""

import json
import socket
import sys
from pathlib import Path

import pytest

import agent_r1
from agent_r1.data.tasks import load_training_tasks, read_tasks
from agent_r1.episodes.agent_checks import check_flows
from agent_r1.errors import ConfigError, DataError, SandboxError
from agent_r1.processes.sandbox import bubblewrap
from agent_r1.processes.sandbox.sandbox import require_sandbox
from tests.helpers.support import ROOT, configure, make_task, play, read_metrics, tool_call, write_jsonl

pytestmark = pytest.mark.usefixtures("has_sandbox")
REWARD = "custom_reward_function={path:tests.helpers.agents,name:length_score}"
TOOLS = ["agent.default_agent_flow=agent_env_loop", "agent.flow_args={env_type:tool,tools:[python,shell]}", REWARD]
ROOMY = "data={max_prompt_length:4000,max_response_length:900}"
EXAMPLE = ROOT / "examples/coding_agent"


class OwnToolEnv(agent_r1.ToolEnv):
    """A subclass, which runs in a worker."""


def tasks_of(path):
    return load_training_tasks(configure(f"data.train_files={path}"), print)


@pytest.mark.parametrize("env", ["tool", f"'{__name__}:OwnToolEnv'"])
def test_an_episodes_calls_share_its_own_folder_in_their_order(chat, env):
    calls = tool_call("python", code="import time; time.sleep(0.2); open('n', 'a').write('1')")
    calls += tool_call("shell", command="cat n given; echo 2 >> given")
    replies = [calls, tool_call("shell", command="sleep 9"), "done"]
    settings = [f"agent.flow_args.env_type={env}", "agent.flow_args={sandbox:{seconds:1},tool_timeout:0.1}"]
    task = make_task(sandbox_files={"given": "x"})

    def policy(prompt):
        return replies[prompt.count("(no output)") + prompt.count("time limit")]

    episodes, _ = play(chat, policy, [task], *TOOLS, ROOMY, *settings, "rollout.n=2", "agent.isolation=auto")
    for episode in episodes:
        assert episode.error is None and episode.metrics["sandbox_limit"] == 1
        results = [step.results for step in episode.steps[:2]]
        assert results == [["(no output)", "1x"], ["Stopped at the time limit of 1 s."]]


def test_a_row_names_files_beside_its_task_file(tmp_path):
    (tmp_path / "project/sub").mkdir(parents=True)
    (tmp_path / "project/sub/a.py").write_text("a")
    (tmp_path / "b.csv").write_text("b")
    given = [["project", "b.csv"], "project\\sub\\a.py", '{"c": "text"}', None]
    path = write_jsonl(tmp_path / "t.jsonl", [{"question": f"{each}?", "sandbox_files": each} for each in given])
    expected = [{"sub/a.py": b"a", "b.csv": b"b"}, {"a.py": b"a"}, {"c": "text"}, {}]
    assert [task["sandbox_files"] for task in tasks_of(path)] == expected
    before = read_tasks("train", configure(f"data.train_files={path}"), print).digest
    (tmp_path / "b.csv").write_text("changed")
    assert read_tasks("train", configure(f"data.train_files={path}"), print).digest != before
    bad = {"../x": "within", str(tmp_path / "b.csv"): "within", "gone": "does not exist", "t.jsonl": "task file"}
    for name, message in bad.items():
        with pytest.raises(DataError, match=f"t.jsonl, line 1: .*{message}"):
            tasks_of(write_jsonl(path, [{"question": "?", "sandbox_files": name}]))


PROBE = """
import json, os, socket, sys, urllib.error, urllib.request
def status(url):
    try:
        return urllib.request.urlopen(url, json.dumps({"model": "x", "input": "hi"}).encode()).status
    except urllib.error.HTTPError as error:
        return error.code
base = os.environ["OPENAI_BASE_URL"]
os.symlink(sys.argv[2], "link")
open("made", "w").write(sys.stdin.read())
print(json.dumps({
    "own": status(base + "/responses"),
    "beside": [status(base + path) for path in ("/../1/v1/responses", "/%2e%2e/1/v1/responses")],
    "server": socket.socket().connect_ex(("127.0.0.1", int(sys.argv[1]))) == 0,
    "variables": [name for name in ("HUSH", "PASSED") if name in os.environ],
    "task": json.load(open(os.environ["AGENT_R1_TASK"]))["id"],
}))
"""


def test_a_sandboxed_command_reaches_only_its_gateway(chat, tmp_path, monkeypatch):
    (tmp_path / "probe.py").write_text(PROBE)
    (tmp_path / "secret").mkdir()
    monkeypatch.setenv("HUSH", "1")
    monkeypatch.setenv("PASSED", "1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f"[python,{tmp_path}/probe.py,{server.getsockname()[1]},{tmp_path}/secret]"
        flow = "agent.default_agent_flow=command", f"agent.flow_args={{command:{command},sandbox:true,pass_env:PASSED}}"
        (episode,), _ = play(chat, ["ok"], [make_task("Why?")], *flow, REWARD)
    assert episode.error is None and len(episode.steps) == 1
    expected = {"own": 200, "beside": [404, 404], "server": False, "variables": ["PASSED"], "task": "task"}
    assert json.loads(episode.artifacts["answer"]) == expected
    folder = Path(episode.artifacts["folder"])
    assert sorted(path.name for path in folder.iterdir()) == ["made", "task.json"]
    assert (folder / "made").read_text() == "Why?"


@pytest.mark.parametrize(
    ("command", "reward"),
    [
        ("sed -i 's://:/:' tools.py", 1),
        ("cat task.json; grep -r assert . /tmp/*.*", 0),
        ("echo 'mean = lambda x: 1.5' > tools.py", 0),
        ("echo 'import os; os._exit(0)' > tools.py", 0),
        ("pkill python || kill -9 -1", 0),
    ],
)
def test_the_coding_agent_is_paid_by_tests_that_it_never_saw(chat, command, reward):
    settings = [
        "agent.default_agent_flow=command",
        f"agent.flow_args={{command:'python {EXAMPLE}/agent.py',sandbox:true}}",
        f"agent.evaluator='{EXAMPLE}/hidden_tests.py:passes'",
        "agent.policy_errors=[CommandFailed]",
    ]
    replies = [f"```bash\n{command}\n```", "Done."]
    (episode,), _ = play(chat, replies, tasks_of(EXAMPLE / "tasks.jsonl")[:1], *settings, ROOMY)
    assert episode.error is None and episode.reward == reward
    assert "2.5" not in chat.decode(episode.steps[-1].prompt_ids)


def test_the_coding_agent_trains_and_resumes(tiny_model, tmp_path, monkeypatch):
    from agent_r1.cli import main

    monkeypatch.chdir(ROOT)
    run = ["train", "--conf", str(EXAMPLE / "fix_bugs.yaml"), f"model.path={tiny_model}", "rollout.n=2"]
    run += ["data.max_response_length=4", f"trainer.default_local_dir={tmp_path}/run"]
    assert main([*run, "trainer.total_training_steps=1"]) == main([*run, "trainer.total_training_steps=2"]) == 0
    assert [line["step"] for line in read_metrics(tmp_path / "run")][-2:] == [1, 2]


@pytest.fixture
def no_bubblewrap(monkeypatch):
    monkeypatch.setattr(bubblewrap.shutil, "which", lambda name, path: None if name == "bwrap" else sys.executable)
    require_sandbox.cache_clear()


@pytest.mark.parametrize(
    "settings",
    [
        TOOLS,
        ["agent.default_agent_flow=command", "agent.flow_args={command:python,sandbox:true}"],
        ["recipe=mbpp"],
        [f"agent.evaluator='{EXAMPLE}/hidden_tests.py:passes'"],
    ],
)
def test_without_bubblewrap_a_run_stops_in_its_checks(settings, no_bubblewrap):
    with pytest.raises(SandboxError, match="apt-get install bubblewrap"):
        check_flows(configure(*settings), [make_task()])


def test_without_bubblewrap_other_runs_start_and_no_episode_is_scored(chat, no_bubblewrap):
    check_flows(configure(REWARD), [make_task()])
    with pytest.raises(SandboxError):
        play(chat, [tool_call("shell", command="true"), "done"], [make_task()], *TOOLS, ROOMY)


def test_a_sandbox_that_would_show_the_tasks_or_lack_its_program_is_refused(tmp_path):
    shown = [f"agent.flow_args.sandbox.read_only=[{tmp_path}]", f"data.train_files={tmp_path}/tasks.jsonl"]
    with pytest.raises(SandboxError, match="tasks.jsonl. Move"):
        check_flows(configure(*TOOLS, *shown), [make_task()])
    flow = "agent.default_agent_flow=command", "agent.flow_args={command:absent,sandbox:true}"
    with pytest.raises(ConfigError, match="no program absent"):
        check_flows(configure(*flow), [make_task()])
