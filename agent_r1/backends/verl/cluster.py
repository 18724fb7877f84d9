"""Starting Ray on this machine, or joining a cluster, and waiting for its workers."""

import logging
import os
import secrets
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rich.text import Text

from agent_r1.backends.verl import head
from agent_r1.backends.verl.settings import takes_gpu_slots
from agent_r1.backends.vllm import settings as vllm
from agent_r1.config.schema import Config
from agent_r1.errors import AgentR1Error, ConfigError, RunError
from agent_r1.processes.signals import handlers_restored
from agent_r1.processes.workers.nodes import nodes_offered

NO_TELEMETRY = vllm.NO_TELEMETRY | {"RAY_USAGE_STATS_ENABLED": "0"}
LOOPBACK = vllm.LOOPBACK | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
VERLS_DEFAULTS = {"VERL_LOGGING_LEVEL": "WARN", "NCCL_DEBUG": "WARN", "VLLM_DISABLE_COMPILE_CACHE": "1"}
"""The environment variables that verl's own launcher sets."""
CPU_PLATFORM = {"VERL_PLATFORM": "cpu", "VERL_USE_EXTERNAL_MODULES": "agent_r1.backends.verl.cpu_platform"}
TOKEN = secrets.token_hex(32)
"""The auth token of a Ray that the run starts.

Ray would otherwise keep one in a home that its workers do not have. It is read only once, so a process has one.
"""
ENGINE_VENDOR = "agent_r1"
SOCKET_OFFSET = "VERL_ZMQ_BASE_TRAINER_RANK"
SECONDS_FOR_OTHER_FAILURES = 3
DRIVER_OPTIONS = (
    *("runtime_env", "namespace", "job_config", "ignore_reinit_error", "log_to_driver"),
    *("configure_logging", "logging_level", "logging_format", "logging_config"),
)
"""The options of `ray.init` that concern the calling process. The others describe the node that it starts."""


def verl_environment(config: Config) -> dict[str, str]:
    """What every process must have in its environment before it imports verl."""
    platform = CPU_PLATFORM if config.trainer.device == "cpu" else {}
    defaults = {name: os.environ.get(name, value) for name, value in VERLS_DEFAULTS.items()}
    ours = {"VERL_ENGINE_VENDOR": ENGINE_VENDOR, SOCKET_OFFSET: str(secrets.randbelow(10**9))}
    return defaults | NO_TELEMETRY | platform | vllm.platform_variables(config) | ours


@contextmanager
def connected(config: Config) -> Iterator[None]:
    """Start or join Ray for the length of the block. Ray and verl read the environment on import, so they load here."""
    address = config.trainer.cluster_address
    shared = verl_environment(config) | ({} if address else LOOPBACK)
    with ExitStack() as stack:
        stack.enter_context(_environment(shared | ({} if address else {"RAY_AUTH_TOKEN": TOKEN})))
        import ray

        if ray.is_initialized():
            raise RunError("This process is already connected to Ray. Call ray.shutdown() before train().")
        options = config.verl.get("ray_kwargs", {}).get("ray_init", {})
        if address:
            stack.callback(_disconnect)
            _join(config, address, shared, options)
        else:
            _start(config, shared, options, stack)
        stack.enter_context(nodes_offered())
        # verl warns of each of its other engines that is not installed.
        with warnings.catch_warnings(action="ignore"):
            import verl.workers.engine  # noqa: F401
        yield


def _connect(variables: Mapping[str, str], options: Mapping[str, Any]) -> None:
    import ray

    runtime = dict(options.get("runtime_env") or {})
    runtime["env_vars"] = {**variables, **{name: str(value) for name, value in runtime.get("env_vars", {}).items()}}
    with handlers_restored():
        ray.init(**{"log_to_driver": False, "logging_level": logging.ERROR, **options, "runtime_env": runtime})


def _disconnect() -> None:
    import ray

    with handlers_restored():
        ray.shutdown()


