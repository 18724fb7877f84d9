"""Fetching a data set's files from the Hugging Face hub."""

from fnmatch import fnmatch
from pathlib import Path

from agent_r1.errors import DataError


def download_dataset_files(repository: str, pattern: str) -> list[Path]:
    """The files that match, from the hub's local cache once they were fetched. HF_ENDPOINT selects a mirror."""
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(repository, repo_type="dataset", allow_patterns=pattern))
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it is built on.
        raise DataError(
            f"Cannot download {repository} from Hugging Face ({str(error).splitlines()[0]}). "
            "Check your connection, or fetch the data yourself and give the path of the file."
        ) from error
    files = sorted(path for path in folder.rglob("*") if fnmatch(path.relative_to(folder).as_posix(), pattern))
    if not files:
        raise DataError(f"{repository} holds no file like {pattern}. Fetch the data yourself and give its path.")
    return files
