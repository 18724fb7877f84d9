"""Finding files that a failing disk or an unfinished copy has cut short."""

import json
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open


def damaged_file(checkpoint: Path, sizes: dict[str, int]) -> Path | None:
    """The first missing or truncated file of a checkpoint, or None. `sizes` are the sizes as written, if known."""
    for name, size in sizes.items():
        if not (checkpoint / name).is_file() or (checkpoint / name).stat().st_size < size * _is_binary(name):
            return checkpoint / name
    return next((file for file in sorted(checkpoint.rglob("*")) if not _is_whole(file)), None)


def sizes_in(folder: Path) -> dict[str, int]:
    return {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}


def _is_binary(name: str) -> bool:
    """Whether a file's size can be checked. Users edit text files, such as a config.json."""
    return not name.endswith((".json", ".jinja", ".md"))


def _is_whole(file: Path) -> bool:
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "numpy"):
                return True
        if file.suffix == ".json":
            json.loads(file.read_bytes())
    except (SafetensorError, ValueError):
        return False
    return file.suffix != ".pt" or zipfile.is_zipfile(file)
