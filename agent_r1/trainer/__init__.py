"""The training loop, which all algorithms and back ends share, and its entry point `train`."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agent_r1.config.load import load_config, read_overrides
from agent_r1.config.schema import Config
from agent_r1.config.secrets import hidden_in_errors
from agent_r1.errors import ConfigError
from agent_r1.trainer.arguments import as_settings, objects_released_afterwards


def train(
    config: Config | Mapping[str, Any] | None = None,
    *,
    tasks: Any = None,
    val_tasks: Any = None,
    reward: Callable[..., Any] | None = None,
    evaluator: Any = None,
    group_reward: Callable[..., Any] | None = None,
    flow: Any = None,
    tools: Sequence[Any] = (),
    on_iteration: Callable[[dict[str, float]], object] | None = None,
) -> Path:
    """Train, or resume, the run that the settings describe, and return its folder.

    `config` is a dict of settings, or what `load_config` gave. With a dict, `tasks` and `val_tasks` may be lists of
    rows or data frames, and the rewards, evaluator, tools and flow (or environment class) may be the objects
    themselves. `on_iteration` is given each iteration's metrics.
    """
    # Imported here so that importing the package does not load torch.
    from agent_r1.trainer.launch import launch

    with objects_released_afterwards(), _outside_any_event_loop():
        from_objects = as_settings(tasks, val_tasks, reward, evaluator, group_reward, flow, tools)
        if not isinstance(config, Config):
            typed = read_overrides(config or {})
            if twice := [key for key, value in from_objects.items() if typed.get(key) not in (None, value)]:
                raise ConfigError(
                    f"{min(twice)} is set both in the settings and by an argument of train(). Remove one."
                )
            config = load_config({**(config or {}), **from_objects})
        elif from_objects:
            raise ConfigError("To pass tasks or objects to train(), give it the settings as a dict.")
        with hidden_in_errors(config._secrets):
            return launch(config, on_iteration)


@contextmanager
def _outside_any_event_loop() -> Iterator[None]:
    """Suspend a notebook's event loop while the run has its own. On another thread, Ctrl-C would not reach it."""
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(outer)
        if outer is not None:
            asyncio.set_event_loop(outer)
