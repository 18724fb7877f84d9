"""Builds the faiss index of a corpus. If it is interrupted, the same command resumes."""

import argparse
import hashlib
import math
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from agent_r1.errors import DataError, exit_on_error
from agent_r1.files import atomic
from recipes.hotpotqa.env.corpus import Corpus
from recipes.hotpotqa.env.encoder import SMALL_ENCODER, Encoder, load_encoder
from recipes.hotpotqa.env.index import read_record, save_index
from recipes.hotpotqa.layout import CORPUS_FILE, INDEX_FILE, require_extra

SHARD_PASSAGES = 1024
TRAINING_VECTORS_PER_CELL = 40
MIN_PROBED_CELLS = 32


def build_index(
    folder: Path, encoder_name: str, device: str = "cpu", index_type: str = "exact", overwrite: bool = False
) -> None:
    require_extra()
    corpus, target = Corpus(folder / CORPUS_FILE), folder / INDEX_FILE
    encoder, work = load_encoder(encoder_name, device), folder / ".embeddings"
    with FileLock(folder / ".index.lock"):
        if target.exists() and not overwrite:
            record = read_record(folder)
            same_input = record and (record.corpus_sha256, record.index_type) == (corpus.sha256, index_type)
            if not (record and same_input and encoder.is_the_one_with(record.encoder_fingerprint)):
                raise DataError(f"{target} exists, and is not this index. Add --overwrite to replace it.")
            return
        shards = _embed(corpus, encoder, work)
        save_index(
            assemble_index(shards, len(corpus), len(encoder.fingerprint), index_type), index_type, corpus, encoder
        )
        shutil.rmtree(work)
    print(f"{len(corpus)} passages indexed with {encoder.name} in {target}", file=sys.stderr)


def _embed(corpus: Corpus, encoder: Encoder, work: Path) -> list[Path]:
    from tqdm import tqdm

    folder = work / hashlib.sha256(f"{corpus.sha256} {encoder.name} {SHARD_PASSAGES}".encode()).hexdigest()[:16]
    fingerprint = folder / "encoder.npy"
    if folder.exists() and not (fingerprint.exists() and encoder.is_the_one_with(np.load(fingerprint))):
        shutil.rmtree(folder)
    _save(fingerprint, np.array(encoder.fingerprint))
    starts = range(0, len(corpus), SHARD_PASSAGES)
    shards = {folder / f"{start}.npy": range(start, min(start + SHARD_PASSAGES, len(corpus))) for start in starts}
    left = {path: ids for path, ids in shards.items() if not path.exists()}
    done = len(corpus) - sum(map(len, left.values()))
    with tqdm(desc="Encoding", total=len(corpus), initial=done, unit=" passages") as progress:
        for path, ids in left.items():
            _save(path, encoder.passages(corpus.read(ids)))
            progress.update(len(ids))
    return list(shards)


def _save(path: Path, vectors: np.ndarray) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        np.save(file, vectors)


def assemble_index(shards: list[Path], count: int, dimension: int, index_type: str) -> Any:
    import faiss
    from tqdm import tqdm

    index: Any = faiss.IndexFlatIP(dimension)
    if index_type == "approximate":
        cells = max(1, min(2 * math.isqrt(count), count // TRAINING_VECTORS_PER_CELL))
        index = faiss.index_factory(dimension, f"IVF{cells},SQ8", faiss.METRIC_INNER_PRODUCT)
        stride = max(1, count // (cells * TRAINING_VECTORS_PER_CELL))
        index.train(np.concatenate([np.load(shard)[::stride].copy() for shard in shards]))
        index.nprobe = max(MIN_PROBED_CELLS, cells // 16)
    for shard in tqdm(shards, desc="Indexing", unit=" shards"):
        index.add(np.load(shard))
    return index


def add_index_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--embedding_model_name", default=SMALL_ENCODER, help="the encoder (default: %(default)s)")
    parser.add_argument("--embedding_device", default="cpu", help="such as cuda (default: cpu)")
    parser.add_argument("--index_type", choices=["exact", "approximate"], default="exact")
    parser.add_argument("--overwrite", action="store_true", help="replace what was built or fetched before")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus_dir", type=Path, required=True, help=f"the folder that holds {CORPUS_FILE}")
    add_index_options(parser)
    args = parser.parse_args(argv)
    with exit_on_error():
        folder = args.corpus_dir.expanduser()
        build_index(folder, args.embedding_model_name, args.embedding_device, args.index_type, args.overwrite)


if __name__ == "__main__":
    main()
