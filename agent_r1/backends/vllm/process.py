"""Starting and stopping `vllm serve` on loopback."""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from agent_r1.backends.vllm import settings
from agent_r1.config.pretrained import absolute_path
from agent_r1.config.schema import Config
from agent_r1.errors import RunError
from agent_r1.processes.supervisor import start

HOST = "127.0.0.1"
ROUTES_FOR_TRAINING = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
START_SECONDS = 1800
STOP_SECONDS = 10
LOG_LINES_SHOWN = 12


class ServerProcess:
    def __init__(self, config: Config, longest: int, log: Path) -> None:
        self._log = log
        with socket.create_server((HOST, 0)) as free:
            self._port = free.getsockname()[1]
        self.url = f"http://{HOST}:{self._port}"
        command = [sys.executable, "-P", "-u", "-m", "vllm.entrypoints.cli.main", *_arguments(config, longest)]
        with log.open("wb") as output:
            self._process = start(
                [*command, "--host", HOST, "--port", str(self._port)],
                env=os.environ | _variables(config),
                stdout=output,
                stderr=output,
                grace=STOP_SECONDS,
            )

    def wait_until_listening(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            self.check_alive()
            with suppress(OSError), socket.create_connection((HOST, self._port)):
                return
            time.sleep(0.2)
        raise RunError(f"vLLM did not start within {START_SECONDS} s. See {self._log}.")

    def check_alive(self) -> None:
        if (status := self._process.poll()) is not None:
            lines = self._log.read_text(encoding="utf-8", errors="replace").splitlines()
            # The cause is in an engine's traceback, long before the server's own last words.
            said = [line for line in lines if "Error: " in line or "error: " in line] or lines
            shown = "\n".join(list(dict.fromkeys(said))[-LOG_LINES_SHOWN:])
            raise RunError(f"The vLLM server ended with status {status}. From {self._log}:\n{shown}")

    def stop(self) -> None:
        self._process.end()
        self._process.wait()


@contextmanager
def started(config: Config, longest: int, log: Path) -> Iterator[ServerProcess]:
    server = ServerProcess(config, longest, log)
    try:
        yield server
    finally:
        server.stop()


def _arguments(config: Config, longest: int) -> list[str]:
    model, rollout = config.actor_rollout_ref.model, config.actor_rollout_ref.rollout
    options = {
        "dtype": rollout.dtype or model.dtype,
        "max-model-len": longest,
        "logprobs-mode": settings.exact_logprob_modes(rollout)[0],
        "tensor-parallel-size": rollout.tensor_model_parallel_size,
        "gpu-memory-utilization": rollout.gpu_memory_utilization,
        "seed": config.trainer.seed,
        **{name.replace("_", "-"): value for name, value in settings.WITHOUT_A_COMPILER.items()},
    }
    flags = ["--enable-sleep-mode", "--enable-prefix-caching", "--disable-uvicorn-access-log"]
    if model.trust_remote_code:
        flags.append("--trust-remote-code")
    if model.lora_rank:
        options["max-lora-rank"] = min(rank for rank in settings.LORA_RANKS if rank >= model.lora_rank)
        flags.append("--enable-lora")
    valued = (f"--{name}={value}" for name, value in options.items())
    return ["serve", absolute_path(model.path), *valued, *flags, *rollout.server_args]


def _variables(config: Config) -> dict[str, str]:
    variables = ROUTES_FOR_TRAINING | settings.NO_TELEMETRY | settings.LOOPBACK | settings.platform_variables(config)
    variables |= settings.with_own_programs()
    if config.trainer.device == "cuda":
        # The last GPUs, since the learners take the first.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
        width = config.actor_rollout_ref.rollout.tensor_model_parallel_size
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[-width:])
    return variables
