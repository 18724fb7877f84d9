"""A run knows what it was made from, shows no figure for anything else, and loses nothing."""

import json
import shutil
import sys
import threading

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from agent_r1 import AgentR1Error, train
from agent_r1.runs.naming import run_directory
from tests.helpers.runs import VARYING, asked, questions
from tests.helpers.support import configure, read_metrics, read_rollouts
from tests.helpers.tiny import plain_logprobs

ACCEPT, MORE = "trainer.resume_mode=accept_changes", "trainer.total_training_steps=2"
DEFAULT_FOLDER = "trainer.default_local_dir=null"


def accuracy(line):
    return line["val-core/default/acc/mean@1"]


def conversations(name):
    turns = [("user", f"{name}{{}}"), ("assistant", name)]
    return [{"messages": [{"role": role, "content": text.format(n)} for role, text in turns]} for n in range(12)]


def test_an_edited_reward_stops_the_run_and_says_how_to_go_on_or_start_anew(project):
    project.reward("0")
    project.train()
    before = project.snapshot()
    project.reward("1")
    for more in ([], [MORE]):
        said = project.train(*more, status=1)
        assert "reward.py" in said and ACCEPT in said and "resume_mode=disable" in said and "Accuracy" not in said
    assert project.snapshot() == before

    said = project.train(MORE, ACCEPT)
    assert "100.0% after training" in said and "before," not in said
    assert [accuracy(line) for line in project.metrics()] == [0, 0, 1]
    assert "before," not in project.train(MORE)
    assert "100.0% before, 100.0% after" in project.train("trainer.resume_mode=disable")


def test_a_module_that_the_reward_imports_counts_and_a_comment_does_not(project, monkeypatch):
    monkeypatch.delitem(sys.modules, "scale_of_the_reward", raising=False)
    (project.folder / "scale_of_the_reward.py").write_text("SCALE = 0\n")
    project.reward("SCALE", header="from scale_of_the_reward import SCALE\n")
    project.train()
    (project.folder / "scale_of_the_reward.py").write_text("# A comment.\n\nSCALE = (0)\n")
    assert "0.0% before, 0.0% after" in project.train(MORE)
    (project.folder / "scale_of_the_reward.py").write_text("SCALE = 1\n")
    assert "scale_of_the_reward.py" in project.train(MORE, status=1)
    report, _, said = project.evaluate("run")
    assert report["accuracy"] == 1 and "measured before this changed" in said and "scale_of_the_reward.py" in said


def test_a_finished_run_shows_no_figure_for_other_tasks_or_settings(project):
    project.write("val.jsonl", questions(3, "v"))
    project.settings.append("data.val_files=val.jsonl")
    assert "after training" in project.train() and "after training" in project.train()
    for change in ("data.max_response_length=2", "rollout.val_kwargs.n=2", "actor.optim.lr=1"):
        assert "trainer.val_only=true" in (said := project.train(change, status=1)) and "Accuracy" not in said
    project.write("val.jsonl", questions(3, "w"))
    assert "the validation tasks" in (said := project.train(status=1)) and "Accuracy" not in said
    assert "before," not in project.train(MORE)
    project.write("tasks.jsonl", questions(30, "other"))
    assert "the training tasks" in (said := project.train(MORE, status=1)) and "Accuracy" not in said
    assert "Accuracy" not in project.train(MORE, ACCEPT, "data.max_response_length=2")


def test_the_scale_of_a_reward_goes_with_it_into_eval_and_is_forgotten_with_it(project):
    project.reward("1")
    project.train()
    project.reward("3 * extra_info.get('hard', 0) + 1")
    project.write(
        "tasks.jsonl",
        [row | {"hard": int(row["prompt"] not in asked(project.run, "val_000000"))} for row in questions(30)],
    )
    project.train(MORE, ACCEPT)
    assert [line.get("val-core/default/acc/mean@1") for line in project.metrics()] == [1, 1, None]
    report, _, _ = project.evaluate("run")
    assert (report["accuracy"], report["mean_reward"]) == (None, 1)
    assert "ccuracy 100" not in project.train(MORE, "trainer.val_only=true")
    project.reward("0")
    assert "0.0% after training" in project.train("trainer.total_training_steps=3", ACCEPT)


def test_a_sweep_asks_each_runs_manifest(project):
    project.train("-m", "trainer.seed=0,1")
    project.reward("1")
    said = project.train("-m", "trainer.seed=0,1", status=1)
    assert said.count("reward.py") == 2 and "accuracy on" not in said


