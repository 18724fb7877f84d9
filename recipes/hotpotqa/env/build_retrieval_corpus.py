"""Collects the distinct paragraphs of raw question files into a corpus."""

import argparse
import filecmp
import hashlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from agent_r1.data.tasks import row_errors
from agent_r1.errors import DataError, exit_on_error
from agent_r1.files import atomic
from recipes.hotpotqa.data_preprocess.raw import find_splits, paragraphs, read_records
from recipes.hotpotqa.layout import CORPUS_FILE, require_extra


def build_corpus(sources: Sequence[Path], folder: Path, overwrite: bool = False) -> None:
    target, count = folder / CORPUS_FILE, 0
    with atomic(target) as partial:
        with partial.open("wb") as file:
            for line in _distinct_lines(sources):
                file.write(line)
                count += 1
        if not count:
            raise DataError(f"There are no paragraphs in {', '.join(map(str, sources))}. Give files with contexts.")
        if target.exists() and not overwrite and not filecmp.cmp(partial, target, shallow=False):
            raise DataError(f"{target} holds another corpus. Add --overwrite to replace it, or choose another folder.")
    print(f"{count} passages in {target}", file=sys.stderr)


def _distinct_lines(sources: Sequence[Path]) -> Iterator[bytes]:
    from tqdm import tqdm

    seen = set()
    for path in sources:
        for place, record in tqdm(read_records(path), desc=f"Paragraphs of {path.name}", unit=" questions"):
            with row_errors(str(path), place):
                rows = [{"title": title, "text": text} for title, text in paragraphs(record) if text]
                lines = [f"{json.dumps(row, ensure_ascii=False)}\n".encode() for row in rows]
            for line in lines:
                if (digest := hashlib.blake2b(line, digest_size=12).digest()) not in seen:
                    seen.add(digest)
                    yield line


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--source", type=Path, nargs="+", required=True, help="files, or folders of train and dev files"
    )
    parser.add_argument("--corpus_dir", type=Path, required=True)
    parser.add_argument("--overwrite", action="store_true", help="replace another corpus")
    args = parser.parse_args(argv)
    with exit_on_error():
        require_extra()
        splits = [paths for source in args.source for paths in find_splits(source.expanduser(), "train").values()]
        build_corpus([path for paths in splits for path in paths], args.corpus_dir.expanduser(), args.overwrite)


if __name__ == "__main__":
    main()
