"""One split decides what validates: by a task's identity, and with what the weights have seen."""

import random
import shutil

import pytest

from agent_r1 import AgentR1Error
from agent_r1.data.identity import DEMONSTRATION
from agent_r1.data.task_split import load_tasks
from tests.helpers.runs import asked, questions, trained
from tests.helpers.support import configure, read_rollouts

WHOLE_EPOCH = "data.train_batch_size=100"
IN_AN_ENVIRONMENT = "agent.default_agent_flow=agent_env_loop"


def split(project, train, val=None, *more):
    files = [f"data.train_files={project.write('tasks.jsonl', train)}"]
    files += [f"data.val_files={project.write('val.jsonl', val)}"] if val else []
    notes = []
    return *load_tasks(configure(*files, *more), notes.append), "\n".join(notes)


def prompts(tasks):
    return [task.instruction for task in tasks]


@pytest.mark.parametrize("flow", [[], [IN_AN_ENVIRONMENT]])
def test_neither_order_nor_layout_nor_more_columns_change_what_is_held_out(project, flow):
    rows = questions(100)
    held = set(prompts(split(project, rows, None, *flow)[1]))
    shuffled = random.Random(0).sample(rows, len(rows))
    with_topic = [row | {"topic": "sums", "id": number} for number, row in enumerate(rows)]
    as_questions = [{"question": row["prompt"], "ground_truth": 1} for row in rows]
    repeated = [row | {"id": number} for number, row in enumerate(rows * 5)]
    for other in (shuffled, with_topic, as_questions, repeated):
        train, val, _ = split(project, other, None, *flow)
        assert sorted(prompts(val)) == sorted(held) and len(held) == 10
        assert len(train) == 0.9 * len(other) and not held & set(prompts(train))


