import json
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from statistics import fmean

import pandas as pd
import pyarrow.parquet as pq
import pytest

from agent_r1 import train
from agent_r1.cli import main
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.manifest import Manifest
from agent_r1.viewer.app import create_app
from tests.helpers import tiny
from tests.helpers.endpoint import chat_endpoint
from tests.helpers.support import configure, read_metrics, read_rollouts, tool_call, write_jsonl
from tests.helpers.viewer import make_episode, make_step, one_step, rewards, write_run


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def open_viewer(*folders):
    client = create_app(folders).test_client()

    def ask(route, status=200, **query):
        response = client.get(f"/api/{route}", query_string={"run": folders[0].name, "split": "train", **query})
        assert response.status_code == status, response.text
        return strict_json(response.text)

    return ask


def steps_of(group):
    return [step for episode in group["episodes"] for trajectory in episode for step in trajectory["steps"]]


def drop_token_texts(folder):
    for path in folder.rglob("*.parquet"):
        pq.write_table(pq.read_table(path).drop_columns("response_tokens"), path)


def test_a_trained_run_shows_what_its_files_hold_also_without_stored_token_texts(tiny_run, tmp_path):
    folder = train(configure(*tiny_run, "algorithm=ppo"))
    train(configure(*tiny_run, "algorithm=ppo", "trainer.val_only=true"))
    ask = open_viewer(folder)
    assert [run["name"] for run in ask("runs")] == ["run", "run/evaluations/1"]
    lines, curves = read_metrics(folder), ask("overview")["curves"]
    for name in {name for line in lines for name in line if name != "step" and "termination/" not in name}:
        drawn = dict(zip(curves[name]["x"], curves[name]["y"], strict=True))
        assert drawn == {line["step"]: line[name] for line in lines if name in line}
    assert ask("settings")["actor_rollout_ref.rollout.n"] == 4

    rows = read_rollouts(folder, "train_000002")[-4:]
    training = {"iteration": 2, "task": rows[0]["task_id"]}
    shown = steps_of(ask("group", **training))
    same = {"prompt": "prompt_text", "reply": "response_text", "tokens": "response_tokens"}
    same |= {name: name for name in ("reward", "value", "advantage", "logprobs", "response_ids")}
    assert [[step[name] for name in same] for step in shown] == [[row[name] for name in same.values()] for row in rows]

    task = read_rollouts(folder, "val_000002")[0]["task_id"]
    evaluation = {"run": "run/evaluations/1", "split": "val", "iteration": 2, "task": task}
    evaluated = ask("group", **evaluation)
    drop_token_texts(folder)
    assert steps_of(ask("group", **training)) == shown and ask("group", **evaluation) == evaluated
    tiny.word_tokenizer(["other"]).save_pretrained(folder / "checkpoints/step_2/huggingface")
    assert steps_of(ask("group", **training)) == [step | {"tokens": None} for step in shown]
    shutil.rmtree(folder / "checkpoints")
    assert steps_of(ask("group", **training)) == [step | {"tokens": None} for step in shown]


def test_an_evaluation_of_an_endpoint_opens_with_its_calls_and_failures(tmp_path):
    def answer(request):
        if "9+9" in request["messages"][1]["content"]:
            return 404
        return "#### 4" if "tool_response" in request["messages"][-1]["content"] else tool_call("calc", answer="é")

    rows = [{"question": question, "answer": "#### 4"} for question in ("2+2?", "1+3?", "0+4?", "9+9?")]
    tasks, folder = write_jsonl(tmp_path / "tasks.jsonl", rows), tmp_path / "eval"
    with chat_endpoint(answer) as endpoint:
        flags = ["--base-url", endpoint.url, "--model", "big", "--output", str(folder)]
        assert main(["eval", str(tasks), "recipe=gsm8k", "recipe.mode=tool", *flags]) == 0
    ask = open_viewer(folder)
    first, second = steps_of(ask("group", split="val", iteration=0, task="tasks.jsonl:1"))
    assert first["calls"] == [{"name": "calc", "arguments": '{"answer": "é"}'}] and not first["tokens"]
    assert second["reply"] == "#### 4" and "tool_response" in second["prompt"] and "2+2" not in second["prompt"]
    assert ask("overview")["failures"] == 1 and ask("overview")["report"].keys() == {"interval", "pass_at"}
    (cause,) = ask("failures")["causes"]
    assert "404" in cause["error"] and [each["episode"] for each in cause["episodes"]] == ["tasks.jsonl:4:0"]


