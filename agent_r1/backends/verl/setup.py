"""Opening the verl back end. verl is imported only then, as it is optional and slow to load."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from agent_r1.backends.protocols.backend import Backend
from agent_r1.backends.verl.checks import check_config, check_machine, check_model
from agent_r1.chat.format import ChatFormat
from agent_r1.config.schema import Config
from agent_r1.errors import Notify

if TYPE_CHECKING:
    from agent_r1.backends.verl.ranks import VerlLearners

__all__ = ["check_config", "check_machine", "opened"]


@contextmanager
def opened(config: Config, chat: ChatFormat, with_critic: bool, folder: Path, notify: Notify) -> Iterator[Backend]:
    from agent_r1.backends.vllm import server

    check_model(config, chat.context_length)
    unopened = _learners(config, chat, with_critic, folder, notify)
    if config.actor_rollout_ref.rollout.server:
        with server.opened(config, chat, folder, unopened) as backend:
            yield backend
    else:
        with unopened as learners:
            from agent_r1.backends.verl.replicas import Replicas

            sync = Replicas(learners, config, chat)
            yield Backend(sync.sampler, learners, sync)


@contextmanager
def _learners(
    config: Config, chat: ChatFormat, with_critic: bool, folder: Path, notify: Notify
) -> Iterator["VerlLearners"]:
    from agent_r1.backends.verl.cluster import connected
    from agent_r1.backends.verl.settings import verl_settings

    with connected(config):
        from agent_r1.backends.verl.ranks import VerlLearners

        yield VerlLearners(config, verl_settings(config, chat.context_length), chat, with_critic, folder, notify)
