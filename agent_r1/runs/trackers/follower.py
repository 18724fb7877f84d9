"""A tracker's process: it sends what metrics.jsonl gains, until its standard input closes."""

import json
import math
import os
import select
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from agent_r1 import files
from agent_r1.config import integrations
from agent_r1.config.keys import flatten
from agent_r1.config.secrets import without_secrets
from agent_r1.config.yaml_files import read_yaml
from agent_r1.registry import load_object
from agent_r1.runs.folder import TRACKERS
from agent_r1.runs.tail import Tail
from agent_r1.runs.trackers.libraries import Experiment

POLL_SECONDS = 1.0


@dataclass
class Progress:
    """What a tracker was sent so far. It is stored, so that a resumed run keeps its experiment and catches up."""

    id: str | None = None
    step: int = -1
    names: list[str] | None = None
    """The metrics of that step that were sent, or None for all. A resumed run may add its validation to them."""
    format_version: int = 1

    def unsent(self, line: dict[str, Any]) -> dict[str, float]:
        if line["step"] < self.step:
            return {}
        sent = ["step"] if line["step"] > self.step else self.names or list(line)
        return {name: value for name, value in line.items() if name not in sent and math.isfinite(value)}


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the lines of metrics.jsonl until stdin closes, from the top again whenever the file is rewritten."""
    tail, ended = Tail(), False
    while not ended:
        ended = bool(select.select([sys.stdin], [], [], POLL_SECONDS)[0])
        yield from (json.loads(line) for block in tail.new_blocks(path) for line in block.splitlines())


def _experiment(run: Path, name: str, progress: Progress) -> Experiment:
    settings = without_secrets(flatten(read_yaml(run / "config.yaml")))
    folder = run / TRACKERS / name
    folder.mkdir(exist_ok=True)
    project, title = settings["trainer.project_name"] or "agent_r1", settings["trainer.experiment_name"] or run.name
    return Experiment(project, title, settings, folder, progress.id, progress.step + 1)


def main(name: str, run: Path, resumed_from: int) -> None:
    # Standard output is for the one line that says where the metrics go. Libraries print to the log.
    announcement = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    stored = run / TRACKERS / f"{name}.json"
    progress = Progress(**json.loads(stored.read_bytes())) if stored.exists() else Progress()
    if progress.step > resumed_from:
        progress = Progress(progress.id, resumed_from)
    with closing(load_object(integrations.TRACKERS[name])(_experiment(run, name, progress))) as tracker:
        with announcement:
            print(tracker.place, file=announcement)
        progress.id = tracker.id
        files.write_text(stored, json.dumps(asdict(progress)))
        for line in _lines(run / "metrics.jsonl"):
            if metrics := progress.unsent(line):
                tracker.log(line["step"], metrics)
                progress = Progress(tracker.id, line["step"], list(line))
                files.write_text(stored, json.dumps(asdict(progress)))


if __name__ == "__main__":
    # Its input closes at the same moment, and it has the last metrics to send.
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
    except Exception as error:
        traceback.print_exc()
        # The run shows the log's last line, so no exit handler of the library may print after it.
        print(type(error).__name__ + ":", *str(error).split(), file=sys.stderr, flush=True)
        os._exit(1)
