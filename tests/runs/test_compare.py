"""`agent-r1 compare`, on folders whose results are known."""

import csv
import io
import json
import math
import statistics
from dataclasses import replace

import pytest

from agent_r1 import AgentR1Error, Episode, compare
from agent_r1.cli import main
from agent_r1.runs.figure import curve
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.paired import exact_p
from tests.helpers.support import make_task
from tests.helpers.viewer import one_step, write_run

ACCURACY = "val-core/default/acc/mean@1"


def episodes(marks, file="tasks", first=0):
    """Each word has the rewards of one task's attempts."""
    return [
        replace(
            one_step(None, f"{file}:{row}:{at}", "r", int(mark)),
            task=make_task(f"q{row + first}", name=f"{file}:{row}"),
        )
        for row, word in enumerate(marks.split())
        for at, mark in enumerate(word)
    ]


@pytest.fixture
def measured(tmp_path):
    def write(name, marks, **more):
        return write_run(tmp_path / name, metrics=[{"step": 0, ACCURACY: 0.5}], val_0=episodes(marks, **more))

    return write


@pytest.mark.parametrize(("gained", "lost"), [(6, 0), (0, 0), (5, 5), (12, 3), (40, 61), (700, 800)])
def test_the_exact_p_is_the_binomial_tail(gained, lost):
    count = gained + lost
    as_uneven = sum(math.comb(count, k) for k in range(count + 1) if abs(2 * k - count) >= abs(gained - lost))
    assert exact_p(gained, lost) == pytest.approx(as_uneven / 2**count)


def test_two_results_on_the_same_tasks_are_paired(measured, capsys):
    first, second = measured("a", "1 1 0 0 0 0 0 0 0 0"), measured("b", "1 1 1 1 1 1 1 1 0 0", file="renamed")
    assert main(["compare", str(first), str(second)]) == 0
    _, one, two = capsys.readouterr().out.splitlines()[:3]
    assert all(part in one for part in ("20.0%", "2 of 10 tasks", "5.7% to 51.0%"))
    assert all(
        part in two for part in ("80.0%", "8 of 10", "49.0% to 94.3%", "6 gained and 0 lost, p = 0.031: a real gain")
    )
    assert "0 gained and 6 lost, p = 0.031: a real loss" in str(compare(second, first))
    assert "1 gained and 0 lost, p = 1.000: within noise" in str(compare(first, measured("c", "1 1 1 0 0 0 0 0 0 0")))


def test_different_tasks_under_the_same_ids_are_not_paired(measured):
    found = compare(measured("a", "0 0 0"), measured("b", "1 1 1", first=1))
    assert [row.difference for row in found.rows] == [None, None] and found.unpaired == ["b"]
    assert "different tasks" in str(found) and "gained" not in str(found)


def test_several_attempts_count_by_their_tasks(measured):
    # 48 attempts more are right, but all on three tasks, whose signs can fall in 8 ways.
    first, second = (measured(name, " ".join([mark * 16] * 3 + ["01" * 8] * 7)) for name, mark in ("a0", "b1"))
    row = compare(first, second).rows[1]
    assert row.count == "104 of 160 attempts at 10 tasks" and row.difference.mean == pytest.approx(0.3)
    assert row.difference.p == pytest.approx(2 / 8, abs=0.02) and row.difference.interval == pytest.approx((0, 0.6))


def test_without_a_correct_attempt_the_rewards_are_compared(tmp_path):
    def write(name, marks, correct=()):
        own = [replace(each, is_correct=at in correct) for at, each in enumerate(episodes(marks))]
        return write_run(tmp_path / name, metrics=[{"step": 0, ACCURACY: 0}], val_0=own)

    first = write("a", "1 1 1 1 1 1 5 5")
    change = compare(first, write("b", "3 3 3 3 3 3 5 5")).rows[1].difference
    assert change.mean == pytest.approx(1.5) and change.p == pytest.approx(2 / 2**6, abs=0.01)
    assert str(change).startswith("in reward, 6 gained and 0 lost, by +1.500") and not change.is_within_noise
    same, solved = write("c", "1 1 1 1 1 1 5 5"), write("d", "3 3 3 3 3 3 5 5", correct=[0])
    assert str(compare(first, same).rows[1].difference) == "0 gained and 0 lost, p = 1.000: within noise"
    assert str(compare(first, solved).rows[1].difference) == "1 gained and 0 lost, p = 1.000: within noise"


