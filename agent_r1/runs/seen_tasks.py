"""The tasks that weights have been trained on, which travel with them from run to run and into exports."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from agent_r1.backends.protocols.checkpoint import POLICY_FOLDER
from agent_r1.data.migrations import first_prompts
from agent_r1.data.task_split import History
from agent_r1.runs.folder import RunFolder, run_of

TRAINED_FILE = "trained_tasks.txt"
OUTCOMES_FILE = "outcomes.json"


def write_trained(folder: Path, keys: Iterable[str]) -> None:
    """Write the keys of the trained tasks, beside the weights if there are any, so that a copy takes the list along."""
    place = folder / POLICY_FOLDER if (folder / POLICY_FOLDER).is_dir() else folder
    (place / TRAINED_FILE).unlink(missing_ok=True)  # It may be a hard link to another run's.
    (place / TRAINED_FILE).write_text("\n".join(sorted(keys)), encoding="utf-8")


def trained_keys(weights: Path) -> set[str] | None:
    """The keys of the tasks that a checkpoint, its policy or an export was trained on, or None if it has no list."""
    beside = [weights.parent] if weights.name == POLICY_FOLDER else []
    files = (folder / TRAINED_FILE for folder in (weights, weights / POLICY_FOLDER, *beside))
    return next((set(file.read_text(encoding="utf-8").split()) for file in files if file.is_file()), None)


def history_of(weights: Iterable[str | Path], same_run: RunFolder | None = None) -> History:
    """What these weights have seen, and what their run, or else `same_run`, held out."""
    seen: set[str] = set()
    prompts, run = "", same_run
    for path in (Path(each).expanduser() for each in weights):
        keys, origin = trained_keys(path), run_of(path)
        seen |= keys or set()
        prompts += f"{first_prompts(origin.path)}\0" if origin and keys is None else ""
        run = run or origin
    if run is None or (manifest := run.manifest()) is None:
        return History(seen, prompts)
    on_recipe = bool(same_run) and manifest.validates_on_recipe
    return History(seen, prompts, manifest.held_out, manifest.held_out_by_position, bool(same_run), on_recipe)


def write_outcomes(checkpoint: Path, outcomes: Mapping[str, Any]) -> None:
    (checkpoint / OUTCOMES_FILE).write_text(json.dumps({"format_version": 1, "tasks": outcomes}), encoding="utf-8")


def read_outcomes(checkpoint: Path) -> dict[str, Any]:
    """Each task's recent outcomes, which a run stores only if it chooses its tasks by them."""
    file = checkpoint / OUTCOMES_FILE
    return json.loads(file.read_bytes())["tasks"] if file.is_file() else {}
