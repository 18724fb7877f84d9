"""The flow that runs a program, in any language, as the agent."""

import asyncio
import json
import os
import shlex
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any

from agent_r1.errors import ConfigError
from agent_r1.flow.functions import AgentConfig, rollout
from agent_r1.processes.supervisor import start
from agent_r1.trajectory import Episode, Task

OUTPUT_BYTES = 2**20
"""How much of the end of a command's output is kept."""
INHERITED = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TZ", "LANG", "LANGUAGE", "LC_*", "TMPDIR", "TEMP", "TMP"),
    *("XDG_*_HOME", "XDG_*_DIRS", "XDG_RUNTIME_DIR", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "DYLD_FALLBACK_*_PATH"),
    *("VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PYENV_ROOT", "PYENV_VERSION", "PYTHONPATH", "PYTHONHOME"),
    *("PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYTHONUNBUFFERED", "PYTHONUTF8", "PYTHONIOENCODING", "PYTHONHASHSEED"),
    *("PYTHONDONTWRITEBYTECODE", "NODE_PATH", "NVM_DIR", "JAVA_HOME", "CLASSPATH", "GOPATH", "GOROOT", "CARGO_HOME"),
    *("RUSTUP_HOME", "GEM_HOME", "GEM_PATH", "DOTNET_ROOT", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"),
    *("CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "NO_PROXY", "no_proxy", "CUDA_VISIBLE_DEVICES", "*_NUM_THREADS"),
    *("HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"),
)
"""The environment variables that a command inherits. None holds a credential, as a proxy's URL may."""


class CommandFailed(Exception):
    pass


class _Folder(str):
    """The path of an episode's folder, deleted only once nothing refers to it, so the evaluator can look inside."""


@rollout(register="command")
async def run_command(
    task: Task,
    config: AgentConfig,
    command: str | list[str],
    timeout: float = 600,
    pass_env: str | Sequence[str] = (),
    pass_columns: str | Sequence[str] = (),
) -> Episode:
    folder = _Folder(tempfile.mkdtemp(prefix="agent_r1-episode-"))
    weakref.finalize(folder, shutil.rmtree, str(folder), ignore_errors=True)
    task_file = Path(folder, "task.json")
    task_file.write_text(json.dumps(_shown(task, _names(pass_columns)), default=str), encoding="utf-8")
    patterns = [*INHERITED, *_names(pass_env)]
    variables = {
        **{name: value for name, value in os.environ.items() if any(fnmatchcase(name, each) for each in patterns)},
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
        try:
            process = start(
                _arguments(command), env=variables, cwd=str(folder), stdin=given, stdout=output, stderr=errors
            )
        except OSError as error:
            raise ConfigError(f"Cannot start {command!r}: {error}. Check agent.flow_args.command.") from None
        try:
            status = await asyncio.wait_for(process.ended(), timeout)
        except TimeoutError:
            raise TimeoutError(f"The command did not end within agent.flow_args.timeout ({timeout} s).") from None
        finally:
            process.kill()
        if status:
            raise CommandFailed(f"The command ended with status {status}: {_end_of(errors)[-500:]}")
        return Episode(artifacts={"answer": _end_of(output), "folder": folder})


def _arguments(command: str | list[str]) -> list[str]:
    """The command's argv, with file names made absolute, since it runs in another folder."""
    words = shlex.split(command) if isinstance(command, str) else map(str, command)
    return [os.path.abspath(word) if os.path.isfile(word) else word for word in words]


def _names(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _shown(task: Task, columns: list[str]) -> dict[str, Any]:
    """The task as the program sees it. Any column may give the answer away, so it gets only the named ones."""
    named = {name: task[name] for name in columns if name in task.metadata}
    return {"id": task.id, "messages": task.messages, "prompt": task.messages} | named


def _end_of(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - OUTPUT_BYTES))
    return file.read().decode(errors="replace").strip()
