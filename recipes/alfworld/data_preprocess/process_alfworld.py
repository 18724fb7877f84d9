"""ALFWorld's text games, 1.3 GB from ModelScope.

Fetches them ready to use or, with --source, builds the same layout from ALFWorld's own json_2.1.1 folder.
"""

import argparse
import shutil
from pathlib import Path

from rich.progress import track

from agent_r1.data.release import fetch_release
from agent_r1.data.tables import Record, require_replaceable, write_rows
from agent_r1.errors import DataError, exit_on_error
from agent_r1.files import atomic
from recipes.alfworld.data_preprocess.demonstrations import import_demonstrations
from recipes.alfworld.data_preprocess.rows import VALIDATION_SPLITS
from recipes.alfworld.data_preprocess.trials import GAME, trial_row
from recipes.alfworld.env.games import ARCHIVE, FOLDER

SPLITS = ("train", *VALIDATION_SPLITS)


def fetch(target: Path) -> None:
    """Download the release's games and task files. The games come first, so that no task file is without them."""
    games = [] if (target / FOLDER).is_dir() and (target / "train.parquet").exists() else [ARCHIVE]
    fetch_release("alfworld", target, [*games, *(f"{split}.parquet" for split in SPLITS)])
    print(f"ALFWorld is in {target}")


def build(source: Path, target: Path) -> None:
    root = source / "json_2.1.1" if (source / "json_2.1.1").is_dir() else source
    folders = {split: root / split for split in SPLITS}
    if not folders["train"].is_dir() and (root / "valid_train").is_dir():
        print(f"{root} has no train folder, so the games of valid_train are the training set.")
        folders["train"] = root / "valid_train"
    require_replaceable(target / f"{split}.parquet" for split, folder in folders.items() if folder.is_dir())
    tables = {split: _copy_split(folder, split, target) for split, folder in folders.items() if folder.is_dir()}
    if not tables:
        raise DataError(f"{source} has none of the folders {', '.join(SPLITS)}. Give ALFWorld's json_2.1.1 folder.")
    for split, rows in tables.items():
        write_rows(rows, target / f"{split}.parquet")
        print(f"{len(rows)} games in {target / f'{split}.parquet'}")


def _copy_split(folder: Path, split: str, target: Path) -> list[Record]:
    rows: list[Record] = []
    for game_file in track(sorted(folder.glob(f"*/*/{GAME}")), folder.name, transient=True):
        if row := trial_row(game_file, split, len(rows)):
            with atomic(target / FOLDER / row["extra_info"]["game_relative_path"]) as partial:
                shutil.copyfile(game_file, partial)
            rows.append(row)
    if not rows:
        raise DataError(f"{folder} holds no solvable <task>/<trial>/{GAME}. Fetch the games with alfworld-download.")
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="json_2.1.1, or the folder that holds it (default: download)")
    parser.add_argument("--demonstrations", type=Path, help="recorded episodes of training games, for algorithm=sft")
    parser.add_argument("--local_save_dir", type=Path, required=True)
    args = parser.parse_args(argv)
    with exit_on_error():
        if args.source:
            build(args.source.expanduser(), args.local_save_dir.expanduser())
        else:
            fetch(args.local_save_dir.expanduser())
        if args.demonstrations:
            import_demonstrations(args.demonstrations.expanduser(), args.local_save_dir.expanduser())


if __name__ == "__main__":
    main()
