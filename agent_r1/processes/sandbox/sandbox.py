"""`Sandbox`: a folder in which commands run, cut off from the machine and within limits."""

import os
import re
import socket
import sys
import tempfile
import threading
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agent_r1.errors import ConfigError, RunError, SandboxError
from agent_r1.processes.child import Child
from agent_r1.processes.sandbox import bubblewrap, guest

Files = Mapping[str, str | bytes]
Limit = Literal["time", "memory", "processes", "disk", "output"]
ANSWER_SECONDS = 120
MB = 2**20
REFUSALS: dict[Limit, str] = {
    "memory": r"MemoryError|[Cc]annot allocate memory|memory exhausted|bad_alloc|out of memory",
    "processes": r"can't start new thread|[Cc]annot fork|fork: |BlockingIOError: \[Errno 11\]",
    "disk": r"No space left on device",
}
"""How a program that ends at once reports that the kernel held it to a limit."""


class Limits(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    seconds: float = Field(10, gt=0, le=86_400)
    memory_mb: int = Field(1024, ge=32, le=2**24)
    processes: int = Field(64, ge=1, le=4096)
    disk_mb: int = Field(64, ge=1, le=4096)
    output_mb: float = Field(1, gt=0, le=256)

    def describe(self, limit: Limit) -> str:
        amounts = {
            "time": f"time limit of {self.seconds:g} s",
            "memory": f"memory limit of {self.memory_mb} MB",
            "processes": f"limit of {self.processes} processes and threads",
            "disk": f"disk limit of {self.disk_mb} MB in {guest.MAX_FILES} files",
            "output": f"output limit of {self.output_mb:g} MB",
        }
        return f"Stopped at the {amounts[limit]}."


@dataclass(frozen=True)
class SandboxResult:
    """How a command in a sandbox ended."""

    stdout: str
    stderr: str
    status: int
    """The exit status, or the negative number of the signal that ended it."""
    limit: Limit | None
    """The limit that it passed, if any."""
    problem: str
    """A sentence that names the limit, or a status other than 0. It is empty after a success."""

    def observation(self, max_characters: int = 2000) -> str:
        """The result as a model is shown it: the output, without its middle if it is long, and then the problem."""
        text, half = "\n".join(filter(None, [self.stdout.rstrip(), self.stderr.rstrip()])), max_characters // 2
        if len(text) > max_characters:
            text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[len(text) - half :]}"
        return "\n".join(filter(None, [text, self.problem])) or "(no output)"


