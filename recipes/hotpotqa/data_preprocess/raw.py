"""Raw records, streamed: HotpotQA and 2WikiMultiHopQA (official and Hugging Face layouts), and MuSiQue."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from agent_r1.data.columns import as_text
from agent_r1.data.splits import data_files_in
from agent_r1.data.tables import Located, iter_rows, table_suffix
from agent_r1.errors import DataError

COLUMNS = (
    *("question", "answer", "answer_aliases", "_id", "id", "type", "level"),
    *("context", "paragraphs", "evidences", "question_decomposition"),
)
SPLIT_WORDS = {"train": "train", "dev": "validation", "val": "validation", "valid": "validation"}
SPLIT_WORDS["validation"] = "validation"
OTHER_SETTINGS = {"fullwiki", "full"}
"""Words in the names of files that are passed over: they repeat the questions, perhaps without the evidence."""


def find_splits(source: Path, usual_split: str) -> dict[str, list[Path]]:
    """The raw files of each split in a file or folder. A lone file whose name gives no split is `usual_split`."""
    if source.is_file():
        return {_split_of(source) or usual_split: [source]}
    if not source.is_dir():
        raise DataError(f"{source} does not exist. Give a file, or a folder with train and dev files.")
    folder = source / "distractor" if (source / "distractor").is_dir() else source
    files = data_files_in(folder)
    # Beside the official formats, a CSV file is more likely to be notes or predictions.
    files = [path for path in files if table_suffix(path) not in (".csv", ".tsv")] or files
    splits = {}
    for split in ("train", "validation"):
        if paths := [path for path in files if _split_of(path) == split]:
            splits[split] = [path for path in paths if not OTHER_SETTINGS & set(_words(path))] or paths
    if not splits:
        raise DataError(f"{folder} has no data file with train, dev or validation in its name. Give a file.")
    return splits


def _words(path: Path) -> list[str]:
    return re.split(r"[^a-z]+", path.stem.lower())


def _split_of(path: Path) -> str | None:
    return next((SPLIT_WORDS[word] for word in _words(path) if word in SPLIT_WORDS), None)


def read_records(path: Path) -> Iterator[Located]:
    return iter_rows(path, COLUMNS, default_suffix=".json")


def paragraphs(record: Mapping[str, Any]) -> list[tuple[str, str]]:
    """A record's paragraphs as (title, text). Sentences are joined by spaces, as in the release's corpus."""
    try:
        if listed := _parsed(record.get("paragraphs") or None):
            pairs = [(each["title"], each["paragraph_text"]) for each in listed]
        elif isinstance(context := _parsed(record["context"]), dict):
            pairs = list(zip(context["title"], context["sentences"], strict=True))
        else:
            pairs = context
        return [(as_text(title), as_text(" ".join(text) if isinstance(text, list) else text)) for title, text in pairs]
    except (KeyError, TypeError, ValueError, RecursionError):
        raise ValueError(
            "the record needs a 'context' of [title, sentences] pairs or of {title, sentences} lists, or 'paragraphs' "
            "with title and paragraph_text. For a file of questions alone, set data.train_files or data.val_files."
        ) from None


def _parsed(cell: Any) -> Any:
    return json.loads(cell) if isinstance(cell, str) else cell
