"""Opening the Tinker back end. Its SDK is imported only then, as it is optional."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agent_r1.backends.protocols.backend import Backend
from agent_r1.backends.tinker.checks import check_config, check_machine
from agent_r1.chat.format import ChatFormat
from agent_r1.config.schema import Config
from agent_r1.errors import Notify

__all__ = ["check_config", "check_machine", "opened"]


@contextmanager
def opened(config: Config, chat: ChatFormat, with_critic: bool, folder: Path, notify: Notify) -> Iterator[Backend]:
    from agent_r1.backends.tinker.backend import Snapshots, TinkerLearners
    from agent_r1.backends.tinker.sampler import TinkerSampler
    from agent_r1.backends.tinker.service import session

    with session(config, chat.context_length, notify) as service:
        sampler, learners = TinkerSampler(service, chat), TinkerLearners(service, config, chat, notify)
        yield Backend(sampler, learners, Snapshots(service, learners.policy, sampler))
