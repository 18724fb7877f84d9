"""Jiayi-Pan/Countdown-Tasks-3to4. Optional: by default the recipe generates its puzzles.

Prepares that data set, or a file like it, as train.parquet and test.parquet.
"""

import argparse
from pathlib import Path

from agent_r1.data.download import download_dataset_files
from agent_r1.data.layouts import VERL_COLUMNS
from agent_r1.data.tables import iter_rows, require_replaceable, write_rows
from agent_r1.data.tasks import parse_structured, row_errors
from agent_r1.errors import DataError, exit_on_error
from recipes.countdown.data_preprocess.rows import worded
from recipes.countdown.prompts import STYLES
from recipes.countdown.puzzles import Puzzle

REPOSITORY = "Jiayi-Pan/Countdown-Tasks-3to4"
DEFAULT_TEST_SIZE = 500


def read_puzzles(paths: list[Path], numbers: int | None) -> list[Puzzle]:
    """Read the distinct puzzles of these files. Repeats are dropped, so that no test puzzle is also trained on."""
    puzzles: dict[tuple[int, ...], Puzzle] = {}
    for path in paths:
        for place, row in iter_rows(path, ("target", "nums", *VERL_COLUMNS)):
            with row_errors(str(path), place):
                puzzle = Puzzle.from_row(parse_structured(row))
            if numbers in (None, len(puzzle.numbers)):
                puzzles.setdefault(puzzle.key, puzzle)
    return list(puzzles.values())


def write_splits(puzzles: list[Puzzle], test_size: int | None, style: str, folder: Path) -> None:
    test_size = min(DEFAULT_TEST_SIZE, max(1, len(puzzles) // 5)) if test_size is None else test_size
    if not 0 < test_size < len(puzzles):
        raise DataError(f"Cannot take {test_size} test puzzles out of {len(puzzles)}. Check --test_size and --numbers.")
    for split, members in (("train", puzzles[:-test_size]), ("test", puzzles[-test_size:])):
        rows = [
            worded({"target": puzzle.target, "nums": puzzle.numbers}, style)
            | {"ability": "math", "extra_info": {"split": split, "index": index}}
            for index, puzzle in enumerate(members)
        ]
        write_rows(rows, folder / f"{split}.parquet")
        print(f"{len(rows)} puzzles in {folder / f'{split}.parquet'}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="a file with the columns target and nums (default: download)")
    parser.add_argument("--local_save_dir", type=Path, required=True)
    parser.add_argument("--numbers", type=int, help="keep only the puzzles with this many numbers")
    parser.add_argument("--test_size", type=int, help="puzzles taken from the end (default: 500, or at most a fifth)")
    parser.add_argument("--prompt_style", choices=STYLES, default="reasoning", help="a run uses recipe.prompt_style")
    args = parser.parse_args(argv)
    with exit_on_error():
        paths = [args.source.expanduser()] if args.source else download_dataset_files(REPOSITORY, "*train*.parquet")
        folder = args.local_save_dir.expanduser()
        require_replaceable([folder / "train.parquet", folder / "test.parquet"], paths)
        write_splits(read_puzzles(paths, args.numbers), args.test_size, args.prompt_style, folder)


if __name__ == "__main__":
    main()
