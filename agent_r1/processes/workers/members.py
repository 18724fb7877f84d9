"""Finding the objects within the arguments of an environment or a call, which other episodes may hold too."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Any

from agent_r1.processes.workers.references import is_users, module_of, references

SEARCHED_DEPTH, SEARCHED_LENGTH = 4, 64
ENVIRONMENT_MODULES = ("agent_r1.flow.tools", "agent_r1.flow.tool_env", "agent_r1.flow.service_env")


def members(
    values: Mapping[str, Any], looks_into: Callable[[Any], bool], depth: int = SEARCHED_DEPTH
) -> Iterator[tuple[str, Any]]:
    """The objects among and within these values that could hold state, each with its name."""
    for name, value in values.items():
        if value is None or isinstance(value, str | bytes | int | float) or inspect.ismodule(value):
            continue
        if is_definition(value) and module_of(value).startswith("agent_r1."):
            continue
        if not inspect.ismethod(value) and type(value) is not tuple:
            yield name, value
        if depth and not is_definition(value) and looks_into(value):
            yield from members(_within(name, value), looks_into, depth - 1)


def holds_part_of(values: Mapping[str, Any], whole: Any) -> bool:
    """Whether changes within `whole` would show in these values, which a copy of it in a worker would hide."""
    parts = {id(each) for _, each in members({"": whole}, lambda value: True) if not is_definition(each)} - {id(whole)}
    return any(id(each) in parts for _, each in members(values, lambda value: value is not whole))


def is_definition(value: Any) -> bool:
    """Whether the value is a class, or a function without a closure, and so holds nothing of one episode's."""
    return isinstance(value, type) or (isinstance(value, FunctionType) and not value.__closure__)


def _within(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, dict | list | tuple):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return {f"{name}[{key!r}]": each for key, each in pairs} if len(value) <= SEARCHED_LENGTH else {}
    if inspect.ismethod(value):
        return {f"{name}.self": value.__self__}
    if not is_users(module_of(value), "") and module_of(value) not in ENVIRONMENT_MODULES:
        return {}
    if isinstance(value, FunctionType):
        found = {each: value.__globals__.get(each) for each in references(value.__code__).globals}
        for each, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):
                found[each] = cell.cell_contents
    else:
        found = {**getattr(value, "__dict__", {}), "__class__": type(value)}
    return {f"{name}.{key}": each for key, each in found.items()}
