"""The values of a user's own settings, which from Python may be any object, and reach their code as they were given."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

SCALARS = (str, int, float, bool, type(None))
PLACEHOLDER = re.compile(r"<Python object: [^>]*>")


class UserSettings(dict[str, Any]):
    """A dict of user settings whose deep copy shares the user's objects, such as a lock, a client or a model."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "UserSettings":
        return UserSettings({name: _copied(value) for name, value in self.items()})


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {name: _copied(each) for name, each in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple, set) else value


def is_plain(value: Any) -> bool:
    """Whether the value survives a round trip through YAML."""
    if type(value) is dict:
        return all(type(name) in (str, int) and is_plain(each) for name, each in value.items())
    return all(map(is_plain, value)) if type(value) is list else type(value) in SCALARS


def storable(value: Any) -> Any:
    """The value with a placeholder for each Python object. That of a set or a path, say, hashes its content."""
    if isinstance(value, UserSettings) or (type(value) is dict and all(type(name) in (str, int) for name in value)):
        return {name: storable(each) for name, each in value.items()}
    if type(value) is list:
        return list(map(storable, value))
    if type(value) in SCALARS:
        return value
    return f"<Python object: {type(value).__name__} {hashlib.sha256(_spelled(value).encode()).hexdigest()[:8]}>"


def _spelled(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return repr(value.tolist())
    if isinstance(value, dict):
        return _spelled(list(value.items()))
    if isinstance(value, list | tuple | set | frozenset):
        members = map(_spelled, value)
        return repr(list(members) if isinstance(value, list | tuple) else sorted(members))
    return repr(value) if isinstance(value, (*SCALARS, bytes, PurePath)) else getattr(value, "__qualname__", "")


def leaves(value: Any) -> Iterator[Any]:
    """The leaf values of nested dicts, lists and tuples."""
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value