def _start(config: Config, shared: dict[str, str], options: Mapping[str, Any], stack: ExitStack) -> None:
    from ray._private import ray_constants

    # A Ray that the program imported earlier has not read LOOPBACK, and would put this machine's address for 127.0.0.1.
    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False
    ranks, on_cpu = config.trainer.ranks, config.trainer.device == "cpu"
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agent_r1-")))
    for_workers = shared | {
        **vllm.with_own_programs(),
        "HOME": str(Path.home()),
        # Through a file: torch's TCP rendezvous would listen on every interface.
        "DIST_INIT_METHOD": (scratch / "rendezvous").as_uri(),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // ranks))),
    }
    # Without this file in its home, Ray asks cloud metadata addresses where it runs, even with usage stats off.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    user_packages = {"PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local"))}
    node = {
        "address": "local",
        # Slots for scheduling, not cores: one for each rank, and one from which the other actors start.
        "num_cpus": ranks + 1,
        # The first GPUs only, since a server that the run starts takes the last.
        "num_gpus": ranks * takes_gpu_slots(config),
        "object_store_memory": 2**29 if on_cpu else None,
        "include_dashboard": False,
        "_node_ip_address": "127.0.0.1",
        **{name: value for name, value in options.items() if name not in DRIVER_OPTIONS},
    }
    driver = {name: value for name, value in options.items() if name in DRIVER_OPTIONS}
    # At Ray's own niceness of 15, any other job on the machine would starve the workers.
    niceness = {"RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0")}  # noqa: SIM112
    with _environment({"HOME": str(scratch)} | user_packages | niceness):
        address = stack.enter_context(head.started(node))
        stack.callback(_disconnect)
        _connect(for_workers, {**driver, "address": address, "_node_ip_address": node["_node_ip_address"]})


def _join(config: Config, address: str, shared: dict[str, str], options: Mapping[str, Any]) -> None:
    import ray

    try:
        _connect(shared, {"address": address, **options})
    except (ConnectionError, ValueError) as error:
        raise ConfigError(f"Cannot join a Ray cluster at {address}: {error} Check it with `ray status`.") from error
    kind, per_node = "GPU" if takes_gpu_slots(config) else "CPU", config.trainer.n_gpus_per_node
    free = list(ray._private.state.available_resources_per_node().values())
    # Ray would wait for the missing resources for ever.
    if sum(node.get(kind, 0) >= per_node and node.get("CPU", 0) > per_node for node in free) < config.trainer.nnodes:
        offer = "; ".join(f"{node.get('GPU', 0):g} GPUs and {node.get('CPU', 0):g} CPUs" for node in free)
        raise ConfigError(
            f"This run needs {config.trainer.nnodes} nodes, each with {per_node} free {kind}s and at least "
            f"{per_node + 1} CPUs. The nodes at {address} have: {offer}. Lower trainer.nnodes or "
            "trainer.n_gpus_per_node, or add nodes."
        )


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def gather(references: Sequence[Any]) -> list[Any]:
    """`ray.get` that raises at the first failure, since the other ranks may wait for the failed one for ever."""
    import ray

    pending = list(references)
    while pending:
        (ready,), pending = ray.wait(pending)
        try:
            ray.get(ready)
        except ray.exceptions.RayTaskError:
            # A rank that loses its peer can say so before Ray has noticed the death.
            for other in ray.wait(pending, num_returns=len(pending), timeout=SECONDS_FOR_OTHER_FAILURES)[0]:
                try:
                    ray.get(other)
                except ray.exceptions.RayTaskError:
                    continue
            raise
    return ray.get(list(references))


@contextmanager
def failures_explained(doing: str) -> Iterator[None]:
    import ray

    try:
        yield
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), AgentR1Error):
            raise cause from None
        logs = ray._private.worker.global_worker.node.get_logs_dir_path()
        raise RunError(
            f"A worker {'failed' if isinstance(error, ray.exceptions.RayTaskError) else 'died'} while {doing}:\n"
            f"{Text.from_ansi(str(error)).plain.strip()}\nThe workers' logs are in {logs} on each node. "
            "Fix the cause, and run the same command again to resume from the last checkpoint."
        ) from None
