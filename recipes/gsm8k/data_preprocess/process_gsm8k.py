"""openai/gsm8k. Optional: by default the recipe downloads it on first use.

Prepares that data set, or files like it, as train.parquet and test.parquet.
"""

import argparse
from pathlib import Path
from typing import Any

from agent_r1.data.splits import data_files_in
from agent_r1.data.tables import iter_rows, require_replaceable, table_stem, write_rows
from agent_r1.data.tasks import require_columns, row_errors
from agent_r1.errors import DataError, exit_on_error
from recipes.gsm8k.data_preprocess.rows import RAW_COLUMNS, download_split, stored_row

SPLITS = ("train", "test")


def find_splits(source: Path | None) -> dict[str, list[Path]]:
    if source is None:
        return {split: download_split(split) for split in SPLITS}
    if not source.is_dir():
        return {"test" if source.name.lower().startswith("test") else "train": [source]}
    folder = source / "main" if (source / "main").is_dir() else source
    files = data_files_in(folder)
    # train.jsonl and train-00000-of-00001.parquet count; train_socratic.jsonl, which repeats the questions, does not.
    splits = {
        split: [path for path in files if table_stem(path).lower().partition("-")[0] == split] for split in SPLITS
    }
    if not any(splits.values()):
        raise DataError(f"{source} holds no file named like train.jsonl or test.parquet. Give one file as --source.")
    return {split: paths for split, paths in splits.items() if paths}


def read_split(paths: list[Path], mode: str, split: str) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for path in paths:
        for place, row in iter_rows(path, RAW_COLUMNS):
            with row_errors(str(path), place):
                require_columns(row, RAW_COLUMNS)
                rows.append(stored_row(row, mode, split, len(rows)))
    return rows


def main(argv: list[str] | None = None, mode: str = "single") -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="a folder with train and test files, or a file (default: download)")
    parser.add_argument("--local_save_dir", type=Path, required=True)
    args = parser.parse_args(argv)
    with exit_on_error():
        sources = find_splits(args.source and args.source.expanduser())
        targets = {split: args.local_save_dir.expanduser() / f"{split}.parquet" for split in sources}
        require_replaceable(targets.values(), [path for paths in sources.values() for path in paths])
        for split, rows in {split: read_split(paths, mode, split) for split, paths in sources.items()}.items():
            write_rows(rows, targets[split])
            print(f"{len(rows)} problems in {targets[split]}")


if __name__ == "__main__":
    main()
