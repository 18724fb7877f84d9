"""The flow that runs a program, in any language, as the agent."""

import asyncio
import json
import os
import shlex
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import IO, Any

from agent_r1.data.attachments import SANDBOX_FILES
from agent_r1.errors import ConfigError
from agent_r1.flow.functions import AgentConfig, Rollout, rollout
from agent_r1.flow.sandbox_relay import relayed
from agent_r1.processes.concurrency import call
from agent_r1.processes.sandbox.bubblewrap import SEARCH_PATH, visible_paths
from agent_r1.processes.sandbox.guest import FOLDER
from agent_r1.processes.sandbox.sandbox import Files, Sandbox
from agent_r1.processes.supervisor import start
from agent_r1.trajectory import Episode, Task

TIMEOUT = 600
TASK_FILE = "task.json"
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
    timeout: float = TIMEOUT,
    pass_env: str | Sequence[str] = (),
    pass_columns: str | Sequence[str] = (),
    sandbox: bool | Mapping[str, Any] = False,
) -> Episode:
    folder = _Folder(tempfile.mkdtemp(prefix="agent_r1-episode-"))
    weakref.finalize(folder, shutil.rmtree, str(folder), ignore_errors=True)
    shown = json.dumps(_shown(task, _names(pass_columns)), default=str)
    if sandbox is not False:
        box = _sandbox_for(command, sandbox, timeout, {**(task.get(SANDBOX_FILES) or {}), TASK_FILE: shown})
        answer = await _run_in(box, _arguments(command), task, config, _inherited(_names(pass_env)), Path(folder))
        return Episode(artifacts={"answer": answer, "folder": folder})
    Path(folder, TASK_FILE).write_text(shown, encoding="utf-8")
    variables = _inherited([*INHERITED, *_names(pass_env)]) | _variables(config.base_url, config.api_key, folder)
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


def check_sandboxed(flow: Rollout) -> bool:
    """Whether a built flow runs a command in a sandbox. If so, this checks its settings."""
    bound = flow.function
    if not isinstance(bound, partial) or bound.func is not run_command.function:
        return False
    if is_sandboxed := (settings := bound.keywords.get("sandbox", False)) is not False:
        _sandbox_for(bound.keywords["command"], settings, bound.keywords.get("timeout", TIMEOUT))
    return is_sandboxed


def _sandbox_for(command: str | list[str], settings: Any, timeout: float, files: Files | None = None) -> Sandbox:
    """A sandbox that shows the command's program and the files that it names."""
    if not isinstance(settings, Mapping) and settings is not True:
        raise ConfigError(f"agent.flow_args.sandbox must be true, false or the sandbox's limits, not {settings!r:.40}.")
    given, words = {"seconds": timeout, **({} if settings is True else settings)}, _arguments(command)
    shown = [*_names(given.pop("read_only", ())), *filter(os.path.isfile, words)]
    sandbox = Sandbox(files, read_only=shown, **given)
    program = shutil.which(words[0], path=SEARCH_PATH)
    if not program or not any(Path(program).is_relative_to(each) for each in (*visible_paths(), *sandbox.read_only)):
        raise ConfigError(
            f"The sandbox has no program {words[0]}. Give its whole path in agent.flow_args.command, and list the "
            "folder of its installation in agent.flow_args.sandbox.read_only."
        )
    return sandbox


async def _run_in(
    sandbox: Sandbox, command: list[str], task: Task, config: AgentConfig, variables: dict[str, str], folder: Path
) -> str:
    """Run the command, copy the files that it leaves into `folder`, and return its output."""
    try:
        async with relayed(sandbox, config.base_url) as url:
            own = _variables(url, config.api_key, FOLDER)
            result = await call(sandbox.run, command, task.instruction, variables | own)
        if result.problem:
            raise CommandFailed(f"The command failed in its sandbox: {result.observation(500)}")
        await call(_copy_out, sandbox, folder)
    finally:
        await call(sandbox.close)
    return result.stdout[-OUTPUT_BYTES:].strip()


def _copy_out(sandbox: Sandbox, folder: Path) -> None:
    try:
        for name, content in sandbox.files().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    except OSError as error:
        raise CommandFailed(f"The command left files that cannot be copied: {error}") from None


def _inherited(patterns: Sequence[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if any(fnmatchcase(name, each) for each in patterns)}


def _variables(base_url: str, api_key: str, folder: str) -> dict[str, str]:
    return {
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), base_url),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), api_key),
        "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),
        # DSPy would answer from other episodes' replies, and the Agents SDK would upload traces with the dummy key.
        "DSPY_CACHEDIR": str(Path(folder, ".dspy_cache")),
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "AGENT_R1_TASK": str(Path(folder, TASK_FILE)),
    }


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
