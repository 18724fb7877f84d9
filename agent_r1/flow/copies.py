"""Copies of tasks and settings for user code, which may change whatever it is given."""

import copy
import pickle
from collections import deque
from contextvars import ContextVar
from dataclasses import is_dataclass, replace
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

from agent_r1.trajectory import Task

T = TypeVar("T")
IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None), frozenset})
PLAIN_DATA = (dict, list, set, tuple, deque, bytearray, np.ndarray, SimpleNamespace, BaseModel)
CURRENT_TASK: ContextVar[Task | None] = ContextVar("task", default=None)
"""The task of the running episode, in the trainer's process. User code is given only copies of it."""


def copy_task(task: Task) -> Task:
    messages, truth, row = copy_data((task.messages, task.ground_truth, task.metadata))
    return replace(task, messages=messages, ground_truth=truth, metadata=row)


def copy_data(value: T) -> T:
    """A deep copy of part of a task. Only what cannot be copied, such as an open connection, is shared."""
    return _copy(value, {}, shares_objects=False)


def copy_settings(value: T) -> T:
    """A deep copy of the data in a setting. Any other object, such as a client or a model, is there to be shared."""
    return _copy(value, {}, shares_objects=True)


def _copy(value: Any, memo: dict[int, Any], shares_objects: bool) -> Any:
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if kind is tuple:
        return tuple(_copy(each, memo, shares_objects) for each in value)
    if kind in (dict, list, set):
        own = memo[id(value)] = value.copy()
        # Most of a big row is flat, and then needs no loop in Python.
        if kind is not set and not IMMUTABLE.issuperset(map(type, value.values() if kind is dict else value)):
            for key, each in value.items() if kind is dict else enumerate(value):
                own[key] = _copy(each, memo, shares_objects)
        return own
    if shares_objects and not (isinstance(value, PLAIN_DATA) or is_dataclass(value)):
        return value
    try:
        return memo.setdefault(id(value), copy.deepcopy(value))
    except (TypeError, RuntimeError, copy.Error, pickle.PicklingError):
        return value
