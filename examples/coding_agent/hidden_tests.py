"""The reward: tests that the agent never saw, run on the files that it left."""

from pathlib import Path

from agent_r1 import Episode, Task, run_tests


def passes(task: Task, episode: Episode) -> bool:
    folder = Path(episode.artifacts["folder"])
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("*.py")}
    return run_tests("from tools import *", task["tests"], files=files, disk_mb=128).passed
