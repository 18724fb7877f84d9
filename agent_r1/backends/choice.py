"""Checking and opening the sampler, learners and weight sync that a config names."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from agent_r1.backends.protocols.backend import Backend
from agent_r1.backends.tinker import service_checks as tinker
from agent_r1.backends.verl import cluster_checks as verl
from agent_r1.backends.vllm import server_checks
from agent_r1.backends.vllm.settings import check_sampling
from agent_r1.chat.format import ChatFormat
from agent_r1.config.keys import ignored_keys
from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, Notify

if TYPE_CHECKING:
    from agent_r1.backends.local.learners import LocalLearners
    from agent_r1.backends.verl.ranks import VerlLearners

Opener = Callable[[Config, ChatFormat, bool, Path, Notify], AbstractContextManager[Backend]]


@dataclass(frozen=True)
class Setup:
    check_config: Callable[[Config, Notify], None]
    check_machine: Callable[[Config, Notify], None]
    open: Opener
    """Its libraries are imported only in here, as they are optional and slow to load."""


def check_config(config: Config, notify: Notify) -> None:
    """What holds on any machine."""
    if config.actor_rollout_ref.rollout.server:
        if config.backend == "tinker":
            raise ConfigError("Tinker has samplers of its own. Remove actor_rollout_ref.rollout.server.")
        check_sampling(config)
    SETUPS[config.backend].check_config(config, notify)
    if ignored := ignored_keys(config):
        notify(f"The {config.backend} back end ignores: {', '.join(ignored)}.")


def check_machine(config: Config, notify: Notify) -> None:
    SETUPS[config.backend].check_machine(config, notify)
    server_checks.check_machine(config)


def opened(
    config: Config, chat: ChatFormat, with_critic: bool, run_folder: Path, notify: Notify
) -> AbstractContextManager[Backend]:
    return SETUPS[config.backend].open(config, chat, with_critic, run_folder, notify)


def _check_local_config(config: Config, notify: Notify) -> None:
    if config.trainer.n_gpus_per_node > 1 or config.trainer.nnodes > 1:
        raise ConfigError(
            "The local back end uses one device. For several GPUs use profile=cluster, or rehearse that on a CPU with "
            "backend=verl. Otherwise set trainer.n_gpus_per_node=1 and trainer.nnodes=1."
        )


def _check_local_machine(config: Config, notify: Notify) -> None:
    if config.trainer.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("This run asks for a GPU, but torch finds none. Use profile=cpu, or install a CUDA torch.")


@contextmanager
def _open_local(config: Config, chat: ChatFormat, with_critic: bool, folder: Path, notify: Notify) -> Iterator[Backend]:
    from agent_r1.backends.local.sampling import SharedWeights
    from agent_r1.backends.vllm import server

    unopened = _local_learners(config, chat, with_critic, notify)
    if config.actor_rollout_ref.rollout.server:
        with server.opened(config, chat, folder, unopened) as backend:
            yield backend
    else:
        with unopened as learners:
            sync = SharedWeights(learners, config, chat)
            yield Backend(sync.sampler, learners, sync)


@contextmanager
def _local_learners(config: Config, chat: ChatFormat, with_critic: bool, notify: Notify) -> Iterator["LocalLearners"]:
    from agent_r1.backends.local.learners import LocalLearners

    with closing(LocalLearners(config, chat, with_critic, notify)) as learners:
        yield learners


@contextmanager
def _open_verl(config: Config, chat: ChatFormat, with_critic: bool, folder: Path, notify: Notify) -> Iterator[Backend]:
    from agent_r1.backends.vllm import server

    verl.check_model(config, chat.context_length)
    unopened = _verl_learners(config, chat, with_critic, folder, notify)
    if config.actor_rollout_ref.rollout.server:
        with server.opened(config, chat, folder, unopened) as backend:
            yield backend
    else:
        with unopened as learners:
            from agent_r1.backends.verl.replicas import Replicas

            sync = Replicas(learners.verl_settings, learners.ranks, chat, config.actor_rollout_ref.rollout.timeout)
            yield Backend(sync.sampler, learners, sync)


@contextmanager
def _verl_learners(
    config: Config, chat: ChatFormat, with_critic: bool, folder: Path, notify: Notify
) -> Iterator["VerlLearners"]:
    from agent_r1.backends.verl.cluster import connected
    from agent_r1.backends.verl.settings import verl_settings

    with connected(config):
        from agent_r1.backends.verl.ranks import VerlLearners

        yield VerlLearners(config, verl_settings(config, chat.context_length), chat, with_critic, folder, notify)


@contextmanager
def _open_tinker(
    config: Config, chat: ChatFormat, with_critic: bool, folder: Path, notify: Notify
) -> Iterator[Backend]:
    from agent_r1.backends.tinker.backend import Snapshots, TinkerLearners
    from agent_r1.backends.tinker.sampler import TinkerSampler
    from agent_r1.backends.tinker.service import session

    with session(config, chat.context_length, notify) as service:
        sampler, learners = TinkerSampler(service, chat), TinkerLearners(service, config, chat, notify)
        yield Backend(sampler, learners, Snapshots(service, learners.policy, sampler))


SETUPS = {
    "local": Setup(_check_local_config, _check_local_machine, _open_local),
    "verl": Setup(verl.check_config, verl.check_machine, _open_verl),
    "tinker": Setup(tinker.check_config, tinker.check_machine, _open_tinker),
}
