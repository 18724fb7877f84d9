"""Choosing and building the flow for a task."""

import inspect
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from agent_r1.config.schema import EpisodeConfig
from agent_r1.config.yaml_files import read_yaml
from agent_r1.errors import ConfigError
from agent_r1.flow import command
from agent_r1.flow.base import FLOWS, AgentFlowBase, SingleStepAgentFlow
from agent_r1.flow.copies import copy_data, copy_settings
from agent_r1.flow.env_loop import AgentEnvLoop
from agent_r1.flow.environment import AgentEnv
from agent_r1.flow.functions import Rollout
from agent_r1.flow.tools import TOOLS
from agent_r1.flow.workflow import Workflow, as_rollout
from agent_r1.processes.sandbox.sandbox import Sandbox
from agent_r1.registry import load_object
from agent_r1.trajectory import Task


class FlowFactory:
    def __init__(self, config: EpisodeConfig) -> None:
        self._config = config
        self._flow_args = copy_settings(config.flow_args)
        self._declared = _read_declarations(config.agent_flow_config_path) if config.agent_flow_config_path else {}

    def name_for(self, task: Task) -> str:
        default = self._config.default_agent_flow
        name = task.metadata.get("agent_name") or default
        # A row of verl's names no tools, so it gets those of the run's own flow.
        return (
            default
            if name == "tool_agent" and name in self._of_verl and not self._config.sends_only_the_prompt()
            else name
        )

    @cached_property
    def _of_verl(self) -> dict[str, type[AgentFlowBase]]:
        """The flows behind verl's agent names. They are not registered, so users may take these names."""
        flows: dict[str, type[AgentFlowBase]] = {"single_turn_agent": SingleStepAgentFlow, "tool_agent": _ToolAgent}
        taken = {*FLOWS.names(), *(name for name, entry in self._declared.items() if "_target_" in entry)}
        return {name: flow for name, flow in flows.items() if name not in taken}

    def _find(self, name: str) -> Any:
        return self._of_verl.get(name) or FLOWS.resolve(name)

    def build(self, task: Task) -> AgentFlowBase | Rollout:
        name = self.name_for(task)
        args = copy_settings(self._declared.get(name, {}))
        found = load_object(args.pop("_target_")) if "_target_" in args else self._find(name)
        if name == self._config.default_agent_flow or found is _ToolAgent:
            args.update(copy_settings(self._flow_args))
        if inspect.isclass(found) and issubclass(found, AgentFlowBase):
            return found(**args)
        if inspect.isclass(found) and issubclass(found, Workflow):
            return as_rollout(found(**args), has_judge=self._config.evaluator is not None)
        if isinstance(found, Rollout) or inspect.isfunction(found):
            flow = found if isinstance(found, Rollout) else Rollout(found)
            inspect.signature(flow.function).bind("task", "config", **args)
            return Rollout(partial(flow.function, **args), flow.name)
        raise ConfigError(
            f"The agent flow '{name}' must be a subclass of AgentFlowBase or Workflow, or a @rollout function."
        )

    def check(self, tasks: list[Task]) -> bool:
        """Build each flow and environment that the tasks name once, to catch a typo before the model loads.

        Returns whether any of them has a sandbox.
        """
        has_sandbox = False
        kinds = {(self.name_for(task), str((task.get("env_kwargs") or {}).get("env_type"))): task for task in tasks}
        for (name, _), task in kinds.items():
            try:
                flow = self.build(task)
                if isinstance(flow, AgentEnvLoop):
                    env = flow.make_env(**copy_data(task.metadata))
                    has_sandbox |= isinstance(getattr(env, "sandbox", None), Sandbox)
                elif isinstance(flow, Rollout):
                    has_sandbox |= command.check_sandboxed(flow)
            except SystemExit as error:
                raise ConfigError(f"Building the agent flow '{name}' raised {error!r}. Remove that exit.") from error
            except TypeError as error:
                raise ConfigError(
                    f"Cannot build the agent flow '{name}' for task {task.id}: {error}. "
                    "Check actor_rollout_ref.rollout.agent.default_agent_flow, its flow_args and the row's env_kwargs."
                ) from error
        return has_sandbox


class _ToolAgent(AgentEnvLoop):
    """verl's `tool_agent`: a tool loop that by default offers every registered tool."""

    def __init__(self, env_type: str = "tool", **args: Any) -> None:
        super().__init__(env_type, **{"tools": TOOLS.names(), **args})

    def make_env(self, **row: Any) -> AgentEnv:
        env = super().make_env(**row)
        if not env.tool_schemas:
            raise ConfigError("tool_agent has no tools. List the file that registers them under `imports`.")
        return env


def _read_declarations(path: str) -> dict[str, dict[str, Any]]:
    entries = read_yaml(Path(path).expanduser())
    if not isinstance(entries, list) or not all(isinstance(entry, dict) and "name" in entry for entry in entries):
        raise ConfigError(f"{path} must be a list of flows, each with a name, a _target_ and the flow's arguments.")
    return {entry.pop("name"): entry for entry in entries}