def test_a_failed_episode_is_a_task_that_was_not_solved(measured):
    first, second = measured("a", "1 1 1"), measured("b", "1 1")
    failed = Episode(id="tasks:2:0", task=make_task("q2", name="tasks:2"), error="KeyError", traceback="")
    RunFolder(second).record_failures(0, [failed], validating=True)
    row = compare(first, second).rows[1]
    assert (row.count, row.difference.lost) == ("2 of 3 tasks", 1)


def test_a_name_stays_text_in_every_format(measured, tmp_path):
    runs = [measured(name, "1 0") for name in ("=cmd|x", "a_b & $c%")]
    for suffix in (".csv", ".tex", ".md"):
        assert main(["compare", *map(str, runs), "--table", str(tmp_path / f"table{suffix}")]) == 0
    rows = list(csv.DictReader(io.StringIO((tmp_path / "table.csv").read_text())))
    assert [(row["Run"], row["Mean"]) for row in rows] == [("'=cmd|x", "50.0%"), ("a_b & $c%", "50.0%")]
    assert r"a\_b \& \$c\% & accuracy on default & 1 & 50.0\%" in (tmp_path / "table.tex").read_text()
    assert r"| =cmd\|x |" in (tmp_path / "table.md").read_text()


@pytest.mark.parametrize(("given", "message"), [("gone", "is no run"), ("a@7", "It validated at: 0"), ("new", "newer")])
def test_what_cannot_be_compared_is_named(measured, tmp_path, given, message):
    measured("a", "1")
    (tmp_path / "new").mkdir()
    (tmp_path / "new/sweep.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(AgentR1Error, match=message):
        compare(tmp_path / given)


def test_a_run_its_evaluation_and_its_closing_line_agree(project):
    said = project.train("trainer.total_training_steps=2")
    before, after = compare("run").rows
    assert [before.values, after.values] == [[line[ACCURACY]] for line in project.metrics()[::2]]
    assert f"That is {after.count} (95% interval" in said and f"{after.difference}." in said
    project.evaluate("run")
    again = compare("run", "eval0").rows[1]
    assert again.values == after.values and (again.difference.gained, again.difference.lost) == (0, 0)


def test_a_sweep_is_taken_by_seeds_and_drawn_with_its_bands(project):
    project.train(
        "-m", "actor.optim.lr=0.1,0.3", "trainer.seed=0,1,2", "data.val_max_samples=8", "agent.isolation=thread"
    )
    found = compare("run")
    seeds = [RunFolder(path) for path in sorted(project.run.glob("*lr=0.3*"))]
    ends = [each.metrics()[-1][ACCURACY] for each in seeds]
    assert [row.run for row in found.rows] == ["actor.optim.lr=0.1", "actor.optim.lr=0.3"]
    assert found.rows[1].values == ends and f"{statistics.stdev(ends):.1%}" in found.table().splitlines()[2]
    assert set(found.differences) == {"actor_rollout_ref.actor.optim.lr", "trainer.seed"}
    assert (project.run / "table.md").read_text() == found.table("markdown") + "\n"
    steps, means, low, _ = curve([(each, {}) for each in seeds], ACCURACY)
    assert list(steps) == [0, 1] and means[1] - low[1] == pytest.approx(statistics.stdev(ends))
    project.command("compare", "run", "--figure", "curves.pdf")
    assert (drawn := (project.folder / "curves.pdf").read_bytes()).startswith(b"%PDF") and b"/Type3" not in drawn
    assert "reward/mean" in project.command("compare", "run", "--figure", "a.png", "--metric", "reward/meen", status=1)