@pytest.fixture(scope="module")
def crowded_run(tmp_path_factory):
    """Two iterations of more than one row group, with two roles."""

    def episode(iteration, task, attempt):
        solver = [make_step(None, "q", f"s{turn}", reward=0.1 * turn) for turn in range(1 + (task + attempt) % 3)]
        judge = [make_step(None, "q", f"{iteration}/{task}/{attempt}", reward=(task * attempt + iteration) % 5 / 4)]
        return make_episode(f"T:{task}:{attempt}", ["stop", "max_steps"][task % 2], solver=solver, judge=judge)

    batches = {f"train_{n}": [episode(n, task, attempt) for task in range(20) for attempt in range(20)] for n in (1, 2)}
    return write_run(tmp_path_factory.mktemp("crowded"), **batches)


@pytest.mark.parametrize(
    ("query", "condition"),
    [
        ({"iteration": 2}, "iteration == 2"),
        ({"task": "T:1"}, "task == 'T:1'"),
        ({"task": "t:1"}, "task.str.startswith('T:1')"),
        (
            {"role": "judge", "ending": "max_steps", "least": 0.5},
            "role == 'judge' and ending != 'stop' and reward > 0.4",
        ),
        ({"least": 0.3, "most": 0.3}, "0.29 < reward < 0.31"),
        ({"role": "nobody"}, "reward > 9"),
    ],
)
def test_filters_order_and_pages_agree_with_pandas(crowded_run, query, condition):
    steps = pd.concat(
        pd.read_parquet(crowded_run / f"rollouts/train_00000{n}.parquet").assign(iteration=n) for n in (1, 2)
    )
    last = {"task": "task_id", "episode": "episode_id", "role": "trajectory_name", "ending": "termination"}
    how = {name: (column, "last") for name, column in {**last, "reply": "response_text"}.items()}
    table = steps.groupby(["iteration", "trajectory_id"], sort=False).agg(**how, reward=("reward", "sum")).reset_index()
    expected = table.query(condition).sort_values("reward", ascending=False, kind="stable")
    ask, query = open_viewer(crowded_run), {"iteration": "all", "order": "highest", **query}
    rows = [
        row
        for n in range(ask("trajectories", **query)["pages"])
        for row in ask("trajectories", **query, page=n)["rows"]
    ]
    assert [[row[name] for name in how] for row in rows] == expected[list(how)].to_numpy().tolist()


def test_a_large_group_is_shown_by_the_part_that_holds_the_chosen_episode(crowded_run):
    ask = open_viewer(crowded_run)
    chosen = ask("trajectories", iteration=2, task="T:17", role="judge")["rows"][-1]
    group = ask("group", iteration=2, task="T:17", row=chosen["row"])
    assert [judge["steps"][0]["reply"] for _, judge in group["episodes"]] == [f"2/17/{n}" for n in range(16, 20)]
    assert group["total"] == len(group["rewards"]["judge"]) == 20


def test_validations_are_paired_by_task_across_runs(tmp_path):
    def validation(**outcomes):
        return [
            one_step(None, f"{task}:{n}", "x", int(hit))
            for task, hits in outcomes.items()
            for n, hit in enumerate(hits)
        ]

    old = write_run(tmp_path / "old", val_0=validation(a="11", b="00", c="10", d="00", gone="11"))
    new = write_run(tmp_path / "new", val_9=validation(d="01", c="00", b="00", a="11"))
    ask, sides = open_viewer(old, new), {"before_run": "old", "before": 0, "after_run": "new", "after": 9}
    found = ask("comparison", **sides)
    pairs = [(row["task"], row["change"], row["after"]["accuracy"]) for row in found["rows"]]
    assert pairs == [("d", "gained", 0.5), ("c", "lost", 0), ("b", "unsolved", 0), ("a", "kept", 1)]
    assert found["unpaired"] == 1 and ask("comparison", **sides, change="lost")["total"] == 1


