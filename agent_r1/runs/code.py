"""Fingerprints of the user's code in a run: the files that its settings name, and the objects given to it."""

import dis
import inspect
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from agent_r1 import given
from agent_r1.config.keys import is_users
from agent_r1.config.load import live_settings
from agent_r1.config.schema import Config
from agent_r1.config.task_sources import by_source
from agent_r1.config.user_values import is_plain, leaves
from agent_r1.config.yaml_files import read_yaml
from agent_r1.data.digests import as_json, digest
from agent_r1.env.base import ENVS
from agent_r1.env.tools import TOOLS
from agent_r1.errors import ConfigError
from agent_r1.flow.base import FLOWS
from agent_r1.flow.evaluators import EVALUATORS
from agent_r1.registry import Registry, load_module, load_object, module_of
from agent_r1.runs.source_files import is_library, module_fingerprints
from agent_r1.trajectory import Task

REFERENCE = re.compile(r"(.+\.py|[\w.]+)(:|->)\w+")
NAMED_FILES = (".py", ".js", ".cjs", ".mjs", ".ts", ".sh", ".jinja", ".j2", ".yaml", ".yml", ".md")
"""Of the files that a setting names, these count. Others may be logs or databases, which change as a run goes."""
TOKENIZER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
WITHOUT_A_FILE = ("__main__", given.__name__)
MAX_DEPTH = 40


class UserCode:
    def __init__(self, config: Config, tasks: Iterable[Task], more: Iterable[tuple[Registry[Any], str]] = ()) -> None:
        self._modules: list[ModuleType] = []
        self._objects: dict[str, Any] = {}
        self._files: set[Path] = set()
        for own in [config, *(by_source(config).values() if config.task_sources else ())]:
            self._add_settings(own)
        for name in _named_by_rows(tasks):
            self._add_name(name)
        for registry, name in more:
            self._add_entry(name, registry.get(name))

    def add_tokenizer(self, model: Path) -> None:
        self._files.update(file for name in TOKENIZER_FILES if (file := model / name).is_file())

    def fingerprints(self) -> dict[str, str]:
        found = module_fingerprints(self._modules)
        files = {str(path): digest(path.read_bytes()) for path in sorted(self._files) if str(path) not in found}
        return found | files | self.object_fingerprints()

    def object_fingerprints(self) -> dict[str, str]:
        return {name: digest(_Description().of(value)) for name, value in self._objects.items()}

    def _add_settings(self, config: Config) -> None:
        agent, data, reward = config.actor_rollout_ref.rollout.agent, config.data, config.custom_reward_function
        self._modules += map(load_module, config.imports)
        references = [agent.group_reward, data.prepare_row, data.default_rows, config.imitates and data.demonstrator]
        for reference in [*references, reward.path and f"{reward.path}:{reward.name}"]:
            if reference:
                self._add_reference(str(reference))
        names = [agent.default_agent_flow, agent.evaluator, *leaves(agent.flow_args)]
        if agent.agent_flow_config_path:
            declared = read_yaml(Path(agent.agent_flow_config_path).expanduser())
            names += leaves(declared)
            for target in filter(None, (entry.get("_target_") for entry in declared if isinstance(entry, dict))):
                self._add_reference(target)
        for name in names:
            if isinstance(name, str):
                self._add_name(name)
        own = {key: value for key, value in live_settings(config).items() if is_users(key)}
        self._objects |= {key: value for key, value in own.items() if not is_plain(value)}
        texts = [agent.agent_flow_config_path, config.actor_rollout_ref.model.custom_chat_template, *leaves(own)]
        self._files.update(file for text in texts if isinstance(text, str) for file in _files_in(text))

    def _add_name(self, name: str) -> None:
        if REFERENCE.fullmatch(name):
            # An argument such as llama3:latest only looks like one.
            with suppress(ConfigError):
                self._add_reference(name)
        for registry in (FLOWS, EVALUATORS, ENVS, TOOLS):
            if name.isprintable() and name in registry:
                self._add_entry(name, registry.get(name))

    def _add_reference(self, reference: str) -> None:
        if (module := module_of(reference)).__name__ in WITHOUT_A_FILE:
            self._objects[reference.rpartition(":")[2]] = load_object(reference)
        else:
            self._modules.append(module)

    def _add_entry(self, name: str, entry: Any) -> None:
        code = getattr(entry, "estimate", None) or getattr(entry, "per_token", entry)
        module = sys.modules.get(getattr(code, "__module__", ""))
        if module is None or module.__name__ in WITHOUT_A_FILE or "<locals>" in getattr(code, "__qualname__", ""):
            self._objects[name] = entry
        else:
            self._modules.append(module)


