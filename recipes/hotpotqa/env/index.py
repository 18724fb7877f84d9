"""A faiss index, and the record beside it of what it was built from."""

import shlex
import sys
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from agent_r1.errors import DataError
from agent_r1.files import atomic, write_text
from recipes.hotpotqa.env.corpus import Corpus
from recipes.hotpotqa.env.encoder import RELEASE_ENCODER, Encoder, load_encoder
from recipes.hotpotqa.layout import INDEX_FILE

RECORD_FILE = "index.json"
MATRIX_PRODUCT_QUERIES = 8


class IndexRecord(BaseModel):
    format: Literal[1] = 1
    encoder: str
    index_type: str
    corpus_sha256: str
    index_bytes: int
    encoder_fingerprint: list[float]


def build_command(folder: Path, encoder_name: str | None, *options: str) -> str:
    named = ["--embedding_model_name", encoder_name] if encoder_name else []
    module = "recipes.hotpotqa.env.build_index"
    return shlex.join([sys.executable, "-m", module, "--corpus_dir", str(folder), *named, *options])


def save_index(index: Any, index_type: str, corpus: Corpus, encoder: Encoder) -> None:
    import faiss

    target = corpus.path.with_name(INDEX_FILE)
    with atomic(target) as partial:
        faiss.write_index(index, str(partial))
        record = IndexRecord(
            encoder=encoder.name,
            index_type=index_type,
            corpus_sha256=corpus.sha256,
            index_bytes=partial.stat().st_size,
            encoder_fingerprint=encoder.fingerprint,
        )
        # In this order, no crash leaves an index without its record, or with another's.
        target.unlink(missing_ok=True)
        write_text(target.with_name(RECORD_FILE), record.model_dump_json())


def read_record(folder: Path) -> IndexRecord | None:
    """Read the record beside the index or its link's target. None for an index built elsewhere, like the release's."""
    index = folder / INDEX_FILE
    path = next(filter(Path.exists, (place.with_name(RECORD_FILE) for place in (index, index.resolve()))), None)
    if path is None:
        return None
    try:
        record = IndexRecord.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except (ValidationError, UnicodeDecodeError):
        raise DataError(f"{path} is damaged, or from a newer agent_r1. Upgrade, or {_rebuild(folder, None)}") from None
    if record.index_bytes != index.stat().st_size:
        raise DataError(
            f"{path} describes another index than {index}. If that index is the release's, delete {RECORD_FILE}. "
            f"Otherwise {_rebuild(folder, record.encoder)}"
        )
    return record


def load_index(corpus: Corpus, encoder_name: str | None, device: str) -> tuple[Any, Encoder]:
    """The index beside the corpus, and its encoder. An `encoder_name` must name that encoder."""
    import faiss

    folder, path = corpus.path.parent, corpus.path.with_name(INDEX_FILE)
    record = read_record(folder)
    built_with = record.encoder if record else RELEASE_ENCODER
    name = encoder_name or built_with
    if record and record.corpus_sha256 != corpus.sha256:
        raise DataError(f"{corpus.path} has changed since it was indexed, so {_rebuild(folder, name)}")
    if record:
        same = load_encoder(name, device, built_with).is_the_one_with(record.encoder_fingerprint)
    else:
        same = Path(RELEASE_ENCODER).name in name
    if not same:
        basis = "was built with" if record else f"has no {RECORD_FILE}, and so counts as built with"
        raise DataError(
            f"{path} {basis} the encoder {built_with}, and {name} is another. "
            f"Set recipe.embedding_model_name to the first, or {_rebuild(folder, name)}"
        )
    try:
        index = faiss.read_index(str(path))
    except RuntimeError as error:
        raise DataError(f"{path} is not a whole faiss index. Fetch it again, or {_rebuild(folder, name)}") from error
    # By default, faiss reads an exact index once per query unless a batch has hundreds. It counts queries x dimensions.
    faiss.cvar.distance_compute_blas_threshold = MATRIX_PRODUCT_QUERIES * index.d
    encoder = load_encoder(name, device, built_with)
    if (index.ntotal, index.d) != (len(corpus), len(encoder.fingerprint)):
        raise DataError(
            f"{path} holds {index.ntotal} vectors of {index.d} dimensions, but the corpus has {len(corpus)} passages "
            f"and {name} gives {len(encoder.fingerprint)} dimensions. Fetch both again, or {_rebuild(folder, name)}"
        )
    return index, encoder


def _rebuild(folder: Path, encoder_name: str | None) -> str:
    return f"build the index anew:\n    {build_command(folder, encoder_name, '--overwrite')}"
