"""`agent-r1 check` gives a verdict on a run without storing one."""

import re

import pytest

from agent_r1.trainer.check import Plan, expected_seconds
from tests.helpers.support import configure, expand

ONLY_SAID = "len(solution_str) % 2"


def check(project, *more, status=0):
    return project.command("check", *expand([*project.settings, "agent.isolation=thread", *more]), status=status)


def figure(said, pattern):
    return float(re.search(pattern, said)[1])


def test_a_sound_run_is_described_and_nothing_is_stored(project):
    (project.folder / "own.yaml").write_text("trainer: {save_freq: 10, max_actor_ckpt_to_keep: -1}")
    before = set(project.folder.iterdir())
    said = check(project, "--conf", "own.yaml", "trainer.total_training_steps=40", "rollout.n=8")
    assert set(project.folder.iterdir()) - {project.folder / "__pycache__"} == before
    assert "Sample: 8 tasks x 8 rollouts" in said and "for 40 iterations" in said and "with 4 checkpoints" in said
    assert figure(said, r"Signal: in (\d+)%") > 50 and figure(said, r"Peak memory: about ([\d.]+) GB") > 0.1
    assert "most 3, data.max_response_length=3" in said and "Raise data.max_response_length" in said
    assert "This run can learn, and it fits. But see the warnings" in said


@pytest.mark.parametrize(
    ("reward", "setting", "message"),
    [
        ("0", "rollout.n=2", "cannot learn.*no signal.*rollout.n"),
        (ONLY_SAID, "actor.optim.lr=0", "learning rate of 0"),
        (ONLY_SAID, "data.max_prompt_length=5", "Raise data.max_prompt_length"),
        ("1 / (len(solution_str) < 2) - 1", "rollout.n=2", "ZeroDivisionError"),
    ],
)
def test_a_run_that_cannot_learn_fails_and_names_the_setting(project, reward, setting, message):
    project.reward(reward)
    assert re.search(message, check(project, setting, status=1)) and not project.run.exists()


def test_a_run_that_would_fill_the_disk_fails(project):
    endless = "trainer={total_training_steps:1000000000,save_freq:1,max_actor_ckpt_to_keep:-1}"
    assert "cannot fit on the disk. Lower trainer.max_actor_ckpt_to_keep" in check(project, endless, status=1)


def test_an_existing_run_is_left_alone_and_can_be_the_start_of_an_adapter(project):
    project.train()
    before = project.snapshot()
    check(project, "rollout.n=8")
    check(project, "model.path=run", "model.lora_rank=2", "algorithm=steppo", "rollout.n=8")
    assert project.snapshot() == before


def test_a_warm_start_is_checked_first_and_the_run_once_that_is_trained(project, tiny_run):
    settings = [each for each in tiny_run if "default_local_dir" not in each]
    settings = expand([*settings, "trainer.warm_start=true", "data.max_response_length=40"])
    said = project.command("check", *settings)
    assert "about the warm start alone" in said and "kept, loss" in said and not (project.folder / "runs").exists()
    project.command("train", *settings)
    assert "Starting from the warm start in" in project.command("check", *settings)


@pytest.mark.parametrize("key", ["data.train_files", "data.val_files", "model.path", "model.lora_adapter_path"])
def test_a_dry_run_notices_a_missing_file(project, key):
    said = project.train("--dry-run", "model.lora_rank=2", f"{key}=./gone.jsonl", status=1)
    assert f"gone.jsonl does not exist. Check {key}" in said


@pytest.mark.parametrize(
    ("trains_vision", "expected"), [(False, (60 * 10 + 20 * 25, 40 * 1 + 10 * 30)), (True, (60 * 35, 40 * 31))]
)
def test_the_time_counts_a_frozen_encoder_once_for_each_task(trains_vision, expected):
    config = configure(f"model.train_vision={trains_vision}", "trainer={val_before_train:true,test_freq:20}")
    metrics = [
        {"timing_s/validation": 31, "timing_s/validation_images": 30},
        {"timing_s/step": 50, "timing_s/images": 25},
        {"timing_s/step": 35, "timing_s/images": 25},
    ]
    assert expected_seconds(config, Plan(steps=60, batch=8, train_tasks=160, val_tasks=100), metrics) == expected
