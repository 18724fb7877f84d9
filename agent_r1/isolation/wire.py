"""What the run and a worker say to each other."""

import io
import pickle
import re
import struct
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from agent_r1.concurrency import portable
from agent_r1.errors import ConfigError, RunError
from agent_r1.registry import load_module

LENGTH = struct.Struct("Q")
SETTINGS = "actor_rollout_ref.rollout.agent"
LOADED_BY_PATH = re.compile(r".+_[0-9a-f]{8}")


class Overrun(Exception):
    """A call went past its time or its memory."""


class OutOfTime(Overrun, TimeoutError):
    pass


class OutOfMemory(Overrun, MemoryError):
    pass


class WorkerTraceback(Exception):
    pass


@dataclass(frozen=True)
class Limit:
    """From now on the worker has so many seconds, or else the usual time."""

    seconds: float | None = None
    label: str | None = None


@dataclass(frozen=True)
class Question:
    """The worker calls one of the functions that the run offers it, and waits for an Outcome."""

    name: str
    arguments: tuple[Any, ...]


@dataclass
class Outcome:
    value: Any = None
    errors: Sequence[tuple[bytes, str]] = ()
    """The exception and then its causes, which tell an outage from a mistake. Each comes with a summary."""
    trace: str = ""
    peak_bytes: int = 0

    @classmethod
    def failed(cls, error: BaseException) -> "Outcome":
        chain: list[BaseException] = [portable(error)]
        while (cause := chain[-1].__cause__) and cause not in chain:
            chain.append(cause)
        errors = [(_packed(each), f"{type(each).__name__}: {each}") for each in chain]
        return cls(errors=errors, trace="".join(traceback.format_exception(chain[0])))

    def result(self) -> Any:
        if not self.errors:
            return self.value
        chain = [*(_rebuilt(*each) for each in self.errors), WorkerTraceback(f"\n{self.trace}")]
        for error, cause in pairwise(chain):
            error.__cause__ = cause
        raise chain[0]


def _packed(error: BaseException) -> bytes:
    """As much of it as pickles. Python's own exceptions keep fields outside of `args`, and pickle them rightly."""
    kind = type(error)
    for form in (
        error if kind.__module__ == "builtins" else (kind, error.args, vars(error)),
        (kind, (str(error),), {}),
    ):
        with suppress(ConfigError):
            return dumps(form, "an exception")
    return b""


def _rebuilt(pickled: bytes, summary: str) -> BaseException:
    """Without calling __init__, whose parameters often differ from the `args` that pickle would give it."""
    try:
        error = found = pickle.loads(pickled)
        if not isinstance(found, BaseException):
            kind, args, attributes = found
            error = kind.__new__(kind, *args)
            error.args = args
            vars(error).update(attributes)
        str(error)  # It may need a field that was left behind.
        return error
    except Exception:
        return RunError(summary)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A file that was loaded by its path cannot be imported by its name."""
        if isinstance(value, type | FunctionType | ModuleType):
            is_module = isinstance(value, ModuleType)
            name = (value.__name__ if is_module else value.__module__) or ""
            if LOADED_BY_PATH.fullmatch(name) and (path := getattr(sys.modules.get(name), "__file__", None)):
                names = [] if is_module else value.__qualname__.split(".")  # type: ignore[union-attr]
                module: Any = sys.modules[name]
                if reduce(lambda owner, each: getattr(owner, each, None), names, module) is value:
                    return _from_file, (path, names)
        return super().reducer_override(value)


def _from_file(path: str, names: list[str]) -> Any:
    return reduce(getattr, names, load_module(path))


def dumps(value: Any, what: str) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(value)
    except Exception as error:
        raise ConfigError(
            f"Cannot pass {what} between processes: {error}. Create that object where it is used, or set "
            f"{SETTINGS}.isolation=thread."
        ) from error
    return buffer.getvalue()


def frame(value: Any, what: str) -> bytes:
    data = dumps(value, what)
    return LENGTH.pack(len(data)) + data
