"""Choosing tasks by their outcomes."""

from collections import Counter

import pytest

from agent_r1 import TaskOutcome
from agent_r1.data.order import order_of
from tests.helpers.support import configure, make_task, read_rollouts

CURRICULUM = """
def shortest_first(choice):
    unseen = [task for name, task in choice.tasks.items() if name not in choice.outcomes]
    assert all(own[-1].iteration < choice.iteration and 0 <= own[-1].reward <= 1 for own in choice.outcomes.values())
    return sorted(unseen, key=lambda task: task.instruction)[: choice.count]

def strangers(choice):
    return ["q1."]
"""


def test_tasks_with_signal_come_more_often_and_every_task_has_its_turn():
    tasks = [make_task(f"q{number}", name=str(number)) for number in range(100)]
    order = order_of(tasks, configure("data={train_batch_size:10,task_order:signal}"))
    turns = Counter()
    for iteration in range(1, 41):
        names = [task.id for task in order.take()]
        assert len(set(names)) == len(names) <= 10
        turns.update(names)
        order.record(iteration, {name: TaskOutcome(iteration, 0, None, int(name) < 20) for name in names})
        assert iteration < 20 or len(turns) == 100
    assert sum(turns[str(number)] for number in range(20)) > 0.45 * turns.total()


def test_a_task_whose_rewards_barely_differed_does_not_come_again():
    tasks = [make_task(f"q{number}", name=str(number)) for number in range(30)]
    order = order_of(tasks, configure("data={train_batch_size:10,task_order:signal,shuffle:false}"))
    spreads = zip(order.take(), [0.5, 0.04, 0.4, 0, 0.22, 0.3, 0, 0, 0, 0], strict=True)
    order.record(1, {task.id: TaskOutcome(1, 0.3, None, spread > 0, spread) for task, spread in spreads})
    order.record(4, {})
    assert sorted(int(task.id) for task in order.take()) == [0, 2, 4, 5, *range(10, 16)]


def batches(run, count):
    return [sorted({row["task_id"] for row in read_rollouts(run, f"train_{n + 1:06d}")}) for n in range(count)]


def test_a_resumed_run_chooses_as_one_that_never_stopped(project):
    settings = "data.task_order=signal", "agent.isolation=thread", "trainer={val_before_train:false,test_freq:-1}"
    said = project.train(*settings, "trainer.total_training_steps=8", "trainer.default_local_dir=whole")
    for steps in (3, 8):
        project.train(*settings, f"trainer.total_training_steps={steps}")
    assert batches(project.run, 8) == batches(project.folder / "whole", 8)
    repeated = [line["rollout/repeated_tasks"] for line in project.metrics()[1:]]
    assert repeated[:4] == [0] * 4 and repeated[4] > 0 and said.count("on chosen tasks") == 8


def test_a_users_order_decides(project):
    (project.folder / "order.py").write_text(CURRICULUM)
    settings = "data.val_files=tasks.jsonl", "data.val_max_samples=30", "trainer.total_training_steps=2"
    project.train(*settings, "data.task_order=order.py:shortest_first")
    asked = [
        {row["prompt_text"].split("user\n")[1].split(".")[0] for row in read_rollouts(project.run, f"train_00000{n}")}
        for n in (1, 2)
    ]
    assert asked == [{"q0", "q1", "q10", "q11"}, {"q12", "q13", "q14", "q15"}]
    said = project.train(*settings, "data.task_order=order.py:strangers", "trainer.default_local_dir=b", status=1)
    assert "data.task_order must return from 1 to 4 of its tasks" in said


@pytest.mark.parametrize("more", ["algorithm=dapo", "trainer.max_staleness=1"])
def test_the_order_works_with_dynamic_sampling_and_with_overlap(project, more):
    project.train("data.task_order=signal", "agent.isolation=thread", "trainer.total_training_steps=8", more)
    assert any(line["rollout/repeated_tasks"] for line in project.metrics()[1:])
    for number in range(1, 9):
        rows = read_rollouts(project.run, f"train_{number:06d}")
        assert set(Counter(row["task_id"] for row in rows).values()) == {2}
