"""Atomic file writes: a crash leaves the old content or the new, never a part."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or a folder, and rename it to `target` on success."""
    partial = _partial_name(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    _delete(partial)
    try:
        yield partial
        for path in [*partial.rglob("*"), partial]:
            _flush(path)
        os.replace(partial, target)
        _flush(target.parent)
    finally:
        _delete(partial)


def write_text(target: Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with atomic(target) as partial:
        partial.write_text(text, encoding="utf-8")


def remove(target: Path) -> None:
    """Delete a file or a folder. It is renamed first, so that a half-deleted folder never carries a real name."""
    aside = _partial_name(target.with_name(f"{target.name}.old"))
    _delete(aside)
    _delete(target.replace(aside))


def remove_leftovers(folder: Path) -> None:
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        _delete(path)


def _partial_name(target: Path) -> Path:
    return target.with_name(f".{target.name}{PARTIAL_SUFFIX}")


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
