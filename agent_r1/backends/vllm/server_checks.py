"""Checks of a vLLM server before it is used."""

from collections.abc import Collection
from typing import Any

import torch
from packaging.specifiers import SpecifierSet

from agent_r1.backends import versions
from agent_r1.backends.vllm.settings import ROLLOUT, VERSIONS, exact_logprob_modes
from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, Notify, install_advice

OLDEST = ">=0.24"
CPU_INSTALL_ADVICE = "Start the run with its example script, which installs it, or see docs/cluster.md."


def check_machine(config: Config, notify: Notify) -> None:
    rollout, on_cpu = config.actor_rollout_ref.rollout, config.trainer.device == "cpu"
    if rollout.server != "start":
        return
    needed = VERSIONS if on_cpu else {"vllm": OLDEST}
    versions.require(needed, f"{ROLLOUT}.server=start", CPU_INSTALL_ADVICE if on_cpu else install_advice("vllm"))
    if not SpecifierSet(VERSIONS["vllm"]).contains(found_version := str(versions.installed("vllm")), prereleases=True):
        notify(f"This is vLLM {found_version}, and vllm{VERSIONS['vllm']} is what has been tested.")
    if not on_cpu and rollout.tensor_model_parallel_size > (found := torch.cuda.device_count()):
        raise ConfigError(f"torch finds {found} GPUs. Lower {ROLLOUT}.tensor_model_parallel_size.")


def check_server(settings: dict[str, Any], config: Config, longest: int) -> None:
    """Refuse a server whose options do not suit the run. `settings` is the VllmConfig that it reports."""
    rank, modes = config.actor_rollout_ref.model.lora_rank, exact_logprob_modes(config.actor_rollout_ref.rollout)
    model, lora = settings["model_config"], settings["lora_config"]
    needs = {
        f"with --logprobs-mode {modes[0]}": model["logprobs_mode"] not in modes,
        f"with --max-model-len {longest} or more": model["max_model_len"] < longest,
        f"with --enable-lora and a --max-lora-rank of {rank} or more": rank > (lora["max_lora_rank"] if lora else 0),
        "without --enable-lora, under which vLLM cannot reload full weights": lora and not rank,
    }
    if unmet := [need for need, is_unmet in needs.items() if is_unmet]:
        raise ConfigError(f"The vLLM server does not suit this run. Start it {', and '.join(unmet)}.")


def check_routes(offered: Collection[str], config: Config) -> None:
    """Refuse a server that lacks a route that the run calls. Its version does not matter otherwise."""
    rollout, has_lora = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model.lora_rank
    routes = (
        ["v1/load_lora_adapter", "v1/unload_lora_adapter"] if has_lora else ["collective_rpc", "reset_prefix_cache"]
    )
    routes += ["inference/v1/generate", *(["sleep", "wake_up"] if rollout.server == "start" else [])]
    if missing := [f"/{route}" for route in routes if f"/{route}" not in offered]:
        raise ConfigError(
            f"The vLLM server has no route {', '.join(missing)}. Start it as docs/cluster.md shows, with "
            f"vllm{VERSIONS['vllm']} if a later one lacks them."
        )
