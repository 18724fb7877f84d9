"""WebShop's 1.2 million products and their goals, up to 9.7 GB from ModelScope.

Fetches and indexes them or, with --source, builds the same layout from WebShop's own files.
"""

import argparse
import json
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from pathlib import Path

from filelock import FileLock
from rich.progress import track

from agent_r1.data.release import fetch_release
from agent_r1.data.tables import keep_earlier, require_replaceable, write_rows
from agent_r1.data.tasks import row_errors
from agent_r1.errors import DataError, exit_on_error
from agent_r1.files import write_text
from recipes.webshop.data_preprocess.make_goals import human_goals, shuffle_and_split, synthetic_goals
from recipes.webshop.data_preprocess.raw import RawFiles, find_raw_files, read_listings
from recipes.webshop.data_preprocess.rows import goal_row
from recipes.webshop.env.full_catalog import ensure_index, was_built_here, write_store
from recipes.webshop.env.goals import Goal, goal_record
from recipes.webshop.env.products import Product
from recipes.webshop.layout import GOALS, RELEASE_FOLDER, STORE, TASK_FILES

GOAL_MAKERS = {"human": human_goals, "synthetic": synthetic_goals}
MAX_GOALS = 100_000


def fetch(target: Path) -> None:
    """Download the release's shop without its Lucene index, and index it.

    The task files come last, so that none is there without its shop.
    """
    if (target / STORE).exists() and was_built_here(target / STORE):
        raise DataError(f"{target} holds a shop that was built with --source. Remove it, or set --local_save_dir.")
    fetch_release(RELEASE_FOLDER, target, [STORE, GOALS, *TASK_FILES.values()])
    print(f"Indexing {target / STORE}")
    ensure_index(target)
    print(f"WebShop is in {target}")


def build(source: Path, target: Path, kind: str | None = None) -> None:
    """Build the shop and its task files from WebShop's own files.

    By default, the small catalogue gets synthetic goals: people wrote only 13 instructions for it.
    """
    raw = find_raw_files(source)
    kind = kind or ("synthetic" if raw.is_small else "human")
    if kind == "human" and raw.human_instructions is None:
        raise DataError(f"{raw.catalogue.parent} has no items_human_ins.json. Add it, or pass --goals synthetic.")
    if (target / STORE).exists() and not was_built_here(target / STORE):
        raise DataError(f"{target} holds the release's shop. Remove it, or set --local_save_dir.")
    require_replaceable(target / name for name in TASK_FILES.values())
    target.mkdir(parents=True, exist_ok=True)
    with FileLock(target / ".build.lock"):
        goals: list[Goal] = []
        with closing(_products(raw, kind, goals, target)) as products:
            write_store(target, products)
        print(f"Indexing {target / STORE}")
        ensure_index(target)
        _write_goals(goals, target, f"webshop_{'small' if raw.is_small else 'full'}")


def _products(raw: RawFiles, kind: str, goals: list[Goal], target: Path) -> Generator[Product, None, None]:
    """Yield the catalogue's products, and add their goals to `goals`. At the end, move an earlier build's aside."""
    instructions = str(raw.human_instructions if kind == "human" else raw.attributes)
    for listing in track(read_listings(raw), raw.catalogue.name, transient=True):
        with row_errors(instructions, listing.product.asin):
            goals += islice(GOAL_MAKERS[kind](listing), MAX_GOALS + 1)
        if len(goals) > MAX_GOALS:
            raise DataError(f"{instructions} gives over {MAX_GOALS:,} goals. Pass --goals human, or fewer products.")
        yield listing.product
    if len(goals) < 2:
        raise DataError(f"{instructions} gives {len(goals)} goals for {raw.catalogue}, and two splits need 2 or more.")
    for path in filter(Path.exists, (target / name for name in (*TASK_FILES.values(), GOALS))):
        keep_earlier(path)


def _write_goals(goals: list[Goal], target: Path, label: str) -> None:
    splits = shuffle_and_split(goals)
    write_text(target / GOALS, json.dumps([goal_record(*numbered) for numbered in enumerate(goals)]))
    for split, indices in splits.items():
        rows = [goal_row(goals[index], index, f"{label}_{split}", split, place) for place, index in enumerate(indices)]
        write_rows(rows, target / TASK_FILES[split])
        print(f"{len(rows)} goals in {target / TASK_FILES[split]}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, help="WebShop's data folder, or a catalogue in it (default: download)")
    parser.add_argument(
        "--goals", choices=GOAL_MAKERS, help="with --source (default: synthetic for the small catalogue, else human)"
    )
    parser.add_argument("--local_save_dir", type=Path, required=True)
    args = parser.parse_args(argv)
    if args.goals and not args.source:
        parser.error("--goals needs --source: the release comes with its goals")
    target = args.local_save_dir.expanduser()
    with exit_on_error():
        if args.source:
            build(args.source.expanduser(), target, args.goals)
        else:
            fetch(target)


if __name__ == "__main__":
    main()
