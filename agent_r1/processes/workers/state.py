"""The variables that a piece of the user's code can reach, and whether they have changed."""

import inspect
import math
import sys
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from agent_r1.processes.workers.digests import Digester, Parts, combined
from agent_r1.processes.workers.references import imported, is_importable, is_users, module_of, references
from agent_r1.processes.workers.wire import CACHED_FUNCTION, LOADED_BY_PATH
from agent_r1.registry import Registry

NAMED_DEPTH = 4
"""The depth down to which nested attributes count as variables with names of their own."""
LARGE_SECONDS = 0.002
LARGE_SHARE = 0.01
"""The share of the time that may go into reading a large variable, or all of them, between two thorough checks."""
EAGER_CHECKS = 16
"""How many of the first checks are never put off, since most code that keeps state does so at once."""
CONTAINERS: tuple[Any, ...] = (dict, list, set, frozenset, tuple, deque)
UNSET = object()


class Key(NamedTuple):
    name: str
    is_copied: bool
    """Whether it reaches a worker within a pickle. Otherwise the worker's own import has made it."""


@dataclass(frozen=True)
class Variable:
    digest: bytes
    home: tuple[Any, str] | None
    """The importable module or class, and its attribute, through which a worker can be given the value."""
    value: Any


class State:
    """A snapshot of the digests of all variables that `root` can reach. `package` is the user's even if installed."""

    def __init__(self, name: str, root: Any, package: str = "") -> None:
        self.name, self.root, self.package = name, root, package
        self._next_reading: dict[Key, float] = {}
        self._checks, self._next_check = 0, 0.0
        self.is_checked = True
        """Whether the latest check read every variable."""
        self.variables = self._read(set())

    def changed(self, thoroughly: bool) -> str | None:
        """The name of a variable that has changed, or None. Unless `thoroughly`, costly reads may be put off."""
        now = math.inf if thoroughly else time.monotonic()
        self._checks += 1
        if self._checks > EAGER_CHECKS and now < self._next_check:
            self.is_checked = False
            return None
        skipped, started = {key for key, due in self._next_reading.items() if due > now}, time.thread_time()
        found, self.is_checked = self._read(skipped), not skipped
        self._next_check = time.monotonic() + (time.thread_time() - started) / LARGE_SHARE
        for key in [*found, *(() if skipped else self.variables)]:
            if key not in found or key not in self.variables or found[key].digest != self.variables[key].digest:
                return key.name
        return None

    def _read(self, skipped: set[Key]) -> dict[Key, Variable]:
        walk = _Walk(self.package, skipped)
        walk.run(self.name, self.root)
        self._next_reading |= {key: time.monotonic() + cost / LARGE_SHARE for key, cost in walk.costs.items()}
        return walk.variables


class _Place(NamedTuple):
    is_copied: bool
    home: tuple[Any, str] | None


