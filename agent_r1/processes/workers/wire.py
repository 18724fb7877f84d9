"""The messages between the run and a worker, and how they are pickled."""

import io
import pickle
import re
import struct
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, reduce
from itertools import pairwise
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from agent_r1.errors import ConfigError, RunError
from agent_r1.processes.concurrency import portable
from agent_r1.registry import load_module

LENGTH = struct.Struct("Q")
SETTINGS = "actor_rollout_ref.rollout.agent"
LOADED_BY_PATH = re.compile(r".+_[0-9a-f]{8}")
CACHED_FUNCTION: Any = type(cache(len))


class NotPicklable(ConfigError):
    def __init__(self, what: str, cause: object) -> None:
        super().__init__(
            f"Cannot pass {what} between processes: {cause}. Create that object where it is used, or set "
            f"{SETTINGS}.isolation=thread."
        )
        self.what, self.cause = what, str(cause)


class Overrun(Exception):
    """A call went past its time or its memory."""


class OutOfTime(Overrun, TimeoutError):
    pass


class OutOfMemory(Overrun, MemoryError):
    pass


class WorkerTraceback(Exception):
    pass


@dataclass(frozen=True)
class Call:
    label: str
    pickled: bytes
    """A pickled pair: a function without parameters, and by name those of its arguments that it must not change."""
    seed: str | None = None
    seconds: float | None = None
    shared: Sequence[int] | None = None
    """The numbers of the shared objects that it uses, or None where state is not checked."""
    checks_thoroughly: bool = False


@dataclass(frozen=True)
class Limit:
    """A worker's message that it has loaded its call, and now has `seconds` for it, or else the usual time-out."""

    seconds: float | None = None
    label: str | None = None


@dataclass(frozen=True)
class Question:
    """A worker's call of one of the functions that the run offers it. The answer is an `Outcome`."""

    name: str
    arguments: tuple[Any, ...]


@dataclass
class Outcome:
    value: Any = None
    errors: Sequence[tuple[bytes, str]] = ()
    """The exception and then its causes, which tell an outage from a mistake. Each comes with a summary."""
    trace: str = ""
    peak_bytes: int = 0
    has_zombies: bool = False
    is_checked: bool = True
    """Whether the worker has checked all its variables. It may put off a large one."""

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
    """Pickle as much of an exception as can be. Built-in ones go whole, as they keep fields outside of `args`."""
    kind = type(error)
    for form in (
        error if kind.__module__ == "builtins" else (kind, error.args, vars(error)),
        (kind, (str(error),), {}),
    ):
        with suppress(ConfigError):
            return dumps(form, "an exception")
    return b""


def _rebuilt(pickled: bytes, summary: str) -> BaseException:
    """Unpickle an exception without calling `__init__`, whose parameters often differ from its `args`.

    If that fails, the result is a RunError with the summary.
    """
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
        if isinstance(value, type | FunctionType | ModuleType | CACHED_FUNCTION):
            is_module = isinstance(value, ModuleType)
            name = (value.__name__ if is_module else value.__module__) or ""
            names = [] if is_module else getattr(value, "__qualname__", "").split(".")
            module: Any = sys.modules.get(name)
            is_named = reduce(lambda owner, each: getattr(owner, each, None), names, module) is value
            if is_named and name != "__main__":
                is_by_path = LOADED_BY_PATH.fullmatch(name) and getattr(module, "__file__", None)
                self.modules.append(module.__file__ if is_by_path else name)
                # A file that was loaded by its path cannot be imported by its name.
                if is_by_path:
                    return _from_file, (module.__file__, names)
            elif isinstance(value, CACHED_FUNCTION):
                return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)

    @cached_property
    def modules(self) -> list[str]:
        return []


class _SharingPickler(_Pickler):
    numbers: Mapping[int, int]

    def persistent_id(self, value: Any) -> int | None:
        return self.numbers.get(id(value))


def _from_file(path: str, names: list[str]) -> Any:
    return reduce(getattr, names, load_module(path))


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def dumps(value: Any, what: str, numbers: Mapping[int, int] | None = None) -> bytes:
    """Pickle a value. An object whose id is in `numbers` is sent as its number, as the worker has it already."""
    buffer = io.BytesIO()
    pickler = _SharingPickler(buffer) if numbers else _Pickler(buffer)
    pickler.numbers = numbers or {}
    try:
        pickler.dump(value)
    except Exception as error:
        raise NotPicklable(what, error) from error
    return buffer.getvalue()


class _Unpickler(pickle.Unpickler):
    shared: Mapping[int, Any]

    def persistent_load(self, number: int) -> Any:
        return self.shared[number]


def loads(pickled: bytes, what: str, shared: Mapping[int, Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.shared = shared
    try:
        return unpickler.load()
    except Exception as error:
        raise NotPicklable(what, f"{type(error).__name__}: {error}") from error


def is_picklable(value: Any) -> bool:
    with suppress(NotPicklable):
        return bool(dumps(value, ""))
    return False


def modules_needed_by(value: Any) -> list[str]:
    """The modules that a worker would import to unpickle this value."""
    pickler = _Pickler(io.BytesIO())
    with suppress(Exception):
        pickler.dump(value)
    return pickler.modules


def frame(value: Any, what: str) -> bytes:
    data = dumps(value, what)
    return LENGTH.pack(len(data)) + data
