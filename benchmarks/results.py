"""The README's table, from `compare` on the folders that the benchmarks of learning have left."""

import argparse
from pathlib import Path
from statistics import fmean

from agent_r1 import compare
from benchmarks.common import print_table

RUNS = {
    "Countdown": [(f"learning/seed{seed}@0", f"learning/seed{seed}") for seed in range(3)],
    "ALFWorld": [("alfworld/sft-250-valid_unseen", "alfworld/gigpo-45-valid_unseen")],
    **{
        name: [(f"recipes_learning/{name}/warm-test", f"recipes_learning/{name}/grpo-test")]
        for name in ("webshop", "hotpotqa", "paper_search", "gsm8k", "mbpp")
    },
    "maze": [("maze_learning/grpo@0", "maze_learning/grpo")],
    "Agents SDK": [("framework_learning/grpo@0", "framework_learning/grpo")],
}
"""For each seed of a row, the results before RL and after it."""


def row(pairs: list[list[Path]]) -> list[object]:
    before, after = zip(*(compare(*pair).rows for pair in pairs), strict=True)
    figure = "{:.1%}" if before[0].measure.startswith("accuracy") else "reward {:.2f}"
    means = [figure.format(fmean(each.values[0] for each in own)) for own in (before, after)]
    return [before[0].count.rpartition("of ")[2], *means, "; ".join(str(each.difference) for each in after)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/benchmarks"))
    folder, rows = parser.parse_args().folder, []
    for name, pairs in RUNS.items():
        present = [[folder / each for each in pair] for pair in pairs if (folder / pair[1]).is_dir()]
        rows.append([name, *(row(present) if present else ["not run", "", "", ""])])
    print_table(["Recipe", "Tested on", "Before RL", "After RL", "Against before, by seed"], rows)


if __name__ == "__main__":
    main()
