"""Fetching a data set's files from the Hugging Face hub. HF_ENDPOINT selects a mirror."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from agent_r1.errors import DataError


def download_dataset_files(repository: str, pattern: str) -> list[Path]:
    """Download the files of a Hugging Face data set that match a pattern, or find them in the cache."""
    folder = _snapshot(repository, [pattern])
    files = sorted(path for path in folder.rglob("*") if fnmatch(path.relative_to(folder).as_posix(), pattern))
    if not files:
        raise DataError(f"{repository} holds no file like {pattern}. Fetch the data yourself and give its path.")
    return files


def download_named_files(repository: str, names: list[str]) -> Path:
    """Download these files of a Hugging Face data set, and return the folder that holds them."""
    return _snapshot(repository, [glob.escape(name) for name in names])


def list_dataset_files(repository: str) -> dict[str, int]:
    """The paths of a Hugging Face data set's files, each with its size in bytes."""
    from huggingface_hub import list_repo_tree
    from huggingface_hub.hf_api import RepoFile

    with _hub_errors(repository):
        entries = list_repo_tree(repository, repo_type="dataset", recursive=True)
        return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


def cached_copy(repository: str) -> Path | None:
    """The folder with the files that were downloaded before, if any were."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=[], local_files_only=True))
    except (FileNotFoundError, ValueError):
        return None


def _snapshot(repository: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with _hub_errors(repository):
        return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=patterns))


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it is built on.
        cause = (str(error) or repr(error)).splitlines()[0]
        raise DataError(
            f"Cannot download {repository} from Hugging Face ({cause}). Check its name and your connection, "
            "or fetch the data yourself and give the path of the file."
        ) from error
