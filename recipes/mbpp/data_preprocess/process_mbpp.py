"""google-research-datasets/mbpp. Optional: by default the recipe downloads it on first use.

Prepares that data set as train.parquet and test.parquet, split by the problems' ids.
"""

import argparse
from pathlib import Path

from agent_r1.data.tables import require_replaceable, write_rows
from agent_r1.errors import exit_on_error
from recipes.mbpp.data_preprocess.rows import SPLITS, prepare_row, published_rows


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="mbpp.jsonl, or a copy of the hub's folder (default: download)")
    parser.add_argument("--local_save_dir", type=Path, required=True)
    args = parser.parse_args(argv)
    source = args.source and args.source.expanduser()
    with exit_on_error():
        targets = {split: args.local_save_dir.expanduser() / f"{split}.parquet" for split in SPLITS}
        require_replaceable(targets.values(), [source] if source else [])
        for split, rows in published_rows(source).items():
            if rows:
                write_rows([prepare_row(row, {"mode": "single"}) for row in rows], targets[split])
            print(f"{len(rows)} problems" + (f" in {targets[split]}" if rows else f" are of the {split} split"))


if __name__ == "__main__":
    main()
