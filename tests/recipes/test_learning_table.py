"""The figures of the benchmarks' tables of learning, on a worked example."""

from dataclasses import replace

from benchmarks.recipes_learning import cells
from benchmarks.results import row
from tests.helpers.viewer import make_episode, make_step, write_run


def write_test(path, chat, has_verdicts=True, **rewards):
    episodes = [
        replace(
            make_episode(f"{task}:0", agent=[make_step(chat, task, "x", reward=each) for each in own]),
            is_correct=sum(own) == 1 if has_verdicts else None,
        )
        for task, own in rewards.items()
    ]
    return write_run(path, chat, [{"step": 0}], val_0=episodes)


def test_rewards_add_up_per_task_and_gains_are_paired(tmp_path, chat):
    before = write_test(tmp_path / "before", chat, a=[1], b=[0], c=[0], d=[0])
    after = write_test(tmp_path / "after", chat, a=[0.5, 0.5], b=[1], c=[0], d=[0])
    verdict = "1 gained and 0 lost, p = 1.000: within noise"
    assert list(map(str, cells(after, before))) == ["2 of 4 tasks", "50.0% (15.0% to 85.0%)", "0.500 ± 0.289", verdict]
    assert row([[before, after]]) == ["4 tasks", "25.0%", "50.0%", verdict]


def test_a_reward_without_verdicts_is_no_percentage(tmp_path, chat):
    before = write_test(tmp_path / "before", chat, has_verdicts=False, a=[2], b=[3])
    after = write_test(tmp_path / "after", chat, has_verdicts=False, a=[2, 1], b=[3])
    assert row([[before, after]])[:3] == ["2 tasks", "reward 2.50", "reward 3.00"]
