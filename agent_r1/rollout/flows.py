"""Choosing and building the flow for a task."""

import inspect
from pathlib import Path
from typing import Any

from agent_r1.config.recipe import read_yaml
from agent_r1.config.schema import AgentConfig
from agent_r1.errors import ConfigError
from agent_r1.flow.base import FLOWS, AgentFlowBase
from agent_r1.flow.env_loop import AgentEnvLoop
from agent_r1.registry import load_object
from agent_r1.trajectory import Task


class FlowFactory:
    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._declared = _read_declarations(config.agent_flow_config_path) if config.agent_flow_config_path else {}

    def name_for(self, task: Task) -> str:
        return task.metadata.get("agent_name") or self._config.default_agent_flow

    def build(self, task: Task) -> AgentFlowBase:
        name = self.name_for(task)
        args = dict(self._declared.get(name, {}))
        flow_class = load_object(args.pop("_target_")) if "_target_" in args else FLOWS.resolve(name)
        if name == self._config.default_agent_flow:
            args.update(self._config.flow_args)
        if not (inspect.isclass(flow_class) and issubclass(flow_class, AgentFlowBase)):
            raise ConfigError(f"The agent flow '{name}' must be a subclass of AgentFlowBase.")
        return flow_class(**args)

    def check(self, tasks: list[Task]) -> None:
        """Build each flow that the tasks name once, and its environment, to catch a typo before the model loads."""
        for name, task in {self.name_for(task): task for task in tasks}.items():
            try:
                flow = self.build(task)
                if isinstance(flow, AgentEnvLoop):
                    flow.make_env(**task.metadata)
            except TypeError as error:
                raise ConfigError(
                    f"Cannot build the agent flow '{name}' for task {task.id}: {error}. "
                    "Check actor_rollout_ref.rollout.agent.flow_args and the row's env_kwargs."
                ) from error


def _read_declarations(path: str) -> dict[str, dict[str, Any]]:
    entries = read_yaml(Path(path).expanduser())
    if not isinstance(entries, list) or not all(isinstance(entry, dict) and "name" in entry for entry in entries):
        raise ConfigError(f"{path} must be a list of flows, each with a name, a _target_ and the flow's arguments.")
    return {entry.pop("name"): entry for entry in entries}