def test_objects_are_known_by_their_code_and_values(project):
    calls = []

    def reward_of(weights):
        def reward(data_source, solution_str, ground_truth, extra_info):
            calls.append(1)
            return weights["right"] * (len(solution_str) % 2)

        return reward

    def reward(data_source, solution_str, ground_truth, extra_info):
        return 1.0

    def run(function, steps):
        settings = dict(each.split("=") for each in project.settings if not each.startswith("custom_reward"))
        settings |= {"profile": "cpu", "agent.isolation": "thread", "trainer.total_training_steps": steps}
        return train(settings, reward=function)

    run(reward_of({"right": 1}), 1)
    run(reward_of({"right": 1}), 2)
    calls.clear()  # As in a new process.
    run(reward_of({"right": 1}), 3)
    for other in (reward_of({"right": 2}), reward):
        with pytest.raises(AgentR1Error, match="this has changed: reward"):
            run(other, 4)
    assert len(project.metrics()) == 4


def other_weights(model):
    weights = {name: each.clone() for name, each in load_file(model / "model.safetensors").items()}
    weights[min(weights)].view(-1)[-1] += 1
    save_file(weights, model / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("key", ["model.path", "critic.model.path", "teacher.model.path"])
def test_other_weights_under_the_same_name_are_refused_and_the_same_may_move(project, tiny_model, key):
    shutil.copytree(tiny_model, project.folder / "base")
    project.settings += [f"{key}=base", "algorithm=ppo", "model.lora_rank=2"]
    project.train()
    shutil.copytree(project.folder / "base", project.folder / "moved")
    other_weights(project.folder / "base")
    assert key in project.train(MORE, status=1)
    if key != "teacher.model.path":
        assert "names other weights" in project.train(MORE, ACCEPT, status=1)
    assert "Resuming from step 1" in project.train(MORE, f"{key}=moved")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *((f"custom_reward_function.reward_kwargs.{name}=0.001", "0.5") for name in ("penalty_per_token", "timeout")),
        *((f"agent.flow_args.{name}=a", "b") for name in ("sort_by_key", "secret", "size_gb", "data_path")),
        ("algorithm.args.timeout=1", "2"),
        *(("actor.optim.lr=1e-3", "1e-4"), ("rollout.temperature=1", "0.7"), ("trainer.critic_warmup=0", "1")),
        ("model.tool_format=auto", "hermes"),
    ],
)
def test_a_setting_that_may_change_the_learning_makes_another_run(project, first, second):
    other = f"{first.partition('=')[0]}={second}"
    assert len({run_directory(configure(*project.settings, DEFAULT_FOLDER, each)) for each in (first, other)}) == 2


def test_the_same_run_is_found_by_its_manifest_whatever_its_folder_is_called(project):
    project.settings += [DEFAULT_FOLDER, "custom_reward_function.reward_kwargs.penalty_per_token=0.001"]
    project.train()
    (first,) = (project.folder / "runs").iterdir()
    assert "penalty_per_token: 0.001" in (first / "config.yaml").read_text()
    renamed = first.rename(first.with_name(first.name[:-3]))
    for harmless in (MORE, "trainer.save_freq=1", "rollout.cache_gb=2", "rollout.val_kwargs.n=2", "model.dtype=auto"):
        assert run_directory(configure(*project.settings, harmless)) == renamed
    said = project.train("custom_reward_function.reward_kwargs.penalty_per_token=0.5")
    assert "One with custom_reward_function.reward_kwargs.penalty_per_token=0.001 exists" in said


def test_a_warm_start_is_trained_anew_once_its_tasks_have_changed(project, tiny_model):
    recipe = project.folder / "recipes/echo"
    recipe.mkdir(parents=True)
    (project.folder / "player.py").write_text("def play(task, recipe):\n    return lambda messages: 'a'\n")
    (recipe / "base.yaml").write_text(
        "custom_reward_function.path: reward.py\ndata: {demonstrator: 'player.py:play', max_response_length: 3}\n"
        "trainer.total_training_steps: 2\n"
    )
    project.settings += ["recipe=echo", "trainer.warm_start=true", DEFAULT_FOLDER]
    assert "begins with a warm start" in project.train()
    (warm,) = project.folder.glob("runs/echo-sft-*")
    first = (warm / "checkpoints/step_2/huggingface/model.safetensors").read_bytes()
    assert "Starting from the warm start" in project.train("trainer.seed=1")
    project.write("tasks.jsonl", questions(30, "other"))
    assert "the training tasks" in (said := project.train("trainer.seed=2")) and "It is trained anew" in said
    assert all("other" in row["prompt_text"] for row in read_rollouts(warm, "train_000001"))
    assert (warm / "previous/1/checkpoints/step_2/huggingface/model.safetensors").read_bytes() == first


