"""Agent-R1's data release on ModelScope, and what a run does when its data is missing."""

import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock

from agent_r1.config.keys import flatten
from agent_r1.config.recipe import installed_recipes
from agent_r1.config.yaml_files import read_yaml
from agent_r1.errors import DataError
from agent_r1.services.hubs import modelscope

REPOSITORY = "Melmaphother/Agent-R1-data"
SMALL_MEGABYTES = 100
STAGING = ".download"


def fetch_release(folder: str, target: Path, files: Sequence[str] | None = None) -> None:
    """Fetch a folder of the release, or these files of it, into `target`. What is already there is left alone.

    A file takes its name only when it is whole. Until then it lies in a hidden folder, where the next call resumes it.
    """
    if files is not None and all(_is_there(target / name) for name in files):
        return
    hub = modelscope()
    with _hub_errors(folder, target):
        listing = _files_under(folder, hub.list_repo_files(REPOSITORY, "dataset"))
    absent = [name for name in files or () if name not in listing and not _is_there(target / name)]
    if absent or not listing:
        raise DataError(f"{REPOSITORY} on ModelScope has no {folder}/{', '.join(absent)}. Use the raw data: --source.")
    staging = target / STAGING
    with _hub_errors(folder, target):
        target.mkdir(parents=True, exist_ok=True)
        with FileLock(target / f"{STAGING}.lock"):
            for name in listing if files is None else files:
                if not _is_there(target / name):
                    _download(hub, listing[name], staging, target / name)
            shutil.rmtree(staging, ignore_errors=True)


def require_data(
    recipe: str,
    data_dir: Path,
    paths: Sequence[Path],
    megabytes: float,
    fetch: Callable[[], None] | None = None,
    options: Sequence[str] = (),
) -> None:
    """Call `fetch` if one of `paths` is missing and the download is small; if it is large, name the command and stop.

    `data_dir` is the run's `recipe.data_dir`, and `options` are what `dataset pull` needs to bring these paths.
    """
    missing = [path for path in paths if not _is_there(path)]
    if missing and fetch and megabytes <= SMALL_MEGABYTES:
        fetch()
        missing = [path for path in paths if not _is_there(path)]
    if missing:
        usual = default_data_dir(installed_recipes()[recipe])
        elsewhere = [] if data_dir.absolute() == usual else ["--local_save_dir", str(data_dir)]
        command = shlex.join([_program(), "dataset", "pull", recipe, *options, *elsewhere])
        raise DataError(
            f"{missing[0].absolute()} is missing. This command downloads it ({_size(megabytes)}):\n    {command}\n"
            "If you have the data elsewhere, set recipe.data_dir. If you have its raw files, add --source to that."
        )


def default_data_dir(base_yaml: Path) -> Path | None:
    """A recipe's default `recipe.data_dir`, or None if it has no such setting."""
    folder = flatten(read_yaml(base_yaml)).get("recipe.data_dir") if base_yaml.is_file() else None
    return Path(folder).expanduser().absolute() if folder else None


def _is_there(path: Path) -> bool:
    if path.is_symlink() and not path.exists():
        raise DataError(f"{path} is a link to {path.readlink()}, which does not exist. Fix or remove the link.")
    return path.exists()


def _files_under(folder: str, entries: Sequence[Any]) -> dict[str, Any]:
    paths = ((PurePosixPath(entry.path), entry) for entry in entries if not entry.is_dir)
    inside = ((path, entry) for path, entry in paths if path.is_relative_to(folder) and ".." not in path.parts)
    return {str(path.relative_to(folder)): entry for path, entry in inside}


def _download(hub: Any, entry: Any, staging: Path, target: Path) -> None:
    print(f"Downloading {entry.path} ({_size(entry.size / 1e6)}) from ModelScope to {target}", file=sys.stderr)
    checks = {"expected_sha256": entry.sha256, "file_size": entry.size or None}
    whole = hub.download_file(REPOSITORY, "dataset", entry.path, local_dir=staging, **checks)
    target.parent.mkdir(parents=True, exist_ok=True)
    whole.replace(target)


@contextmanager
def _hub_errors(folder: str, target: Path) -> Iterator[None]:
    from modelscope_hub import HubError

    try:
        yield
    except (HubError, OSError, ValueError) as error:
        cause = (str(error) or repr(error)).splitlines()[0]
        raise DataError(
            f"Cannot download {folder}/ of {REPOSITORY} from ModelScope ({cause}). Run the command again to resume, "
            f"or fetch that folder yourself and put its files in {target}."
        ) from error


def _program() -> str:
    """The command `agent-r1`, with its full path if it is not on PATH, as when an example script runs it."""
    return "agent-r1" if shutil.which("agent-r1") else str(Path(sys.executable).with_name("agent-r1"))


def _size(megabytes: float) -> str:
    return f"{megabytes / 1000:.1f} GB" if megabytes >= 1000 else f"{megabytes:.3g} MB"