class Sandbox:
    """A working folder in which commands run without a network, and see only it, the system and the interpreter.

    `files` maps names in the folder to their contents, and `read_only` lists further paths of this machine to show.
    The limits are `seconds`, `memory_mb`, `processes` and `output_mb` for each command, and `disk_mb`. It starts at its
    first use, and ends with `close` or a `with` block. Its methods block, and take turns.
    """

    def __init__(self, files: Files | None = None, *, read_only: Sequence[str] = (), **limits: Any) -> None:
        try:
            self.limits = Limits(**limits)
        except ValidationError as error:
            first, known = error.errors()[0], ", ".join([*Limits.model_fields, "read_only"])
            raise ConfigError(f"The sandbox's {first['loc'][0]}: {first['msg']}. It takes {known}.") from None
        paths = [read_only] if isinstance(read_only, str) else read_only
        self.read_only = [os.path.abspath(os.path.expanduser(path)) for path in paths]
        if missing := [path for path in self.read_only if not os.path.exists(path)]:
            raise ConfigError(f"The sandbox's read_only names {missing[0]}, which does not exist. Correct that path.")
        self._files = _encoded(files or {})
        self._lock = threading.Lock()
        self._child: Child | None = None
        self._channel: socket.socket | None = None
        self._is_closed = False

    def run(
        self, command: Sequence[str], stdin: str | bytes = "", env: Mapping[str, str] | None = None
    ) -> SandboxResult:
        """Run a program with its arguments. When it ends, so does every process that it started."""
        return self._run(command, stdin, env or {}, [])

    def python(self, code: str) -> SandboxResult:
        """Run Python code in a new interpreter."""
        return self.run([sys.executable, "-"], code)

    def shell(self, command: str) -> SandboxResult:
        """Run a command line in bash."""
        return self.run(["bash", "-c", 'eval "$(</dev/fd/0)"'], command)

    def write(self, files: Files) -> None:
        """Put files into the working folder. It raises OSError if they cannot be written."""
        self._ask({"do": "write", "files": _encoded(files)})

    def files(self) -> dict[str, bytes]:
        """The regular files in the working folder, by their names within it. Links are left out."""
        found = self._ask({"do": "read", "most": self.limits.disk_mb * MB})[0]["files"]
        return {_checked(name): b64decode(content) for name, content in found.items()}

    def close(self) -> None:
        """End its processes and drop its files. Another thread's command ends with an error."""
        self._is_closed = True
        if child := self._child:
            child.kill()
            child.wait(ANSWER_SECONDS)
        with self._lock:
            if self._channel:
                self._channel.close()
            self._child = self._channel = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _listen(self) -> socket.socket:
        """A server's socket on the sandbox's own loopback. Whoever accepts on it is all that commands can reach."""
        return socket.socket(fileno=self._ask({"do": "listen"})[1][0])

    def _run(
        self, command: Sequence[str], stdin: str | bytes, env: Mapping[str, str], passed: list[socket.socket]
    ) -> SandboxResult:
        """`passed` becomes the command's descriptors from 3 on, and is closed here."""
        if isinstance(command, str) or not command:
            raise TypeError("run() takes a list of a program and its arguments. For a command line, use shell().")
        own = self.limits
        limits = {"time": own.seconds, "memory": own.memory_mb * MB, "processes": own.processes}
        limits |= {"disk": own.disk_mb * MB, "output": int(own.output_mb * MB)}
        request = {"do": "run", "command": list(map(str, command)), "stdin": _base64(stdin), "env": dict(env)}
        said, _ = self._ask(request | {"limits": limits}, passed)
        status, limit = said["status"], said["limit"]
        if status and not limit:
            limit = next((name for name, words in REFUSALS.items() if re.search(words, said["stderr"][-300:])), None)
        ending = f"Ended by signal {-status}." if status < 0 else f"Exit status {status}." if status else ""
        return SandboxResult(said["stdout"], said["stderr"], status, limit, own.describe(limit) if limit else ending)

    def _ask(self, request: dict[str, Any], passed: Sequence[socket.socket] = ()) -> tuple[dict[str, Any], list[int]]:
        with self._lock:
            if self._channel is None and not self._is_closed:
                self._start()
            return self._exchange(request, passed)

    def _exchange(self, request: dict[str, Any], passed: Sequence[socket.socket]) -> tuple[dict[str, Any], list[int]]:
        if self._is_closed or self._channel is None:
            raise RunError("This sandbox is closed. Make a new one.")
        # JSON takes up to six bytes for one, and a file's name up to 4,096.
        most = int(12 * MB * (self.limits.disk_mb + self.limits.output_mb)) + 6 * 4096 * guest.MAX_FILES
        try:
            guest.send(self._channel, request, [each.fileno() for each in passed])
            for each in passed:
                each.close()
            answer, descriptors = guest.receive(self._channel, most)
        except BaseException as error:
            # A late answer would be taken for that to the next request.
            self._is_closed = True
            with suppress(OSError):
                self._channel.shutdown(socket.SHUT_RDWR)
            if isinstance(error, EOFError | ConnectionError):
                raise RunError("The sandbox was ended from outside. Check whether the machine has memory.") from None
            raise
        if "error" in answer:
            raise OSError(f"In the sandbox: {answer['error']}.")
        return answer, descriptors

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with tempfile.TemporaryFile() as errors:
            try:
                with theirs:
                    self._child = bubblewrap.launch(theirs, errors, self.limits.disk_mb * MB, self.read_only)
                ours.settimeout(ANSWER_SECONDS)
                guest.receive(ours)
            except (EOFError, OSError) as error:
                ours.close()
                errors.seek(0)
                complaint = errors.read().decode(errors="replace").strip()[-500:] or repr(error)
                raise SandboxError(f"The sandbox cannot start: {complaint}\n{bubblewrap.advice(complaint)}") from None
        ours.settimeout(ANSWER_SECONDS + guest.WALL_FACTOR * self.limits.seconds)
        self._channel = ours
        try:
            self._exchange({"do": "write", "files": self._files}, ())
        except OSError as error:
            self._is_closed = True
            raise SandboxError(f"The sandbox's files cannot be written. {error} Check them, and disk_mb.") from None
        self._files = {}


@cache
def require_sandbox() -> None:
    """Raise SandboxError, with the remedy, unless Python runs in a sandbox on this machine."""
    with Sandbox() as sandbox:
        result = sandbox.python("import json, math")
    if result.problem:
        raise SandboxError(
            f"Python does not run in the sandbox: {result.observation(500)}\nUnder root, code runs as the user nobody, "
            f"who must be able to read {sys.prefix} and {sys.base_prefix}. `chmod -R a+rX` allows that."
        )


def _checked(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
        raise ValueError(f"The file name {name!r:.80} must lie within the sandbox's folder, like data/table.csv.")
    return name


def _encoded(files: Files) -> dict[str, str]:
    return {_checked(name): _base64(content) for name, content in files.items()}


def _base64(content: str | bytes) -> str:
    return b64encode(content.encode(errors="replace") if isinstance(content, str) else content).decode()
