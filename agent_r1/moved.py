"""Modules that released recipes import, and that have moved since."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

NEW_NAMES = {
    "agent_r1.model.hermes": "agent_r1.chat.hermes",
    "agent_r1.rollout": "agent_r1.episodes",
    "agent_r1.rollout.endpoint": "agent_r1.services.endpoint",
    "agent_r1.rollout.preflight": "agent_r1.episodes.agent_checks",
}


def keep_old_imports() -> None:
    """Not as files, since importing a package named `rollout` would replace the function `agent_r1.rollout`."""
    for old, new in NEW_NAMES.items():
        sys.modules[old] = ModuleType(old)
        vars(sys.modules[old]).update(__getattr__=partial(_attribute, new), __path__=[])


def _attribute(module: str, name: str) -> Any:
    # Tools that walk sys.modules ask each one for names such as __file__.
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(import_module(module), name)
