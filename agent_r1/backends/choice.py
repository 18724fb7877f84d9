"""Checking and opening the back end that a config names."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from agent_r1.backends.tinker import service_checks as tinker
from agent_r1.backends.verl import cluster_checks as verl
from agent_r1.chat.format import ChatFormat
from agent_r1.config.keys import ignored_keys
from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, Notify
from agent_r1.model.learner import Backend


def check_config(config: Config, notify: Notify) -> None:
    """What holds on any machine."""
    if config.backend == "verl":
        verl.check_config(config, notify)
    elif config.backend == "tinker":
        tinker.check_config(config, notify)
    elif config.trainer.n_gpus_per_node > 1 or config.trainer.nnodes > 1:
        raise ConfigError(
            "The local back end uses one device. For several GPUs use profile=cluster, or rehearse that on a CPU with "
            "backend=verl. Otherwise set trainer.n_gpus_per_node=1 and trainer.nnodes=1."
        )
    if ignored := ignored_keys(config):
        notify(f"The {config.backend} back end ignores: {', '.join(ignored)}.")


def check_machine(config: Config, notify: Notify) -> None:
    if config.backend == "verl":
        verl.check_machine(config, notify)
    elif config.backend == "tinker":
        tinker.check_machine()
    elif config.trainer.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError("This run asks for a GPU, but torch finds none. Use profile=cpu, or install a CUDA torch.")


@contextmanager
def opened(config: Config, chat: ChatFormat, with_critic: bool, run_folder: Path, notify: Notify) -> Iterator[Backend]:
    if config.backend == "verl":
        from agent_r1.backends.verl.cluster import connected

        verl.check_model(config, chat.context_length)
        with connected(config):
            from agent_r1.backends.verl.backend import VerlBackend

            yield VerlBackend(config, chat, with_critic, run_folder)
    elif config.backend == "tinker":
        from agent_r1.backends.tinker.backend import TinkerBackend
        from agent_r1.backends.tinker.service import session

        with session(config, chat.context_length, notify) as service:
            yield TinkerBackend(service, config, chat, notify)
    else:
        from agent_r1.backends.local.backend import LocalBackend

        with closing(LocalBackend(config, chat, with_critic, notify)) as backend:
            yield backend
