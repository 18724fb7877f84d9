"""errors.jsonl, read as it grows: by cause, and by iteration."""

import json
import threading
from collections import defaultdict
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

from agent_r1.episodes.mistakes import cause_of
from agent_r1.errors import RunError
from agent_r1.runs.tail import Tail
from agent_r1.viewer.files import RunFiles

NAME = "errors.jsonl"
MAX_CAUSES = 100
MAX_EXAMPLES = 20


@dataclass(frozen=True, slots=True)
class Failure:
    iteration: int
    episode: str
    task: str
    key: str | None
    split: str | None
    """The split, "train" or "val", or None where the line does not say."""
    error: str
    offset: int
    """The file offset of its line, which also holds the traceback and the reply."""


class FailureLog:
    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self._lock = threading.Lock()
        self._tail = Tail(self._start_over)
        self._start_over()

    def _start_over(self) -> None:
        self._by_iteration: dict[int, list[Failure]] = defaultdict(list)
        self._by_cause: dict[str, list[Failure]] = {}
        self._lines = 0
        self._damage: str | None = None

    def catch_up(self) -> "FailureLog":
        with self._lock:
            for block in self._tail.new_blocks(self._files.locate(NAME)):
                offset = self._tail.offset
                for line in block.splitlines(keepends=True):
                    self._lines += 1
                    self._add(line, offset)
                    offset += len(line)
        return self

    def _add(self, line: bytes, offset: int) -> None:
        if not line.strip():
            return
        try:
            stored = json.loads(line)
            iteration, episode = int(stored["step"]), str(stored["episode_id"])
            split = {True: "val", False: "train"}.get(stored.get("validation", iteration == 0 or None))
            task = stored.get("task_id", episode.rpartition(":")[0])
            failure = Failure(iteration, episode, task, stored.get("task_key"), split, str(stored["error"]), offset)
        except (ValueError, LookupError, TypeError) as error:
            self._damage = f"Cannot read line {self._lines} of {self._files.path / NAME} ({error}). Fix or remove it."
            return
        self._by_iteration[iteration].append(failure)
        # Moved to the end, so that the latest cause is the last.
        same = self._by_cause.pop(cause := cause_of(failure.error), [])
        same.append(failure)
        self._by_cause[cause] = same

    def __len__(self) -> int:
        return sum(map(len, list(self._by_cause.values()))) + bool(self._damage)

    def iterations(self, split: str) -> set[int]:
        return {each.iteration for own in list(self._by_iteration.values()) for each in own if each.split == split}

    def among(self, split: str, iteration: int, tasks: Collection[str]) -> list[Failure]:
        """The failures of this split and iteration. One whose split is unknown counts if its task is among `tasks`."""
        own = self._by_iteration.get(iteration, [])
        return [each for each in own if each.split == split or (each.split is None and each.task in tasks)]

    def details(self, offset: int) -> dict[str, Any]:
        with self._files.locate(NAME).open("rb") as file:
            file.seek(offset)
            try:
                stored = json.loads(file.readline())
            except ValueError:
                raise RunError(f"{self._files.path / NAME} has just been rewritten. It is read again.") from None
        return {name: stored.get(name) for name in ("error", "traceback", "reply")}

    def by_cause(self) -> dict[str, Any]:
        """The failures grouped by cause, the latest first. Each has its latest episodes, and the last one's details."""
        if self._damage:
            raise RunError(self._damage)
        causes = list(self._by_cause.values())
        shown = [
            self.details(same[-1].offset) | {"count": len(same), "episodes": list(map(asdict, same[-MAX_EXAMPLES:]))}
            for same in reversed(causes[-MAX_CAUSES:])
        ]
        return {"total": len(self), "distinct": len(causes), "causes": shown}
