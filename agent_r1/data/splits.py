"""Which files of a data set make up which split, by its card or else by their names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from agent_r1.config.fields import as_list
from agent_r1.data.tables import GZIP, READERS, table_stem, table_suffix
from agent_r1.errors import DataError

Splits = dict[str, list[str]]

VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
USUAL_SUBSETS = ("default", "main", "", "data")
BOOKKEEPING = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def data_files(names: Iterable[str]) -> list[str]:
    return sorted(
        str(path)
        for path in map(PurePosixPath, names)
        if table_suffix(path) in READERS
        and path.name not in BOOKKEEPING
        and not any(part.startswith((".", "__")) for part in path.parts)
    )


def data_files_in(folder: Path) -> list[Path]:
    """The files of rows in a folder. Of those that differ only in their ending, one is taken."""
    return [folder / name for name in one_format(data_files(path.name for path in folder.iterdir()))]


def usual_validation_split(splits: Collection[str]) -> str | None:
    return next((split for split in VALIDATION_SPLITS if split in splits), None)


def subsets_in_card(card: Path, files: list[str]) -> dict[str, Splits]:
    """The subsets and splits that a data set card's `configs` declare. The default one is also named "default"."""
    header = re.match(r"\s*---[^\S\n]*\n(.*?)\n---", card.read_text(encoding="utf-8-sig", errors="replace"), re.DOTALL)
    subsets = {}
    try:
        for entry in (header and yaml.safe_load(header[1]) or {}).get("configs") or []:
            inside = [name for name in files if PurePosixPath(name).is_relative_to(entry.get("data_dir", ""))]
            splits = _declared_splits(entry, inside) if "data_files" in entry else _named_splits(inside, ())
            subsets[str(entry["config_name"])] = splits
            if entry.get("default"):
                subsets["default"] = splits
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise DataError(
            f"{card}: cannot read the `configs` at its top ({error!r:.200}). "
            "Fix them, or name the files with task_reader.type=dataset_file."
        ) from error
    return subsets


def _declared_splits(entry: dict[str, Any], files: list[str]) -> Splits:
    splits: Splits = defaultdict(list)
    for part in as_list(entry["data_files"]):
        split, paths = ("train", part) if isinstance(part, str) else (str(part["split"]), part["path"])
        patterns = [str(PurePosixPath(entry.get("data_dir", ""), path)).replace("**/", "*") for path in as_list(paths)]
        splits[split] += [name for name in files if any(fnmatchcase(name, pattern) for pattern in patterns)]
    return {split: names for split, names in splits.items() if names}


def subsets_by_name(files: list[str], wanted_splits: Collection[str] = ()) -> dict[str, Splits]:
    """The subsets and splits that the file names imply: a subset is a folder. If no name gives a split, all train."""
    known = ("train", *VALIDATION_SPLITS, *wanted_splits)
    folders = defaultdict(list)
    for name in files:
        folders["/".join(part for part in PurePosixPath(name).parent.parts if part.lower() not in known)].append(name)
    named = {folder: splits for folder, names in folders.items() if (splits := _named_splits(names, wanted_splits))}
    return named or {folder: {"train": one_format(names)} for folder, names in folders.items()}


def _named_splits(files: list[str], wanted_splits: Collection[str]) -> Splits:
    """Group files into splits by their names, such as train.jsonl, train-00001.parquet and train/a.csv.

    A looser name, such as my_train.csv, counts only where the split has none of those.
    """
    known = dict.fromkeys([*wanted_splits, "train", *VALIDATION_SPLITS])
    exact: Splits = defaultdict(list)
    loose: Splits = defaultdict(list)
    for name in files:
        path = PurePosixPath(name.lower())
        stem = table_stem(path)
        titles = [stem, re.sub(r"-\d.*", "", stem), *path.parent.parts]
        words = re.split(r"[^a-z]+", stem.replace("training", "train"))
        if split := next((split for split in known if split.lower() in titles), None):
            exact[split].append(name)
        elif split := next((word for word in reversed(words) if word in known), None):
            loose[split].append(name)
    return {split: one_format(names) for split, names in (loose | exact).items()}


def one_format(names: list[str]) -> list[str]:
    """The names, keeping only one of those that differ only in their ending, such as train.csv and train.parquet."""
    chosen: dict[tuple[PurePosixPath, str], str] = {}
    for name in sorted(names, key=_preference):
        path = PurePosixPath(name)
        chosen.setdefault((path.parent, table_stem(path)), name)
    return sorted(chosen.values())


def _preference(name: str) -> tuple[bool, int]:
    return name.lower().endswith(GZIP), list(READERS).index(table_suffix(PurePosixPath(name)))