def test_repeats_count_as_one_task(project):
    aime = [row | {"extra_info": {"index": number}} for number, row in enumerate(questions(30) * 32)]
    assert [len(tasks) for tasks in split(project, aime)[:2]] == [27 * 32, 3]
    _, val, notes = split(project, questions(5, "other"), aime)
    assert len(val) == 30 and "The 960 validation rows are 30 different tasks" in notes

    turns = [[("user", f"q{question}"), ("assistant", f"a{n}")] for question in range(150) for n in range(8)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    train, val, _ = split(project, rows, None, "algorithm=sft")
    assert (len(train), len(val), sum(len(task[DEMONSTRATION]) for task in val)) == (1080, 15, 120)
    assert not set(prompts(train)) & set(prompts(val))


@pytest.mark.parametrize("column", ["answer", "seed", "maze", "task_key"])
def test_rows_that_share_a_prompt_are_different_tasks_to_an_environment(project, column):
    rows = [{"prompt": "Play.", column: number} for number in range(50)]
    train, val, _ = split(project, rows, None, IN_AN_ENVIRONMENT)
    assert (len(train), len(val)) == (45, 5)
    train, val, _ = split(project, rows[:40], rows[35:], IN_AN_ENVIRONMENT)
    assert [task[column] for task in train] == list(range(35)) and len(val) == 15


def test_validation_rows_are_left_out_of_training_in_every_source(project):
    train, val, notes = split(project, questions(20), questions(25)[15:])
    assert prompts(train) == [f"q{n}." for n in range(15)] and len(val) == 10 and "5 training tasks" in notes
    with pytest.raises(AgentR1Error, match="Every training task is a validation task"):
        split(project, questions(5), questions(9))

    project.write("a.jsonl", questions(20))
    project.write("b.jsonl", questions(30)[10:])
    sources = [
        "task_sources.a.data.train_files=a.jsonl",
        "task_sources.b.data={train_files:b.jsonl,val_files:val.jsonl}",
    ]
    train, val = load_tasks(configure(*sources), print)
    assert not set(prompts(train)) & set(prompts(val)) and len(val) == 11


def test_one_file_for_both_gives_a_training_accuracy_and_says_so(project):
    project.write("tasks.jsonl", questions(4))
    said = project.train("data.val_files=tasks.jsonl")
    assert trained(project.run) == asked(project.run, "val_000001") and len(trained(project.run)) == 4
    assert "This is a training accuracy" in said.partition("after training")[2]
    assert "This is a training accuracy" in project.evaluate("run")[0]["notes"][0]


def test_eval_never_measures_on_what_the_weights_have_seen(project):
    project.write("tasks.jsonl", questions(100))
    project.train(WHOLE_EPOCH)
    held, seen = asked(project.run, "val_000001"), trained(project.run)
    assert (len(held), len(seen), held & seen) == (10, 90, set())
    project.write("tasks.jsonl", [row | {"topic": "sums"} for row in questions(100)])
    assert project.evaluate("run")[1] == held

    project.command("export", "run", "exported")
    shutil.copytree(project.run / "checkpoints/step_1/huggingface", project.folder / "copied")
    own = ["profile=cpu", "custom_reward_function.path=reward.py", "data.max_response_length=2"]
    for model in ("run", "exported", "copied"):
        _, played, said = project.evaluate("tasks.jsonl", "--model", model, *own)
        assert played == held and "trained on 90 of the 100 validation tasks, which are left out" in said


def test_a_run_from_trained_weights_holds_out_only_what_they_have_not_seen(project):
    project.train("data.train_batch_size=28", "trainer={test_freq:-1,val_before_train:false}")
    project.command("export", "run", "exported")
    project.train("model.path=exported", "trainer.default_local_dir=second", WHOLE_EPOCH)
    unseen = {row["prompt"] for row in questions(30)} - trained(project.run)
    assert asked(project.folder / "second", "val_000001") == unseen and len(unseen) == 2
    project.write("tasks.jsonl", [row for row in questions(30) if row["prompt"] not in unseen])
    said = project.train("model.path=second", "trainer.default_local_dir=third", status=1)
    assert "trained on every task that could be held out" in said


def test_a_resumed_run_holds_out_what_it_did_on_an_edited_file(project):
    project.train(WHOLE_EPOCH)
    held = asked(project.run, "val_000001")
    project.write("tasks.jsonl", [row for row in questions(90) if row["prompt"] != min(held)])
    project.train(WHOLE_EPOCH, "trainer.total_training_steps=3", "trainer.resume_mode=accept_changes")
    assert asked(project.run, "val_000003") == held - {min(held)} and not held & trained(project.run)


@pytest.fixture
def recipe(project):
    """Its tasks come from the recipe, and any reply is right."""
    folder = project.folder / "recipes/echo"
    folder.mkdir(parents=True)
    (project.folder / "own.py").write_text(
        "def rows(split, recipe):\n    return [{'prompt': f'{split}{n}.', 'answer': '1'} for n in range(20)]\n"
        "def play(task, recipe):\n    return lambda messages: 'a'\n"
    )
    (folder / "base.yaml").write_text(
        "custom_reward_function.path: reward.py\ntrainer.total_training_steps: 1\n"
        "data: {default_rows: 'own.py:rows', demonstrator: 'own.py:play', max_response_length: 3}\n"
        "data.train_batch_size: 100\n"
    )
    project.reward("1")
    project.settings += ["recipe=echo", WHOLE_EPOCH]


def test_imitating_an_evaluation_does_not_validate_on_its_tasks(project, recipe, tiny_model):
    command = ["echo", "profile=cpu", "--model", tiny_model]
    project.evaluate(*command)
    project.train("algorithm=sft", "data.train_files=eval0")
    validated = asked(project.run, "val_000001")
    assert (len(validated), len(trained(project.run)), validated & trained(project.run)) == (2, 18, set())

    assert project.evaluate(*command, "--split=train", "--max-examples=5")[1] < {f"train{n}." for n in range(20)}
    project.train("algorithm=sft", "data.train_files=eval1", "trainer.default_local_dir=second")
    assert len(asked(project.folder / "second", "val_000001")) == 20


@pytest.mark.parametrize("more", [[], ["data.val_max_samples=1"]])
def test_a_warm_start_does_not_train_on_what_the_run_holds_out(project, recipe, more):
    project.train("trainer.warm_start=true", *more)
    (warm,) = project.folder.glob("runs/echo-sft-*")
    held = asked(project.run, "val_000001")
    assert len(held) == (1 if more else 3) and len(trained(warm)) == 27 and not held & trained(warm)


def test_a_cap_takes_a_fair_sample_and_the_user_can_lift_it(project, recipe):
    project.reward("float(ground_truth == 'easy')")
    for name, count in (("easy", 40), ("hard", 160)):
        project.write(f"{name}.jsonl", [row | {"answer": name} for row in questions(count, name)])
    with (project.folder / "recipes/echo/base.yaml").open("a") as file:
        file.write("\ndata.val_max_samples: 32\n")
    said = project.train("data.val_files=[easy.jsonl,hard.jsonl]", "data.train_batch_size=2")
    assert "32 of 200" in said.partition("after training")[2]
    report, played, said = project.evaluate("run")
    assert played == asked(project.run, "val_000000") and "32 of 200" in said and report["accuracy"] == 6 / 32
    report, _, said = project.evaluate("run", "--max-examples=200")
    assert (
        (report["tasks"], report["accuracy"]) == (200, 0.2)
        and "sample" not in said.partition("Run folder")[0]
        and "changed" not in said
    )
    assert len(read_rollouts(project.run, "val_000000")) == 32
