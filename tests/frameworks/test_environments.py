import sys
from collections import deque

import psutil
import pytest

from agent_r1 import Task
from tests.helpers.examples import SMALL, assert_trained_twice, example, played
from tests.helpers.processes import started, wait_for
from tests.helpers.support import ROOT, make_task, read_metrics


@pytest.fixture
def settings(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return SMALL | {"model.path": tiny_model}


def test_reasoning_gym(settings, chat, tiny_model):
    module = example("from_reasoning_gym")
    assert_trained_twice(module.main(settings), tiny_model)
    replies = module.PUZZLES[3]["answer"], "none"
    rewards = [played(chat, [reply], make_task(place=3), evaluator=module.check)[0].reward for reply in replies]
    assert rewards == [1, 0]


def shortest_way(lake):
    moves, ways = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}, deque([(0, 0, [])])
    while True:
        row, column, way = ways.popleft()
        if 0 <= row < 3 and 0 <= column < 3 and lake[row][column] != "H":
            if lake[row][column] == "G":
                return way
            ways += [(row + down, column + right, [*way, move]) for move, (down, right) in moves.items()]


def test_gymnasium(settings, chat, tiny_model):
    module = example("from_gymnasium")
    assert_trained_twice(module.main(settings), tiny_model)
    way = shortest_way(module.generate_random_map(3, seed=5))
    episode, prompts = played(chat, ["hm", *way], Task("5", [], metadata={"seed": 5}), flow=module.FrozenLake)
    assert [step.reward for step in episode.steps] == [0] * len(way) + [1] and prompts[0] == prompts[1] != prompts[2]


def test_openenv(settings, chat, tiny_model, tmp_path):
    module = example("from_openenv")
    with started([sys.executable, ROOT / "examples/environments/openenv_server.py", "0"], tmp_path / "log") as server:
        wait_for(lambda: server.poll() is not None or listening(server))
        url = {"agent.flow_args.url": f"http://127.0.0.1:{listening(server)[0]}"}
        assert_trained_twice(module.main(settings | url), tiny_model)
        episode, prompts = played(chat, "597", Task("6", [], metadata={"seed": 6}), flow=module.OpenEnv, **url)
    assert [step.reward for step in episode.steps] == [0, 0, 1]
    assert prompts[2].index("Higher.") < prompts[2].index("Lower.")


def listening(process):
    return [each.laddr.port for each in process.net_connections() if each.status == psutil.CONN_LISTEN]


def test_verifiers(settings, chat, tiny_model, monkeypatch):
    module = example("from_verifiers")
    assert_trained_twice(module.main(settings), tiny_model)
    task = make_task(place=43)
    assert [played(chat, [reply], task, flow=module.play)[0].reward for reply in ("5", "6")] == [1, 0]
    monkeypatch.setattr(module.says_the_answer, "__code__", (lambda completion, answer: 1 / 0).__code__)
    assert "division by zero" in played(chat, ["5"], task, flow=module.play)[0].error


def test_the_notebook_runs_in_a_real_kernel(tiny_model, tmp_path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    notebook.cells[1].source = f"MODEL, ITERATIONS = {str(tiny_model)!r}, 2"
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    (run,) = (file.parent for file in tmp_path.glob("runs/*/run.json"))
    assert [line["step"] for line in read_metrics(run)] == [0, 1, 2]
    assert "reward/mean" in notebook.cells[-2].outputs[0].data["text/plain"]
