"""Generated mazes. Optional: a run generates the same ones.

Writes their seeds as train.parquet and test.parquet, with the sizes of the gpu profile unless overrides give others.
"""

import argparse
from pathlib import Path

from agent_r1 import load_config
from agent_r1.data.tables import require_replaceable, write_rows
from agent_r1.errors import exit_on_error
from recipes.maze.data_preprocess.rows import default_rows, prepare_row


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as recipe.size=7")
    parser.add_argument("--local_save_dir", type=Path, required=True)
    args = parser.parse_args(argv)
    with exit_on_error():
        recipe = load_config(["recipe=maze", "profile=gpu", *args.overrides]).recipe
        folder = args.local_save_dir.expanduser()
        targets = {"train": folder / "train.parquet", "val": folder / "test.parquet"}
        require_replaceable(targets.values(), [])
        for split, target in targets.items():
            write_rows(rows := [prepare_row(row, recipe) for row in default_rows(split, recipe)], target)
            print(f"{len(rows)} mazes in {target}")


if __name__ == "__main__":
    main()
