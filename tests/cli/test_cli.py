"""eval, debug, agent list, and what installed packages add."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from itertools import combinations, count

import pytest

from agent_r1 import Episode, cli, train
from agent_r1.runs.report import Report
from tests.helpers.endpoint import chat_endpoint
from tests.helpers.support import (
    ROOT,
    configure,
    expand,
    make_task,
    read_metrics,
    read_rollouts,
    tool_call,
    write_jsonl,
)

AGENT = ["--agent", "tests.helpers.agents:existing_agent"]


def last_reply_is_right(task, episode):
    return episode.steps[-1].model_response == task.ground_truth


def evaluate(tmp_path, *arguments):
    status = cli.main(["eval", *map(str, arguments), "--output", str(tmp_path / "eval")])
    report = tmp_path / "eval/report.json"
    return status, json.loads(report.read_text()) if report.exists() else None


@pytest.fixture
def sums(tmp_path):
    rows = [{"question": f"{number}+{number}", "answer": str(2 * number)} for number in range(10)]
    return [write_jsonl(tmp_path / "sums.jsonl", rows), "--evaluator", "tests.cli.test_cli:last_reply_is_right"]


def test_the_interval_and_pass_at_k_match_worked_examples():
    def report(outcomes):
        tasks = [(make_task(name=str(number)), attempts) for number, attempts in enumerate(outcomes)]
        return Report.of([Episode(task=task, is_correct=bool(each)) for task, attempts in tasks for each in attempts])

    # Newcombe (1998), table I.
    assert report([[1]] * 81 + [[0]] * 182).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert report([[0]] * 20).interval == pytest.approx((0, 0.1611), abs=1e-4)
    attempts = [1, 0, 0, 1, 0]
    by_counting = {k: sum(map(any, every := list(combinations(attempts, k)))) / len(every) / 2 for k in (1, 2, 4, 5)}
    assert report([attempts, [0] * 5]).pass_at == pytest.approx(by_counting)


@pytest.mark.parametrize("agent", [AGENT, []], ids=["client", "single step"])
def test_an_endpoint_is_retried_and_its_key_is_never_stored(tmp_path, sums, agent, monkeypatch, capsys):
    calls = count()

    def answer(request):
        number = int(request["messages"][0]["content"][0])
        return 429 if next(calls) < 2 else 401 if number == 9 else str(2 * number * (number < 6))

    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with chat_endpoint(answer) as endpoint:
        remote = ["--base-url", endpoint.url, "--model", "big", "--attempts", 2, "--concurrency", 3]
        status, report = evaluate(tmp_path, *sums, *agent, *remote)
    assert (status, report["tasks"], report["errors"], report["accuracy"]) == (0, 10, 2, pytest.approx(6 / 10))
    assert set(endpoint.keys) == {"Bearer sk-secret"} and {request["model"] for request in endpoint.requests} == {"big"}
    assert all(request.get("temperature", 1) == 1 for request in endpoint.requests)
    shown = capsys.readouterr().out
    assert "Accuracy 60.0% on 10 tasks (95% interval 31.3% to 83.2%)" in shown and "pass@2 60.0%" in shown
    assert "OPENAI_API_KEY" in (tmp_path / "eval/errors.jsonl").read_text() and "sk-secret" not in shown
    assert not any(b"sk-secret" in path.read_bytes() for path in (tmp_path / "eval").rglob("*") if path.is_file())
    assert read_rollouts(tmp_path / "eval", "val_000000")[0]["prompt_text"] == "user: 0+0"


def test_a_dead_endpoint_ends_the_evaluation_early_with_its_cause(tmp_path, sums, capsys):
    with chat_endpoint(lambda request: 404) as endpoint:
        assert evaluate(tmp_path, *sums, "--base-url", endpoint.url, "--model", "big") == (1, None)
    assert len(endpoint.requests) == 4 and "404" in capsys.readouterr().err


def test_an_endpoint_plays_a_recipes_tool_environment(tmp_path):
    def answer(request):
        assert "calc_gsm8k_reward" in request["messages"][0]["content"]
        return "#### 4" if "tool_response" in request["messages"][-1]["content"] else tool_call("calc_gsm8k_reward")

    tasks = write_jsonl(tmp_path / "tasks.jsonl", [{"question": "2+2?", "answer": "#### 4"}])
    with chat_endpoint(answer) as endpoint:
        remote = ["--base-url", endpoint.url, "--model", "big"]
        assert evaluate(tmp_path, tasks, "recipe=gsm8k", "recipe.mode=tool", *remote)[1]["accuracy"] == 1
    assert len(endpoint.requests) == 2


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_checkpoint_gives_the_replies_of_its_own_validation(tiny_run, tmp_path, lora_rank, capsys):
    run = train(configure(*tiny_run, f"model.lora_rank={lora_rank}"))
    arguments = ["countdown", "profile=cpu", "data.max_response_length=5", "--model", run, "--max-examples", 4]
    assert evaluate(tmp_path, *arguments)[1]["tasks"] == 4
    before, after, found = (
        [row["response_ids"] for row in read_rollouts(folder, name)]
        for folder, name in [(run, "val_000000"), (run, "val_000002"), (tmp_path / "eval", "val_000000")]
    )
    assert before != after == found and "val-core/countdown/acc/mean@1" in read_metrics(tmp_path / "eval")[0]
    assert "step_2/huggingface" in (tmp_path / "eval/config.yaml").read_text()
    assert evaluate(tmp_path, *arguments)[0] == 1 and "is not empty" in capsys.readouterr().err


def test_debug_marks_the_trained_tokens_and_leaves_nothing(tiny_run, tmp_path, capsys):
    roles = ["recipe.mode=solver_judge", "agent.roles.judge.train=false", "data.max_prompt_length=1000"]
    assert (
        cli.main(["debug", *expand([*tiny_run, *roles, "profile=cluster", "trainer.device=cpu"]), "--episodes=1"]) == 0
    )
    solver, judge = capsys.readouterr().out.split("solver, step 0")[-1].split("judge, step 0")
    assert solver.rpartition("<|im_start|>assistant\n")[2].count("][") == 4 and "][" not in judge
    assert "judge_acc 0" in judge and not (tmp_path / "run").exists()


def test_debug_stops_at_a_breakpoint_in_the_flow_and_shows_tracebacks(tiny_run, tmp_path, capsys, monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(os.getpid()))
    (tmp_path / "flow.py").write_text("def flow(task, config):\n    breakpoint()\n    return 1 / 0\n")
    assert cli.main(["debug", *expand([*tiny_run, f"agent.default_agent_flow='{tmp_path}/flow.py:flow'"])]) == 1
    assert stops == [os.getpid()] * 2 and "return 1 / 0" in capsys.readouterr().out


def test_an_installed_package_adds_an_agent_an_evaluator_and_a_recipe(tiny_model, tmp_path):
    files = {
        "plugin-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: plugin\nVersion: 1\n",
        "plugin-1.dist-info/entry_points.txt": "[agent_r1.agents]\ntheirs = tests.helpers.agents:existing_agent\n"
        "[agent_r1.evaluators]\nlenient = plugin:lenient\n[agent_r1.recipes]\nriddles = plugin\n",
        "plugin/__init__.py": "lenient = lambda task, episode: True\nrows = lambda split, recipe: [{'prompt': 'hi'}]\n",
        "plugin/base.yaml": "data: {default_rows: 'plugin:rows', max_response_length: 3}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def run(*arguments):
        variables = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
        command = [sys.executable, "-m", "agent_r1.cli", *arguments]
        return subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    agents, evaluators = (part.split() for part in run("agent", "list").split("Evaluators"))
    assert {"theirs", "solver_judge", "agent_env_loop"} <= set(agents)
    assert {"lenient", "solver_judge_countdown"} <= set(evaluators)
    shown = run("eval", "riddles", "--agent=theirs", "--evaluator=lenient", f"--model={tiny_model}", "profile=cpu")
    assert "Accuracy 100.0% on 1 tasks" in shown and list(tmp_path.glob("runs/eval/riddles-*/1/report.json"))


def test_a_run_is_evaluated_with_its_own_agent_and_held_out_tasks(tiny_run, tmp_path, capsys):
    puzzles = write_jsonl(tmp_path / "puzzles.jsonl", [{"target": n + 3, "nums": [n, 1, 2]} for n in range(3, 90)])
    run = train(configure(*tiny_run, "recipe.mode=stepwise", f"data.train_files={puzzles}"))
    assert cli.main(["eval", str(run), "--output", str(tmp_path / "again")]) == 0
    assert read_rollouts(tmp_path / "again", "val_000000") == [
        row | {"logprobs": pytest.approx(row["logprobs"], abs=1e-4)} for row in read_rollouts(run, "val_000002")
    ]
    assert "was trained with" not in capsys.readouterr().out
    evaluate(tmp_path, "countdown", "profile=cpu", "--model", run / "checkpoints/step_2", "--max-examples", 1)
    assert "trained with recipe.mode=stepwise" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--help", "completion"),
        ("--version", f"agent-r1 {version('agent_r1')}"),
        ("train --help", "--dry-run"),
        ("eval --help", "--attempts"),
        ("train recipe=countdown trainer.sead=1", "Did you mean 'trainer.seed'"),
        ("view nowhere", "is not a run folder"),
    ],
)
def test_the_command_answers_without_importing_torch(words, said):
    command = [sys.executable, "-X", "importtime", "-m", "agent_r1.cli", *words.split()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert said in result.stdout + result.stderr and "agent_r1.cli" in imported
    assert not imported & {"torch", "transformers"}


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("agent-r1 ex", ["export "]),
        ("agent-r1 eval countdown --att", ["--attempts "]),
        ("agent-r1 train recipe=cou", ["countdown "]),
        ("agent-r1 train recipe=countdown recipe.mode=s", ["single", "stepwise", "solver_judge"]),
        ("agent-r1 train recipe=countdown agent.max_st", ["agent.max_steps="]),
        ("agent-r1 recipe check countdown trainer.see", ["trainer.seed="]),
    ],
)
def test_bash_completes_verbs_options_and_settings(line, offered):
    script = """
        eval "$(agent-r1 completion bash)"
        COMP_POINT=${#COMP_LINE} COMP_WORDBREAKS=' ='
        _python_argcomplete agent-r1 && printf '%s\\n' "${COMPREPLY[@]}"
    """
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-c", script], env=os.environ | {"COMP_LINE": line, "PATH": path}, capture_output=True, text=True
    )
    assert result.stdout.splitlines() == offered, result.stderr
