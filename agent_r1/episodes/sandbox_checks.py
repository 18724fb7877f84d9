"""Checks, before a model loads, of a run whose code uses the sandbox."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from agent_r1.config.schema import Config
from agent_r1.errors import ConfigError, SandboxError
from agent_r1.flow.code_tests import run_tests
from agent_r1.processes.sandbox.bubblewrap import visible_paths
from agent_r1.processes.sandbox.sandbox import Sandbox, require_sandbox
from agent_r1.registry import load_module, module_of


def imports_sandbox(config: Config) -> bool:
    """Whether a module that the settings name has imported `Sandbox` or `run_tests` by name, and not with a `*`."""
    everything = set(load_module("agent_r1").__all__)
    return any(
        any(value is Sandbox or value is run_tests for value in vars(module).values())
        and not vars(module).keys() >= everything
        for module in _modules(config)
    )


def _modules(config: Config) -> Iterator[ModuleType]:
    agent = config.actor_rollout_ref.rollout.agent
    yield from map(load_module, filter(None, [*config.imports, config.custom_reward_function.path]))
    for reference in (agent.default_agent_flow, agent.evaluator, agent.flow_args.get("env_type")):
        if isinstance(reference, str) and ":" in reference:
            with suppress(ConfigError):
                yield module_of(reference)


def check_sandbox(config: Config) -> None:
    """Require a sandbox that works, and that shows code neither the tasks nor the run."""
    require_sandbox()
    given = config.actor_rollout_ref.rollout.agent.flow_args.get("sandbox")
    shown = [*visible_paths(), *(Sandbox(**given).read_only if isinstance(given, dict) else ())]
    files = config.task_reader.dataset_file
    own = [*config.data.train_files, *config.data.val_files, *files.training.file_path, *files.validation.file_path]
    for path in (Path(each).expanduser().resolve() for each in (*own, config.trainer.default_local_dir or "runs")):
        if folder := next((each for each in shown if path.is_relative_to(Path(each).resolve())), None):
            raise SandboxError(f"Code in the sandbox can read {folder}, and so {path}. Move that elsewhere.")
