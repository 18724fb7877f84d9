"""An accuracy is what user code says, or what a reward from 0 to 1 shows. Otherwise there is none."""

import json

import pytest
import torch
from safetensors.torch import load_file

from agent_r1 import AgentEnv, BaseTool, Episode, Observation, Task, ToolResponse, train
from agent_r1.runs.report import Report
from agent_r1.runs.rollouts import write_rollouts
from agent_r1.trainer.metrics import rollout_metrics, validation_metrics
from agent_r1.viewer.comparison import Validation, compare
from agent_r1.viewer.files import RunFiles
from agent_r1.viewer.trajectories import TrajectoryIndex
from tests.episodes.test_mistakes import ask
from tests.helpers.agents import ECHO_REWARD
from tests.helpers.support import (
    configure,
    make_task,
    play,
    play_flow,
    read_metrics,
    read_rollouts,
    tool_call,
    write_jsonl,
)


def rewarded(chat, *results):
    tasks = [make_task(truth=result, name=str(number)) for number, result in enumerate(results)]
    return play(chat, lambda prompt: "ok", tasks, *ECHO_REWARD)[0]


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([{"score": 1, "is_correct": False}, {"score": 3, "is_correct": True}], [False, True]),
        *(
            ([{"score": 1, key: 0}, {"score": -2, key: 1}], [False, True])
            for key in ("acc", "accuracy", "won", "passed")
        ),
        (
            [{"score": 1, "correct": True, "success": False}, {"score": 1, "correct": False, "success": True}],
            [True, False],
        ),
        ([{"score": 1, "acc": 1, "is_correct": False}], [False]),
        ([{"score": 0.2, "passed": 1}, {"score": 1, "passed": 5}], [False, True]),
        ([{"score": 3, "solved": True}, 1], [True, False]),
        ([0, 0.5, 1], [False, False, True]),
        ([1, -1], [None, None]),
        ([0, 1, 3], [None, None, None]),
    ],
)
def test_what_a_reward_function_says(chat, results, expected):
    assert [each.is_correct for each in rewarded(chat, *results)] == expected


class Wins(AgentEnv):
    def reset(self, **row):
        return Observation(text="go")

    def step(self, action):
        return None, 0.25, True, {"is_success": True}


class Works(BaseTool):
    name, description, parameters = "works", "", {"type": "object"}

    async def execute(self, args, **kwargs):
        return ToolResponse("done"), None, {"success": True}


def test_an_environment_and_a_flow_are_believed_but_a_tool_speaks_of_its_call(chat):
    loop = "agent.default_agent_flow=agent_env_loop"
    assert play(chat, ["a"], [make_task()], loop, f"agent.flow_args.env_type={__name__}:Wins")[0][0].is_correct

    def flow(task, config):
        ask(config, "hello")
        return Episode(score=1.0, is_correct=False)

    assert play_flow(chat, ["a"], flow)[0][0].is_correct is False
    tools = f"agent.flow_args={{env_type:tool,tools:['{__name__}:Works']}}", "data.max_prompt_length=2000"
    (episode,), _ = play(chat, [tool_call("works"), "a"], [make_task(truth=0)], loop, *tools, *ECHO_REWARD)
    assert (episode.is_correct, episode.metrics["tool_success"]) == (False, 1)


def test_each_source_has_its_own_scale(chat):
    truths = [("plain", 1), ("plain", 0), ("graded", 1), ("graded", 3), ("graded", "fails")]
    tasks = [Task(str(at), make_task().messages, *each) for at, each in enumerate(truths)]
    episodes, _ = play(chat, lambda prompt: "ok", tasks, *ECHO_REWARD)
    assert validation_metrics(episodes, 1) == {
        "val-aux/errors": 1,
        "val-core/plain/acc/mean@1": 0.5,
        "val-aux/plain/reward/mean@1": 0.5,
        "val-aux/graded/reward/mean@1": 2,
    }
    assert "Accuracy 50.0% on 2 of 5 tasks" in str(Report.of(episodes))


