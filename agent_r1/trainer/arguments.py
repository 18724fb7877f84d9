"""Turning the Python objects that `train` is given into settings."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any

from agent_r1 import files
from agent_r1.config import runtime_objects
from agent_r1.config.load import AGENT
from agent_r1.config.user_values import SCALARS
from agent_r1.data.digests import digest
from agent_r1.data.nested import from_numpy
from agent_r1.errors import ConfigError
from agent_r1.flow.environment import AgentEnv

TASKS_FOLDER = Path("runs/tasks")


def as_settings(
    tasks: Any, val_tasks: Any, reward: Any, evaluator: Any, group_reward: Any, flow: Any, tools: Sequence[Any]
) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, rows in (("data.train_files", tasks), ("data.val_files", val_tasks)):
        if rows is not None:
            settings[key] = [str(rows) if isinstance(rows, str | os.PathLike) else _task_source(rows)]
    if reward is not None:
        settings |= {
            "custom_reward_function.path": runtime_objects.__name__,
            "custom_reward_function.name": _kept(reward),
        }
    for key, judge in (("evaluator", evaluator), ("group_reward", group_reward)):
        if judge is not None:
            settings[f"{AGENT}.{key}"] = _reference(judge)
    if isinstance(flow, type) and issubclass(flow, AgentEnv):
        settings[f"{AGENT}.flow_args.env_type"], flow = _reference(flow), "agent_env_loop"
    elif tools and flow is None:
        settings[f"{AGENT}.flow_args.env_type"], flow = "tool", "agent_env_loop"
    if tools:
        settings[f"{AGENT}.flow_args.tools"] = list(map(_reference, tools))
    if flow is not None:
        settings[f"{AGENT}.default_agent_flow"] = _reference(flow)
    return settings


def _reference(thing: Any) -> str:
    return thing if isinstance(thing, str) else f"{runtime_objects.__name__}:{_kept(thing)}"


def _kept(thing: Any, name: str = "") -> str:
    name = name or getattr(thing, "__name__", None) or getattr(thing, "name", None) or type(thing).__name__
    name = re.sub(r"\W", "_", str(name))
    names = chain([name], (f"{name}_{number}" for number in count(2)))
    name = next(each for each in names if getattr(runtime_objects, each, thing) is thing)
    setattr(runtime_objects, name, thing)
    return name


@contextmanager
def objects_released_afterwards() -> Iterator[None]:
    before = set(vars(runtime_objects))
    try:
        yield
    finally:
        for name in set(vars(runtime_objects)) - before:
            delattr(runtime_objects, name)


def _task_source(rows: Any) -> str:
    """Store in-memory tasks, and return their name for `data.train_files` or `data.val_files`.

    The name hashes the content, so the same tasks resume the same run. They go to a file if JSON changes no value.
    """
    if hasattr(rows, "to_dict") and hasattr(rows, "notna"):
        rows = from_numpy(rows.astype(object).where(rows.notna(), None).to_dict("records"))
    rows = list(rows)
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise ConfigError(f"Task {number} is {row!r:.60}. Give each task as a dict, such as {{'question': ...}}.")
    rows = list(map(dict, rows))
    if not _is_json(rows):
        return f"{runtime_objects.__name__}:{_kept(rows, f'tasks_{digest(rows)}')}"
    text = "".join(json.dumps(row) + "\n" for row in rows)
    path = (TASKS_FOLDER / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}.jsonl").resolve()
    files.write_text(path, text)
    return str(path)


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(name) is str and _is_json(each) for name, each in value.items())
    return all(map(_is_json, value)) if type(value) is list else type(value) in SCALARS
