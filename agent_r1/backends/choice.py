"""Checking and opening the sampler, learners and weight sync that a config names."""

from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from agent_r1.backends.protocols.backend import Backend
from agent_r1.backends.vllm import server_checks
from agent_r1.backends.vllm.settings import check_sampling
from agent_r1.chat.format import ChatFormat
from agent_r1.config.keys import ignored_keys
from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, Notify


class Setup(Protocol):
    """The interface of a back end's setup module, which its entry in config/integrations.py names."""

    def check_config(self, config: Config, notify: Notify) -> None:
        """Check the settings, as far as that does not depend on the machine."""

    def check_machine(self, config: Config, notify: Notify) -> None: ...

    def opened(
        self, config: Config, chat: ChatFormat, with_critic: bool, folder: Path, notify: Notify
    ) -> AbstractContextManager[Backend]: ...


def _setup(config: Config) -> Setup:
    return cast(Setup, import_module(config.backend_spec.module))


def check_config(config: Config, notify: Notify) -> None:
    if config.actor_rollout_ref.rollout.server:
        if service := config.backend_spec.service:
            raise ConfigError(f"{service} has samplers of its own. Remove actor_rollout_ref.rollout.server.")
        check_sampling(config)
    _setup(config).check_config(config, notify)
    if ignored := ignored_keys(config):
        notify(f"The {config.backend} back end ignores: {', '.join(ignored)}.")


def check_machine(config: Config, notify: Notify) -> None:
    _setup(config).check_machine(config, notify)
    server_checks.check_machine(config, notify)


def opened(
    config: Config, chat: ChatFormat, with_critic: bool, folder: Path, notify: Notify
) -> AbstractContextManager[Backend]:
    return _setup(config).opened(config, chat, with_critic, folder, notify)
