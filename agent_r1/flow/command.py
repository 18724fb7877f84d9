"""The flow that runs a program, in any language, as the agent."""

import asyncio
import json
import os
import shlex
import shutil
import signal
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from agent_r1.errors import ConfigError
from agent_r1.flow.functions import AgentConfig, rollout
from agent_r1.trajectory import Episode, Task

OUTPUT_BYTES = 2**20
"""Of a longer output, the end is kept."""
HIDDEN_COLUMNS = ("reward_model", "answer", "ground_truth", "solution", "extra_info")


class CommandFailed(Exception):
    pass


class _Folder(str):
    """It is deleted once nothing refers to it, so the evaluator can still look inside."""


@rollout(register="command")
async def run_command(task: Task, config: AgentConfig, command: str | list[str], timeout: float = 600) -> Episode:
    folder = _Folder(tempfile.mkdtemp(prefix="agent_r1-episode-"))
    weakref.finalize(folder, shutil.rmtree, str(folder), ignore_errors=True)
    row = {name: value for name, value in task.metadata.items() if name.lower() not in HIDDEN_COLUMNS}
    task_file = Path(folder, "task.json")
    task_file.write_text(json.dumps(row | {"id": task.id, "messages": task.messages}, default=str), encoding="utf-8")
    variables = {
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), config.base_url),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), config.api_key),
        "ANTHROPIC_BASE_URL": config.base_url.removesuffix("/v1"),
        # DSPy would answer from other episodes' replies, and the Agents SDK would upload traces with the dummy key.
        "DSPY_CACHEDIR": str(Path(folder, ".dspy_cache")),
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "AGENT_R1_TASK": str(task_file),
    }
    # Files and not pipes, which a child that lingers would hold open.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        given.write(task.instruction.encode())
        given.seek(0)
        streams: dict[str, Any] = {"stdin": given, "stdout": output, "stderr": errors}
        try:
            process = await asyncio.create_subprocess_exec(
                *_arguments(command), **streams, cwd=folder, env=os.environ | variables, start_new_session=True
            )
        except OSError as error:
            raise ConfigError(f"Cannot start {command!r}: {error}. Check agent.flow_args.command.") from None
        try:
            status = await asyncio.wait_for(process.wait(), timeout)
        except TimeoutError:
            raise TimeoutError(f"The command did not end within agent.flow_args.timeout ({timeout} s).") from None
        finally:
            _end_tree(process.pid)
        if status:
            raise CommandFailed(f"The command ended with status {status}: {_end_of(errors)[-500:]}")
        return Episode(artifacts={"answer": _end_of(output), "folder": folder})


def _arguments(command: str | list[str]) -> list[str]:
    """It runs in another folder, so the files that it names are given in full."""
    words = shlex.split(command) if isinstance(command, str) else map(str, command)
    return [os.path.abspath(word) if os.path.isfile(word) else word for word in words]


def _end_tree(leader: int) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(leader).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _end_of(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - OUTPUT_BYTES))
    return file.read().decode(errors="replace").strip()