def test_figures_from_before_a_change_of_the_measure_are_not_set_beside_later_ones(tmp_path):
    write_run(tmp_path, metrics=rewards(0.1, 0.2, 0.3))
    ask, firsts = open_viewer(tmp_path), []
    for since in (0, 2, 3):
        Manifest({}, measured_since=since).write(tmp_path)
        firsts.append(ask("overview")["curves"]["reward/mean"]["first"])
    assert firsts == [0.1, 0.2, None]


def test_a_validation_of_format_version_1_is_paired_with_a_later_one_by_id_and_prompt(tmp_path):
    write_run(tmp_path, val_0=[one_step(None, "a:0", "x", 0)], val_1=[one_step(None, "a:0", "x", 1)])
    old = tmp_path / "rollouts" / "val_000000.parquet"
    pd.read_parquet(old).assign(task_key="0123456789abcdef").to_parquet(old)
    found = open_viewer(tmp_path)("comparison", before_run=tmp_path.name, before=0, after_run=tmp_path.name, after=1)
    assert [(row["task"], row["change"]) for row in found["rows"]] == [("a", "gained")]


def test_it_follows_appends_a_half_written_line_a_resume_and_a_new_start(tmp_path):
    ask, folder = open_viewer(write_run(tmp_path)), RunFolder(tmp_path)

    def curve():
        return ask("overview")["curves"].get("reward/mean", {}).get("y")

    assert curve() is None and ask("iterations") == {"train": [], "val": [], "measured_since": 0}
    write_run(tmp_path, metrics=rewards(1, 2), train_2=[one_step(None, "t:0", "first try", 0)])
    with (tmp_path / "metrics.jsonl").open("a", buffering=1) as file:
        print('{"step": 3, "reward/me', end="", file=file, flush=True)
        assert curve() == [1, 2] and ask("trajectories", iteration=2)["rows"][0]["reward"] == 0
        print('an": 3.5}', file=file)
    assert curve() == [1, 2, 3.5]

    folder.rewind(1)
    assert "choose another" in ask("group", 422, iteration=2, task="t")["error"]
    write_run(tmp_path, metrics=rewards(5, 6, 7, first=2), train_2=[one_step(None, "t:0", "again", 1)])
    assert curve() == [1, 5, 6, 7] and ask("trajectories", iteration=2)["rows"][0]["reward"] == 1
    folder.archive()
    assert curve() is None and ask("overview", run=f"{tmp_path.name}/previous/1")["iteration"] == 4


def test_a_long_curve_is_averaged_and_keeps_its_last_value(tmp_path):
    values = [step % 7 for step in range(2500)]
    curve = open_viewer(write_run(tmp_path, metrics=rewards(*values)))("overview")["curves"]["reward/mean"]
    assert curve["y"] == pytest.approx([fmean(values[start : start + 3]) for start in range(0, 2500, 3)])
    assert (curve["x"][-1], curve["last"]) == (2500, values[-1])


def test_numbers_that_are_missing_or_not_finite(tmp_path, chat):
    lines = [{"step": 0}, *rewards(0.5, 0.5)]
    lines[1] |= {"actor/grad_norm": float("nan"), "termination/timeout": 0.25, "note": "text"}
    lines[2] |= {"actor/grad_norm": 2, "actor/loss": float("inf")}
    step = make_step(chat, "q", "x", logprobs=[float("-inf")], advantage=float("nan"))
    ask = open_viewer(write_run(tmp_path, chat, lines, train_1=[make_episode("t:0", agent=[step])], train_2=[]))
    curves = {name: curve["y"] for name, curve in ask("overview")["curves"].items()}
    assert curves == {"reward/mean": [0.5, 0.5], "actor/grad_norm": [2], "termination/timeout": [0.25, 0]}
    assert steps_of(ask("group", iteration=1, task="t"))[0]["logprobs"] == [None]
    assert ask("trajectories", iteration="all")["total"] == 1


FILES = [
    ("metrics.jsonl", "overview"),
    ("report.json", "overview"),
    ("errors.jsonl", "failures"),
    ("config.yaml", "settings"),
    ("rollouts/train_000001.parquet", "trajectories"),
]


@pytest.mark.parametrize(("name", "route"), FILES)
def test_a_damaged_file_is_named(tmp_path, name, route):
    (write_run(tmp_path, train_1=[]) / name).write_text("{damaged: [\n")
    assert str(tmp_path / name) in open_viewer(tmp_path)(route, 422, iteration=1)["error"]


