"""The figures of benchmarks/recipes_learning.py, on a worked example."""

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.recipes_learning import Scores


def test_rewards_add_up_per_task_and_gains_are_paired(tmp_path):
    steps = {"task_id": list("aabcd"), "reward": [0.5, 0.5, 1, 0, 0], "is_correct": [True, True, True, False, False]}
    (tmp_path / "rollouts").mkdir()
    pq.write_table(pa.table(steps), tmp_path / "rollouts/val_000000.parquet")
    before = Scores({}, {"a": 1, "b": 0, "c": 0, "d": 0})
    assert Scores.of(tmp_path).cells(before) == [4, "50.0% (15.0% to 85.0%)", "0.500 ± 0.289", "0.250 ± 0.250"]