class _Walk:
    """A walk through the globals, closures, defaults and attributes of the user's code. It stops at libraries."""

    def __init__(self, package: str, skipped: set[Key]) -> None:
        self._package, self._skipped = package, skipped
        self._queue: deque[tuple[str, Any, _Place, int]] = deque()
        self._seen: set[tuple[int, str, bool]] = set()
        self.variables: dict[Key, Variable] = {}
        self.costs: dict[Key, float] = {}

    def run(self, name: str, root: Any) -> None:
        self._queue.append((name, root, _Place(True, None), 0))
        while self._queue:
            self._visit(*self._queue.popleft())

    def _visit(self, name: str, value: Any, place: _Place, depth: int) -> None:
        key, started = Key(name, place.is_copied), time.thread_time()
        if key in self._skipped:
            return
        if depth < NAMED_DEPTH and (parts := self._split(place, value)):
            digest, inner = combined(parts[0]), _within(place, value)
            self._queue += ((f"{name}.{part}", each, inner, depth + 1) for part, each in parts[1].items())
        else:
            try:
                digest = Digester(partial(self._split, place)).digest(value)
            except RecursionError:
                # It is too deep to be pickled too, and counts as a handle.
                digest = b""
            if (cost := time.thread_time() - started) > LARGE_SECONDS:
                self.costs[key] = cost
        # Two modules, or two classes, may have one name.
        while key in self.variables:
            key = Key(f"{key.name} ", key.is_copied)
        self.variables[key] = Variable(digest, place.home, value)

    def _split(self, place: _Place, value: Any) -> Parts | None:
        kind = type(value)
        if kind is FunctionType:
            return self._function(value, _within(place, value))
        if isinstance(value, type):
            self._class(value, place)
            return value.__qualname__, {}
        if isinstance(value, ModuleType):
            self._module(value, None)
            return value.__name__, {}
        if kind is Registry:
            return "registry", {}
        if kind is MethodType:
            return "method", {"self": value.__self__, "function": value.__func__}
        if kind is BuiltinFunctionType:
            return value.__name__, {"self": value.__self__} if isinstance(value.__self__, CONTAINERS) else {}
        if kind is partial:
            return "partial", {"function": value.func, "args": value.args, **value.keywords}
        if kind in (staticmethod, classmethod, CACHED_FUNCTION):
            return kind.__name__, {"function": value.__wrapped__}
        if kind in (property, cached_property):
            return kind.__name__, {"function": value.fget if kind is property else value.func}
        if not self._is_users(kind):
            return None
        self._class(kind, place)
        return kind.__qualname__, _attributes(value)

    def _is_users(self, value: Any) -> bool:
        return is_users(module_of(value), self._package)

    def _function(self, function: FunctionType, place: _Place) -> Parts:
        code, parts = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                parts[name] = cell.cell_contents
        if not self._is_users(function):
            # A library's decorator may hold the user's code.
            return code.co_qualname, {name: each for name, each in parts.items() if self._is_users(each)}
        named = reversed(code.co_varnames[: code.co_argcount])
        parts |= dict(zip(named, reversed(function.__defaults__ or ()), strict=False))
        parts |= (function.__kwdefaults__ or {}) | vars(function)
        # Or a worker could import a file that was edited during the run. pytest changes the code in one process only.
        if "@pytest_ar" not in function.__globals__:
            parts["__code__"] = code
        self._globals(function, place)
        return code.co_qualname, parts

    def _globals(self, function: FunctionType, place: _Place) -> None:
        found, namespace, name = references(function.__code__), function.__globals__, module_of(function)
        module = sys.modules.get(name) if name != "__main__" and not place.is_copied else None
        attributes = None if found.names & {"getattr", "vars", "__dict__"} else found.names
        for each in sorted(namespace if "globals" in found.globals and module else found.globals):
            self._add(name, namespace, each, place, module, attributes)
        for each in sorted(found.imports):
            if other := imported(each, namespace.get("__package__"), self._package):
                self._module(other, attributes)

    def _module(self, module: ModuleType, names: Collection[str] | None) -> None:
        """Queue these variables of a module of the user's, or all of them if `names` is None."""
        if module.__name__ != "__main__" and is_users(module.__name__, self._package):
            for name, value in sorted(vars(module).items()):
                if (name in names) if names is not None else not isinstance(value, ModuleType):
                    self._add(module.__name__, vars(module), name, _Place(False, None), module, names)

    def _add(
        self, module: str, namespace: dict[str, Any], name: str, place: _Place, owner: Any, used: Collection[str] | None
    ) -> None:
        value = namespace.get(name, UNSET)
        if value is UNSET or name[:2] == name[-2:] == "__":
            return
        if isinstance(value, ModuleType):
            if self._is_new(value, str(used and id(used)), False):
                self._module(value, used)
        elif self._is_new(namespace, name, place.is_copied):
            shown = module[:-9] if LOADED_BY_PATH.fullmatch(module) else module
            self._queue.append((f"{shown}.{name}", value, place._replace(home=(owner, name)) if owner else place, 0))

    def _class(self, kind: type, outer: _Place) -> None:
        for base in kind.__mro__:
            place = _within(outer, base)
            if self._is_users(base) and self._is_new(base, "", place.is_copied):
                for name, value in list(vars(base).items()):
                    # What Python, enum, abc and pydantic keep there for themselves.
                    is_internal = name.startswith("_abc_") or name[0] == name[-1] == "_"
                    if type(value) is FunctionType or not (is_internal or inspect.ismemberdescriptor(value)):
                        own = place._replace(home=(base, name)) if is_importable(base) else place
                        self._queue.append((f"{base.__qualname__}.{name}", value, own, 0))

    def _is_new(self, owner: Any, name: str, is_copied: bool) -> bool:
        count = len(self._seen)
        self._seen.add((id(owner), name, is_copied))
        return len(self._seen) > count


def _within(place: _Place, value: Any) -> _Place:
    is_named = isinstance(value, type | FunctionType | CACHED_FUNCTION)
    return place._replace(is_copied=False) if place.is_copied and is_named and is_importable(value) else place


def _attributes(instance: Any) -> dict[str, Any]:
    kind = type(instance)
    if isinstance(instance, Enum):
        return {"value": instance.value}
    found = dict(getattr(instance, "__dict__", {}))
    for base in kind.__mro__:
        slots = (name for name, each in vars(base).items() if inspect.ismemberdescriptor(each) and name != "__dict__")
        found |= {name: getattr(instance, name) for name in slots if hasattr(instance, name)}
    for base in (*CONTAINERS, str, int, float):
        if isinstance(instance, base):
            found["content"] = base(instance)
    return {name: each for name, each in found.items() if not isinstance(getattr(kind, name, None), cached_property)}
