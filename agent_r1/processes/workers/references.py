"""What a function refers to, and whether code is the user's own."""

import dis
import importlib
import importlib.util
import inspect
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from agent_r1.registry import is_installed


@dataclass(frozen=True)
class References:
    globals: frozenset[str]
    names: frozenset[str]
    """All the names that the code uses, including those of attributes."""
    imports: frozenset[str]
    """The modules of its own import statements, with any leading dots."""


@cache
def references(code: CodeType) -> References:
    """The globals, names and imports that this code uses, including those of the functions within it."""
    inner = [references(each) for each in code.co_consts if isinstance(each, CodeType)]
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    # pytest adds names with an @ when it rewrites assertions.
    named = {each.argval for each in steps if each.opname.endswith("_GLOBAL") or each.opname == "LOAD_NAME"}
    imports = set()
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            module = "." * level.argval + step.argval
            imports |= {module, *(f"{module}{'.' * bool(step.argval)}{each}" for each in members.argval or ())}
    return References(
        frozenset(name for name in named if name.isidentifier()).union(*(each.globals for each in inner)),
        frozenset(code.co_names).union(*(each.names for each in inner)),
        frozenset(imports).union(*(each.imports for each in inner)),
    )


@cache
def imported(name: str, package: str | None, own_package: str) -> ModuleType | None:
    """Import the module that a function would import once it runs, if it is the user's. Otherwise None."""
    with suppress(Exception):
        name = importlib.util.resolve_name(name, package)
        top = name.partition(".")[0]
        if top in sys.modules:
            is_own = is_users(top, own_package)
        else:
            spec = importlib.util.find_spec(top)
            places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
            is_own = top not in sys.stdlib_module_names and not is_installed(next(filter(None, places)))
        return importlib.import_module(name) if is_own else None
    return None


def module_of(value: Any) -> str:
    """The name of the module that defines a function, a class or an object's class."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    return str((value if isinstance(value, type) else type(value)).__module__)


def unwrapped(code: Any) -> Any:
    while isinstance(code, partial) or inspect.ismethod(code):
        code = code.func if isinstance(code, partial) else code.__func__
    return inspect.unwrap(code) if inspect.isroutine(code) else code


def package_of(code: Any) -> str:
    """The top-level package of a reward, a tool or an environment. It counts as the user's own even if installed."""
    top = module_of(unwrapped(code)).partition(".")[0]
    return "" if top in sys.stdlib_module_names else top


@cache
def is_users(module: str, own_package: str) -> bool:
    top = module.partition(".")[0]
    if top in ("__main__", own_package, "agent_r1"):
        return top != "agent_r1"
    found = vars(sys.modules.get(module) or sys.modules.get(top) or ModuleType(top))
    if place := found.get("__file__") or next(iter(found.get("__path__") or ()), None):
        return not is_installed(place)
    return top not in sys.stdlib_module_names


def is_importable(value: Any) -> bool:
    """Whether a worker gets this function or class by importing it. Of any other it gets a copy."""
    name = getattr(value, "__module__", None)
    if name == "__main__" or name not in sys.modules:
        return False
    found: Any = sys.modules[name]
    for part in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is value
