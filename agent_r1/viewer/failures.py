"""errors.jsonl, by cause."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from agent_r1.errors import RunError
from agent_r1.viewer.files import RunFiles

NAME = "errors.jsonl"
MAX_CAUSES = 100
MAX_EXAMPLES = 20


def count_failures(files: RunFiles) -> int:
    return sum(1 for _ in _whole_lines(files))


def read_failures(files: RunFiles) -> dict[str, Any]:
    """The latest causes first, each with its latest traceback and episodes."""
    causes: dict[str, dict[str, Any]] = {}
    total = 0
    for step, episode, error, traceback in _failures(files):
        total += 1
        earlier = causes.pop(error, {"count": 0, "episodes": []})
        episodes = [*earlier["episodes"], {"iteration": step, "episode": episode}][-MAX_EXAMPLES:]
        causes[error] = {"error": error, "traceback": traceback, "count": earlier["count"] + 1, "episodes": episodes}
    return {"total": total, "distinct": len(causes), "causes": list(reversed(causes.values()))[:MAX_CAUSES]}


def failed_attempts(files: RunFiles, iteration: int) -> Counter[str]:
    """By task, in that validation. The first release did not record this, and a damaged line is named elsewhere."""
    attempts: Counter[str] = Counter()
    for _, line in _whole_lines(files):
        with suppress(ValueError, LookupError, TypeError):
            if (failure := json.loads(line))["step"] == iteration and failure["validation"]:
                attempts[failure["task_id"]] += 1
    return attempts


def _failures(files: RunFiles) -> Iterator[tuple[int, str, str, str]]:
    for number, line in _whole_lines(files):
        try:
            failure = json.loads(line)
            yield failure["step"], failure["episode_id"], str(failure["error"]), failure["traceback"]
        except (ValueError, LookupError, TypeError) as error:
            raise RunError(f"Cannot read line {number} of {files.path / NAME} ({error}). Mend or remove it.") from error


def _whole_lines(files: RunFiles) -> Iterator[tuple[int, bytes]]:
    if (path := files.locate(NAME)).is_file():
        with path.open("rb") as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if line.endswith(b"\n") and line.strip())