def by_reply(data_source, solution_str, ground_truth, extra_info):
    return int(solution_str)


def test_the_report_and_the_viewer_show_rewards_in_its_place(chat, tmp_path):
    tasks = [make_task(f"question {number}", name=str(number)) for number in range(3)]
    settings = f"custom_reward_function={{path:{__name__},name:by_reply}}", "agent.max_concurrency=1"
    before, after = (play(chat, replies, tasks, *settings)[0] for replies in ("132", "212"))
    report = Report.of(before)
    assert (report.accuracy, report.pass_at) == (None, {}) and "reward/acc" not in rollout_metrics(before)
    assert str(report).startswith("Mean reward 2.000 on 3 tasks") and "%" not in str(report)
    for step, episodes in enumerate([before, after]):
        write_rollouts(tmp_path / f"rollouts/val_00000{step}.parquet", episodes, chat)
    index = TrajectoryIndex(RunFiles(tmp_path, tmp_path))
    rows = compare(Validation(index, 0), Validation(index, 1), "", "", 0)["rows"]
    shown = [(row["task"], row["change"], row["after"]["accuracy"]) for row in rows]
    assert shown == [("0", "gained", None), ("1", "lost", None), ("2", "kept", None)]


def by_answer(data_source, solution_str, ground_truth, extra_info):
    return json.loads(ground_truth)


def run_on(tiny_model, folder, answers, *overrides):
    folder.mkdir(exist_ok=True)
    rows = [{"question": f"q{at}", "answer": str(answer)} for at, answer in enumerate(answers)]
    tasks, val = (
        write_jsonl(folder / "tasks.jsonl", rows),
        write_jsonl(folder / "val.jsonl", [{"question": "v", "answer": "1"}]),
    )
    return train(
        configure(
            f"model.path={tiny_model}",
            f"data={{train_files:{tasks},val_files:{val},shuffle:false,max_response_length:2,train_batch_size:2}}",
            f"trainer={{default_local_dir:{folder / 'run'},test_freq:1}}",
            f"custom_reward_function={{path:{__name__},name:by_answer}}",
            "agent.policy_errors=[JSONDecodeError]",
            *overrides,
        )
    )


def test_the_scale_holds_for_the_whole_run_and_across_a_resume(tiny_model, tmp_path, capsys):
    answers, settings = [0, 1, -2, 1, "oops", -1], ["algorithm=reinforce", "rollout.n=1", "actor.optim.lr=1e-2"]
    whole = run_on(tiny_model, tmp_path / "whole", answers, *settings)
    assert "Mean reward on default: 1.000 before, 1.000 after training." in capsys.readouterr().out
    run_on(tiny_model, tmp_path / "resumed", answers, *settings, "trainer.total_training_steps=2")
    resumed = run_on(tiny_model, tmp_path / "resumed", answers, *settings)
    for folder in (whole, resumed):
        assert [row["reward"] for row in read_rollouts(folder, "train_000003")] == [-2, -1]
        assert not [name for line in read_metrics(folder) for name in line if "/acc" in name]
        files = [path.stem for path in folder.glob("rollouts/*")]
        assert len(files) == 7 and {row["is_correct"] for name in files for row in read_rollouts(folder, name)} == {
            None
        }
    weights = (load_file(each / "checkpoints/step_3/huggingface/model.safetensors") for each in (whole, resumed))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def says_ok(task, recipe):
    return lambda messages: "k"


def test_a_demonstration_that_is_said_to_be_wrong_is_not_kept(tiny_model, tmp_path):
    answers = [json.dumps({"score": 1, "is_correct": False}), json.dumps({"score": 0, "is_correct": True})]
    folder = run_on(tiny_model, tmp_path, answers, "algorithm=sft", f"data.demonstrator={__name__}:says_ok")
    assert [row["ground_truth"] for row in read_rollouts(folder, "train_000001")] == answers[1:]
