"""Checking and opening the local back end."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from agent_r1.backends.protocols.backend import Backend
from agent_r1.chat.format import ChatFormat
from agent_r1.config.gpus import why_torch_sees_no_gpu
from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, Notify

if TYPE_CHECKING:
    from agent_r1.backends.local.learners import LocalLearners


def check_config(config: Config, notify: Notify) -> None:
    if config.trainer.n_gpus_per_node > 1 or config.trainer.nnodes > 1:
        raise ConfigError(
            "The local back end uses one device. For several GPUs use profile=cluster, or test that on a CPU with "
            "backend=verl. Otherwise set trainer.n_gpus_per_node=1 and trainer.nnodes=1."
        )


def check_machine(config: Config, notify: Notify) -> None:
    if config.trainer.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError(
            f"This run asks for a GPU, but torch finds none. {why_torch_sees_no_gpu() or 'Use profile=cpu.'}"
        )


@contextmanager
def opened(config: Config, chat: ChatFormat, with_critic: bool, folder: Path, notify: Notify) -> Iterator[Backend]:
    from agent_r1.backends.local.sampling import SharedWeights
    from agent_r1.backends.vllm import server

    unopened = _learners(config, chat, with_critic, notify)
    if config.actor_rollout_ref.rollout.server:
        with server.opened(config, chat, folder, unopened) as backend:
            yield backend
    else:
        with unopened as learners:
            sync = SharedWeights(learners, config, chat)
            yield Backend(sync.sampler, learners, sync, sync.state)


@contextmanager
def _learners(config: Config, chat: ChatFormat, with_critic: bool, notify: Notify) -> Iterator["LocalLearners"]:
    from agent_r1.backends.local.learners import LocalLearners

    with closing(LocalLearners(config, chat, with_critic, notify)) as learners:
        yield learners
