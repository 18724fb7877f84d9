"""Digests of values, which are equal for equal values in any process."""

import copyreg
import dataclasses
import hashlib
import io
import itertools
import logging
import pickle
import sys
import threading
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from types import CodeType, GeneratorType, SimpleNamespace
from typing import Any

import numpy as np

from agent_r1.processes.workers.references import module_of

SCALARS = {type(None), bool, int, float, complex, str, bytes}
MACHINERY = ("asyncio.locks", "asyncio.unix_events", "_asyncio", "concurrent", "http.client", "os", "subprocess")
"""Modules whose objects change as they work, and hold nothing that a result depends on."""
Parts = tuple[str, dict[str, Any]]
"""The name of a function, a class or an object of the user's, and the variables that it holds."""


class _IsHandle(Exception):
    """Raised for an object that stands for something outside of the process's data, as a lock or a socket does."""


def combined(*parts: str | bytes) -> bytes:
    texts = (part.encode(errors="replace") if isinstance(part, str) else part for part in parts)
    return hashlib.sha1(b"\0".join(texts), usedforsecurity=False).digest()


class Digester:
    """Computes the digest of one variable. `split` takes apart the user's own objects, and gives None for others."""

    def __init__(self, split: Callable[[Any], Parts | None]) -> None:
        self._split = split
        self._known: dict[int, tuple[bytes, Any]] = {}
        self._within_library = False

    def digest(self, value: Any) -> bytes:
        if type(value) in SCALARS:
            return combined(hex(value) if type(value) is int else repr(value))
        if id(value) not in self._known:
            self._known[id(value)] = b"cycle", value
            self._known[id(value)] = self._compute(value), value
        return self._known[id(value)][0]

    def _all(self, label: str, values: Iterable[Any]) -> bytes:
        return combined(label, *map(self.digest, list(values)))

    def _compute(self, value: Any) -> bytes:
        kind = type(value)
        if kind in (list, tuple, dict):
            members = itertools.chain.from_iterable(value.items()) if kind is dict else value
            return _of_plain_data(value) or self._all(kind.__name__, members)
        if kind in (set, frozenset):
            # Their order differs from one process to the next.
            if set(map(type, members := list(value))) <= {str}:
                return combined("set", str(sum(map(zlib.crc32, map(str.encode, map(ascii, members))))))
            return combined("set", *sorted(map(self.digest, members)))
        if parts := self._split(value):
            return self._all(parts[0], itertools.chain.from_iterable(parts[1].items()))
        return self._of_library_object(value)

    def _of_library_object(self, value: Any) -> bytes:
        """The digest of a library's object: of what it pickles or, for a client or the like, of its public settings."""
        label, is_inner = f"{module_of(value)}.{type(value).__qualname__}", self._within_library
        is_standard = label.partition(".")[0] in sys.stdlib_module_names
        self._within_library = is_inner or not is_standard
        try:
            return self._all(label, _contents(value))
        except _IsHandle:
            if is_inner:
                raise
            fields = {} if is_standard else dict(getattr(value, "__dict__", {}))
            public = {key: each for key, each in fields.items() if key[:1] != "_" and type(each) in SCALARS}
            return self._all(label, [public])
        finally:
            self._within_library = is_inner


def _contents(value: Any) -> list[Any]:
    try:
        if (found := _special_contents(value)) is not None:
            return found
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        return [reduced] if isinstance(reduced, str) else [*reduced[:3], *(list(each or ()) for each in reduced[3:5])]
    except Exception as error:
        raise _IsHandle from error


def _special_contents(value: Any) -> list[Any] | None:
    """What to digest of an object that pickles slowly, unevenly or not at all. None for any other."""
    module = module_of(value)
    if isinstance(value, threading.Thread) or any(f"{module}.".startswith(f"{each}.") for each in MACHINERY):
        raise _IsHandle
    if isinstance(value, logging.Logger | logging.Handler):
        return []
    if isinstance(value, np.memmap) and value.mode == "r":
        return [str(value.filename), value.shape]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [value.dtype.str, value.shape, _of_array(value)]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return [tuple(value.shape), _of_array(value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy())]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, GeneratorType):
        return [value.gi_frame and (value.gi_frame.f_lasti, dict(value.gi_frame.f_locals))]
    if isinstance(value, itertools.count):
        return [repr(value)]
    if isinstance(value, ContextVar):
        return [value.get(None)]
    if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
        return [] if value in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__) else [value.tell()]
    if module == "sqlite3" and hasattr(value, "total_changes"):
        return [value.total_changes]
    if module == "multiprocessing.sharedctypes":
        return [bytes(value.get_obj() if hasattr(value, "get_obj") else value)]
    if module == "agent_r1.trajectory" and dataclasses.is_dataclass(value):
        # Reading a step's prompt unpacks it, and an episode's task is a copy that is the caller's to change.
        return [getattr(value, each.name) for each in dataclasses.fields(value) if each.name != "task"]
    return None


def _of_array(array: np.ndarray) -> bytes:
    return hashlib.sha1(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, usedforsecurity=False).digest()


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise ValueError


def _of_plain_data(value: Any) -> bytes | None:
    """A fast digest of nested lists, dicts, texts and numbers, or None. Sets give None: protocol 3 has no opcode."""
    digest = hashlib.sha1(usedforsecurity=False)
    pickler = _PlainPickler(SimpleNamespace(write=digest.update), protocol=3)
    # Without a memo, whose entries would depend on which equal objects are one.
    pickler.fast = True
    with suppress(ValueError, RecursionError):
        pickler.dump(value)
        return digest.digest()
    return None