@pytest.mark.parametrize(("name", "route"), [*FILES, ("rollouts", "iterations"), ("rollouts", "group")])
def test_a_link_out_of_the_run_folder_is_refused(tmp_path, name, route):
    outside = write_run(tmp_path / "run-private", metrics=rewards(1), train_1=[one_step(None, "t:0", "private", 1)])
    link = write_run(tmp_path / "run") / name
    link.parent.mkdir(exist_ok=True)
    link.symlink_to(outside / name)
    assert "outside the run folder" in open_viewer(tmp_path / "run")(route, 422, iteration=1, task="t")["error"]


def test_only_the_given_runs_can_be_named_and_linked_folders_are_passed_over(tmp_path, chat, tiny_model):
    outside = write_run(tmp_path / "private", metrics=rewards(1))
    folder = write_run(tmp_path / "run", chat, train_1=[one_step(chat, "t:0", "x", 1)])
    drop_token_texts(folder)
    for name, target in {"evaluations/1": outside, "checkpoints/step_1/huggingface": tiny_model}.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).symlink_to(target)
    (tmp_path / "latest").symlink_to(folder)
    ask = open_viewer(folder, tmp_path / "latest")
    assert [run["name"] for run in ask("runs")] == ["run"]
    assert steps_of(ask("group", iteration=1, task="t"))[0]["tokens"] is None
    for name in ("run/evaluations/1", "run/../private", "private", str(outside)):
        ask("overview", 404, run=name)
    ask("trajectories", 400, split="../../private/rollouts/train", iteration=1)
    ask("trajectories", 400, iteration="../1")


@pytest.mark.parametrize("path", ["/", "/static/main.js", "/api/runs"])
def test_only_this_machines_own_names_are_answered(tmp_path, path):
    client = create_app([write_run(tmp_path)]).test_client()
    hosts = {"localhost:9000": 200, "127.0.0.1:8741": 200, "other.example": 400, "localhost.example:8741": 400}
    assert {host: client.head(path, headers={"Host": host}).status_code for host in hosts} == hosts
    assert "default-src 'none'" in client.head(path).headers["Content-Security-Policy"]
    assert client.get("/static/../app.py").status_code == 404


def test_runs_with_one_name_are_told_apart(tmp_path):
    ask = open_viewer(*(write_run(tmp_path / name) for name in ("a/grpo", "b/grpo", "b/ppo")))
    assert [run["name"] for run in ask("runs")] == ["a/grpo", "b/grpo", "ppo"]


def test_the_command_names_what_it_cannot_open(tmp_path, capsys):
    def refusal(*arguments):
        assert main(["view", *map(str, arguments)]) == 1
        return capsys.readouterr().err

    folder = write_run(tmp_path / "run")
    assert "missing is not a run folder" in refusal(tmp_path / "missing")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refusal(folder, "--port", taken.getsockname()[1])
    (folder / "run.json").write_text('{"format_version": 99}')
    assert "Upgrade" in refusal(folder)


def test_a_folder_of_runs_shows_each(tmp_path):
    for name in ("first", "project/experiment/second", "first/evaluations/1"):
        write_run(tmp_path / name)
    assert [run["name"] for run in open_viewer(tmp_path)("runs")] == ["first", "first/evaluations/1", "second"]


def test_viewing_loads_neither_torch_nor_transformers(tmp_path, chat):
    drop_token_texts(write_run(tmp_path, chat, train_1=[one_step(chat, "t:0", "é", 1)]))
    chat.tokenizer.save_pretrained(tmp_path / "checkpoints/step_1/huggingface")
    code = f"""
import pathlib, sys
from agent_r1.cli.view import create_app
client = create_app([pathlib.Path.cwd()]).test_client()
group = client.get("/api/group?run={tmp_path.name}&split=train&iteration=1&task=t").json
assert group["episodes"][0][0]["steps"][0]["tokens"] == ["", "é"]
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_group_shows_its_ground_truth(tmp_path, chat):
    episode = one_step(chat, "t:0", "x", 1)
    episode.task = replace(episode.task, ground_truth={"target": 7})
    ask = open_viewer(write_run(tmp_path, chat, train_1=[episode, one_step(chat, "u:0", "x", 1)]))
    assert [ask("group", iteration=1, task=task)["truth"] for task in "tu"] == ["{'target': 7}", None]