@pytest.mark.parametrize("name", ["run", "run/best", "run/checkpoints/step_1", "run/checkpoints/step_1/huggingface"])
def test_a_run_keeps_its_start_however_that_was_named(project, name):
    project.train()
    base = AutoModelForCausalLM.from_pretrained(project.run / "checkpoints/step_1/huggingface")
    second = [f"model.path={name}", f"teacher.model.path={name}", "model.lora_rank=2", "trainer.default_local_dir=lora"]
    project.train(*second)
    project.train("trainer.total_training_steps=4", "trainer.save_freq=1", "trainer.best_metric=val-core/*")
    project.train(*second, MORE)
    shutil.rmtree(project.run)
    project.train(*second, "trainer.total_training_steps=3")
    (project.folder / "lora").rename(project.folder / "moved")
    project.command("export", "moved", "exported")

    expected = PeftModel.from_pretrained(base, project.folder / "moved/checkpoints/step_3/huggingface")
    exported = AutoModelForCausalLM.from_pretrained(project.folder / "exported")
    torch.testing.assert_close(*(plain_logprobs(model, [5, 6], [7, 8, 9]) for model in (exported, expected)))


def test_checkpoints_that_were_kept_stay_when_the_key_is_left_out(project):
    project.settings += ["trainer.save_freq=1", "trainer.total_training_steps=5", "trainer.best_metric=null"]
    project.train("trainer.max_actor_ckpt_to_keep=-1")
    before = project.snapshot()
    project.train()
    project.train("trainer.val_only=true")
    assert {file: content for file, content in project.snapshot().items() if file in before} == before
    project.train("trainer.total_training_steps=9")
    assert project.checkpoints() == [1, 2, 3, 4, 5, 8, 9]


def test_another_file_does_not_train_on_from_a_finished_model_or_prune_it(project):
    project.settings += ["algorithm=sft", "data.max_response_length=8", "trainer.max_actor_ckpt_to_keep=1"]
    project.train(f"data.train_files={project.write('a.jsonl', conversations('a'))}")
    before, other = project.snapshot(), f"data.train_files={project.write('b.jsonl', conversations('b'))}"
    assert "the training tasks" in project.train(other, MORE, status=1) and project.snapshot() == before
    project.train(other, ACCEPT, "trainer.total_training_steps=3", "trainer.save_freq=1")
    assert project.checkpoints() == [1, 3]


def test_values_and_objects_reach_the_users_code_as_they_were_given(project, tiny_model):
    given = {"allowed": {"a", "b"}, "pair": (1, 2), "by_model": {"gpt-4.1": 1, "none": {}}, "by_number": {2: "b"}}
    given |= {"lock": threading.Lock(), "scale": {"nested": {"size": 1}}}
    received = []

    def reward(data_source, solution_str, ground_truth, extra_info, **settings):
        received.append((ground_truth, extra_info["grid"], settings))
        return float("a" in ground_truth)

    tasks = [{"question": f"q{n}", "answer": {"Paris", "Lutetia"}, "grid": {(0, n): b"x"}} for n in range(10)]
    settings = {"profile": "cpu", "model.path": tiny_model, "rollout.n": 2, "data.max_response_length": 2}
    settings |= {"agent.isolation": "thread", "custom_reward_function.reward_kwargs": given}
    run = train(settings, tasks=tasks, reward=reward)
    assert read_metrics(run)[-1]["reward/mean"] == 0
    assert {(frozenset(truth), *grid.items()) for truth, grid, _ in received} == {
        (frozenset({"Paris", "Lutetia"}), ((0, n), b"x")) for n in range(10)
    }
    assert all(own == given for *_, own in received)
    assert "Python object" in project.command("eval", run, status=1)
    with pytest.raises(AgentR1Error, match="custom_reward_function.path is set both"):
        train(settings | {"custom_reward_function.path": "reward.py"}, tasks=tasks, reward=reward)


def test_eval_measures_the_adapter_that_it_is_given(project, tiny_model):
    project.reward(VARYING)
    project.train("model.lora_rank=2", "actor.optim.lr=0.3", "data.train_batch_size=16")
    adapter = project.run / "checkpoints/step_1/huggingface"
    (project.folder / "my.yaml").write_text(json.dumps({"model.lora_adapter_path": str(adapter)}))
    command = ["tasks.jsonl", "profile=cpu", "custom_reward_function.path=reward.py", "data.max_response_length=3"]
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), adapter)
    for number, named in enumerate([[f"model.lora_adapter_path={adapter}"], ["--conf", "my.yaml"]]):
        project.evaluate(*command, "--model", tiny_model, "--max-examples=2", *named)
        row = read_rollouts(project.folder / f"eval{number}", "val_000000")[0]
        expected = plain_logprobs(model, row["prompt_ids"], row["response_ids"]).tolist()
        assert row["logprobs"] == pytest.approx(expected, abs=1e-4)
        with model.disable_adapter():
            assert plain_logprobs(model, row["prompt_ids"], row["response_ids"]).tolist() != pytest.approx(
                expected, abs=1e-3
            )
