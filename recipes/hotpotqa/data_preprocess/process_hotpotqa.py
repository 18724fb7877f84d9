"""HotpotQA's questions, corpus and index from Agent-R1's release on ModelScope (about 2.4 GB), or from raw files.

With --source or --huggingface, all three are built from the raw data.
"""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent_r1.data.download import download_dataset_files
from agent_r1.data.release import fetch_release
from agent_r1.data.tables import require_replaceable, write_rows
from agent_r1.data.tasks import row_errors
from agent_r1.errors import DataError, exit_on_error
from recipes.hotpotqa.data_preprocess.raw import find_splits, read_records
from recipes.hotpotqa.data_preprocess.rows import recognize, stored_row
from recipes.hotpotqa.env.build_index import add_index_options, build_index
from recipes.hotpotqa.env.build_retrieval_corpus import build_corpus
from recipes.hotpotqa.env.encoder import RELEASE_ENCODER
from recipes.hotpotqa.env.index import build_command
from recipes.hotpotqa.layout import CORPUS_FILE, DATASETS, HOTPOTQA, INDEX_FILE, QUESTIONS, Dataset, require_extra

HUB_REPOSITORY = "hotpotqa/hotpot_qa"
BUILD_OPTIONS = ("embedding_model_name", "embedding_device", "index_type", "overwrite", "no_index")


def pull(dataset: Dataset, data_dir: Path) -> None:
    folder = data_dir / dataset.corpus_folder
    fetch_release(QUESTIONS, data_dir / QUESTIONS, list(dataset.question_files.values()))
    fetch_release(dataset.corpus_folder, folder, dataset.released_corpus)
    if not (folder / INDEX_FILE).exists():
        command = build_command(folder, RELEASE_ENCODER, "--index_type", "approximate", "--embedding_device", "cuda")
        print(f"The release has no index for {folder / CORPUS_FILE}. Build one:\n    {command}", file=sys.stderr)


def build(dataset: Dataset, data_dir: Path, sources: Mapping[str, list[Path]], overwrite: bool) -> None:
    splits = [split for split in sources if split in dataset.question_files]
    if not splits:
        raise DataError(f"{dataset.name} is for evaluation, so its --source needs a dev or validation file.")
    raw = [path for paths in sources.values() for path in paths]
    require_replaceable([dataset.questions(data_dir, split) for split in splits], raw)
    questions = {split: _read_questions(sources[split], dataset, split) for split in splits}
    build_corpus(raw, data_dir / dataset.corpus_folder, overwrite)
    for split, rows in questions.items():
        write_rows(rows, dataset.questions(data_dir, split))
        print(f"{len(rows)} questions in {dataset.questions(data_dir, split)}")


def _read_questions(paths: list[Path], dataset: Dataset, split: str) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for path in paths:
        for place, record in read_records(path):
            with row_errors(str(path), place):
                if (origin := recognize(record)) and origin is not dataset:
                    raise ValueError(f"this is a record of {origin.name}. Add --dataset {origin.name}.")
                rows.append(stored_row(record | {"data_source": None}, dataset, split, len(rows)))
    return rows


def _sources(source: Path | None, dataset: Dataset) -> dict[str, list[Path]]:
    if source:
        return find_splits(source.expanduser(), next(iter(dataset.question_files)))
    if dataset is not HOTPOTQA:
        raise DataError(
            f"--huggingface is for hotpotqa. Pull {dataset.name} without it, or give its files as --source."
        )
    splits = dataset.question_files
    return {split: download_dataset_files(HUB_REPOSITORY, f"distractor/{split}-*.parquet") for split in splits}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    origin = parser.add_mutually_exclusive_group()
    origin.add_argument("--source", type=Path, help="a raw file, or a folder with train and dev files")
    origin.add_argument("--huggingface", action="store_true", help=f"download the raw data from {HUB_REPOSITORY}")
    parser.add_argument("--dataset", choices=list(DATASETS), default=HOTPOTQA.name)
    parser.add_argument("--local_save_dir", type=Path, required=True, help="the run's recipe.data_dir")
    parser.add_argument("--no_index", action="store_true", help="build only the questions and the corpus")
    add_index_options(parser)
    args = parser.parse_args(argv)
    dataset, data_dir = DATASETS[args.dataset], args.local_save_dir.expanduser()
    with exit_on_error():
        if not (args.source or args.huggingface):
            if given := [name for name in BUILD_OPTIONS if getattr(args, name) != parser.get_default(name)]:
                parser.error(f"--{given[0]} needs --source or --huggingface: the release is fetched as it is.")
            pull(dataset, data_dir)
            return
        require_extra()
        build(dataset, data_dir, _sources(args.source, dataset), args.overwrite)
        if not args.no_index:
            folder = data_dir / dataset.corpus_folder
            build_index(folder, args.embedding_model_name, args.embedding_device, args.index_type, args.overwrite)


if __name__ == "__main__":
    main()