def _named_by_rows(tasks: Iterable[Task]) -> set[str]:
    names: set[str] = set()
    for task in tasks:
        if "agent_name" in (row := task.metadata) or "env_kwargs" in row:
            arguments = row.get("env_kwargs") or {}
            names.update(map(str, leaves([row.get("agent_name"), arguments.get("env_type"), arguments.get("tools")])))
    return names


def _files_in(text: str) -> Iterator[Path]:
    """It may be a command."""
    with suppress(ValueError, OSError):
        for word in [text, *shlex.split(text)]:
            if word.endswith(NAMED_FILES) and (path := Path(word).expanduser()).is_file():
                yield path.resolve()


class _Description:
    """An object by its code and by all that it can reach, short of the libraries. Line numbers are left out."""

    def __init__(self) -> None:
        self._open: list[int] = []
        self._done: dict[int, tuple[Any, str]] = {}

    def of(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if id(value) in self._open or len(self._open) > MAX_DEPTH:
            return "..."
        if id(value) not in self._done:
            self._open.append(id(value))
            self._done[id(value)] = value, digest(self._parts(value))
            self._open.pop()
        return self._done[id(value)][1]

    def _parts(self, value: Any) -> Any:
        if isinstance(value, dict):
            return [[self.of(name), self.of(each)] for name, each in list(value.items())]
        if isinstance(value, list | tuple):
            return [self.of(each) for each in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.of(each)) for each in value)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, value.co_varnames, self.of(value.co_consts)]
        if isinstance(value, FunctionType) and _is_own(value):
            return self._function(value)
        if isinstance(value, type) and _is_own(value):
            members = {name: each for name, each in vars(value).items() if name not in _BOOKKEEPING}
            return [self.of(value.__bases__), self.of(members)]
        if isinstance(value, partial):
            return self.of([value.func, value.args, value.keywords])
        if isinstance(value, MethodType | property):
            return self.of([getattr(value, name, None) for name in ("__func__", "__self__", "fget")])
        if not isinstance(value, type | ModuleType) and (inner := inspect.getattr_static(value, "__wrapped__", None)):
            return self.of(getattr(value, "__wrapped__", inner))
        if isinstance(value, type | FunctionType | ModuleType):
            return getattr(value, "__qualname__", value.__name__)
        if _is_own(type(value)) or type(value).__module__.startswith("agent_r1.algorithms"):
            return [self.of(type(value)), self.of(getattr(value, "__dict__", None))]
        text = repr(value)
        return (
            type(value).__qualname__
            if " at 0x" in text
            else as_json(value.to_numpy() if hasattr(value, "to_numpy") else value)
        )

    def _function(self, function: FunctionType) -> Any:
        steps = list(_instructions(function.__code__))
        names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & function.__globals__.keys()
        reached = {name: function.__globals__[name] for name in sorted(names)}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                reached[name] = cell.cell_contents
        attributes = sorted({step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")})
        for name, module in list(reached.items()):
            if isinstance(module, ModuleType) and _is_own(module):
                reached[name] = {each: vars(module)[each] for each in attributes if each in vars(module)}
        signature = [function.__defaults__, function.__kwdefaults__, function.__doc__, function.__annotations__]
        return self.of([function.__code__, signature, reached])


_BOOKKEEPING = ("__module__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_own(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    if name == "__main__" or name not in sys.modules:
        return True
    file = getattr(sys.modules[name], "__file__", None)
    return file is not None and not is_library(Path(file))
