"""Reading the YAML files that hold settings."""

import copy
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from agent_r1.errors import ConfigError

MAX_ALIASED_VALUES = 20_000


def read_yaml(path: Path) -> Any:
    try:
        return copy.deepcopy(_parsed(path.read_text(encoding="utf-8-sig"), path))
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read {path} as YAML: {error}") from error
    except (OmegaConfBaseException, RecursionError) as error:
        raise ConfigError(f"Cannot read {path} as settings: {error}") from error


@lru_cache(64)
def _parsed(text: str, path: Path) -> Any:
    """The file's parsed content, cached by its text, since a command reads its recipe several times."""
    if "*" in text and (root := yaml.compose(text, yaml.SafeLoader)):
        _check_aliases(root, path)
    return OmegaConf.to_container(OmegaConf.load(path))


def _check_aliases(root: yaml.Node, path: Path) -> None:
    """Refuse YAML whose aliases expand too far: a few lines can stand for millions of values."""
    pending, seen, visits = [root], set(), 0
    while pending:
        seen.add(node := pending.pop())
        visits += 1
        if visits - len(seen) > MAX_ALIASED_VALUES:
            raise ConfigError(
                f"{path} holds over {MAX_ALIASED_VALUES:,} values once its aliases are expanded. Write fewer."
            )
        if isinstance(node, yaml.MappingNode):
            pending += [value for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
