"""PaSa's queries from Agent-R1's release on ModelScope (2 MB, without answers) or from raw files, and a paper corpus.

The release has no papers. --corpus builds the local paper service's corpus from your own.
"""

import argparse
from pathlib import Path

from agent_r1.data.tables import require_replaceable, write_rows
from agent_r1.errors import DataError, exit_on_error
from recipes.paper_search.data_preprocess.build_corpus import build_corpus
from recipes.paper_search.data_preprocess.rows import TEST_FILE, TRAIN_FILE, Query, fetch_queries, read_queries
from recipes.paper_search.env.corpus import Corpus

CANDIDATES = {
    TRAIN_FILE: ("AutoScholarQuery/train", "train", "AutoScholarQuery/dev", "dev"),
    TEST_FILE: ("RealScholarQuery/test", "AutoScholarQuery/test", "test"),
}
"""The stems of the files to look for in a --source folder, for each split. The first that exists is taken."""
SUFFIXES = (".jsonl", ".jsonl.gz", ".json", ".parquet", ".csv")


def _first_file(folder: Path, stems: tuple[str, ...]) -> Path | None:
    return next(filter(Path.is_file, (folder / f"{stem}{suffix}" for stem in stems for suffix in SUFFIXES)), None)


def _query_files(source: Path) -> dict[str, Path]:
    if not source.is_dir():
        return {TRAIN_FILE: source}
    found = {name: path for name, stems in CANDIDATES.items() if (path := _first_file(source, stems))}
    if TRAIN_FILE not in found:
        raise DataError(f"{source} has no training queries: none of {'.jsonl, '.join(CANDIDATES[TRAIN_FILE])}.jsonl.")
    return found


def _answerable(queries: list[Query], corpus: Corpus, path: Path) -> list[Query]:
    if kept := [query for query in queries if any(map(corpus.get, query.answers))]:
        return kept
    raise DataError(f"No query of {path} has an answer in the corpus. Leave out --answerable, or add papers.")


def _require_apart(training: list[Query], earlier_test: Path) -> None:
    if shared := {query.text for query in training} & {query.text for query in read_queries(earlier_test)}:
        raise DataError(
            f"{len(shared)} of the training queries are also in {earlier_test}, from an earlier pull. "
            "Move that file away, or leave them out."
        )


def prepare(args: argparse.Namespace) -> None:
    data_dir = args.local_save_dir
    sources = _query_files(args.source) if args.source else {}
    require_replaceable([data_dir / name for name in sources], sources.values())
    queries = {name: read_queries(path) for name, path in sources.items()}
    if queries and TEST_FILE not in queries and (data_dir / TEST_FILE).exists():
        _require_apart(queries[TRAIN_FILE], data_dir / TEST_FILE)
    if papers := args.corpus or (args.source and _first_file(args.source, ("papers",))):
        build_corpus(papers, args.links, data_dir, args.overwrite)
    elif args.links:
        raise DataError("--links needs the papers too. Add --corpus.")
    if args.answerable:
        queries = {name: _answerable(queries[name], Corpus(data_dir), path) for name, path in sources.items()}
    for name, path in sources.items():
        write_rows([query.row(index) for index, query in enumerate(queries[name])], data_dir / name)
        print(f"{len(queries[name])} queries of {path} in {data_dir / name}")
    if not (args.source or args.corpus):
        fetch_queries(data_dir)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=_path, help="a file of training queries, or a folder like PaSa's")
    parser.add_argument("--corpus", type=_path, help="a table of papers (default: papers.jsonl[.gz] in --source)")
    parser.add_argument("--links", type=_path, help="a JSON object from each arXiv id to those that it cites")
    parser.add_argument("--answerable", action="store_true", help="keep the queries with an answer in the corpus")
    parser.add_argument("--overwrite", action="store_true", help="replace another corpus")
    parser.add_argument("--local_save_dir", type=_path, required=True, help="the run's recipe.data_dir")
    args = parser.parse_args(argv)
    if args.answerable and not args.source:
        parser.error("--answerable needs --source: the release's queries have no answers.")
    with exit_on_error():
        prepare(args)


if __name__ == "__main__":
    main()
