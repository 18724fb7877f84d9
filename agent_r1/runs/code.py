"""Fingerprints of the user's code in a run: the files that its settings name, and the objects given to it."""

import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from agent_r1.config import runtime_objects
from agent_r1.config.keys import is_users
from agent_r1.config.load import live_settings
from agent_r1.config.schema import Config
from agent_r1.config.task_sources import by_source
from agent_r1.config.user_values import is_plain, leaves
from agent_r1.config.yaml_files import read_yaml
from agent_r1.data.digests import digest
from agent_r1.errors import ConfigError
from agent_r1.flow.base import FLOWS
from agent_r1.flow.environment import ENVS
from agent_r1.flow.evaluators import EVALUATORS
from agent_r1.flow.tools import TOOLS
from agent_r1.processes.workers.state import State
from agent_r1.registry import Registry, load_module, load_object, module_of
from agent_r1.runs.source_files import module_fingerprints
from agent_r1.trajectory import Task

REFERENCE = re.compile(r"(.+\.py|[\w.]+)(:|->)\w+")
NAMED_FILES = (".py", ".js", ".cjs", ".mjs", ".ts", ".sh", ".jinja", ".j2", ".yaml", ".yml", ".md")
"""The suffixes of the files in settings that are fingerprinted. Others may be logs or databases, which change."""
TOKENIZER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
WITHOUT_A_FILE = ("__main__", runtime_objects.__name__)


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
        return {name: _fingerprint(name, value) for name, value in self._objects.items()}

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
        code = getattr(entry, "estimate", None) or getattr(entry, "function", entry)
        module = sys.modules.get(getattr(code, "__module__", ""))
        if module is None or module.__name__ in WITHOUT_A_FILE or "<locals>" in getattr(code, "__qualname__", ""):
            self._objects[name] = code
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
    """The existing code and template files that a setting's text names, as a path or as words of a command."""
    with suppress(ValueError, OSError):
        for word in [text, *shlex.split(text)]:
            if word.endswith(NAMED_FILES) and (path := Path(word).expanduser()).is_file():
                yield path.resolve()


def _fingerprint(name: str, value: Any) -> str:
    """The fingerprint of an object: its code, and all the variables that this can reach."""
    return digest(sorted(variable.digest for variable in State(name, value).variables.values()))
