"""Choosing and building the flow for a task."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

from agent_r1.config.schema import EpisodeConfig
from agent_r1.config.yaml_files import read_yaml
from agent_r1.errors import ConfigError
from agent_r1.flow.base import FLOWS, AgentFlowBase
from agent_r1.flow.env_loop import AgentEnvLoop
from agent_r1.flow.functions import Rollout
from agent_r1.flow.workflow import Workflow, as_rollout
from agent_r1.registry import load_object
from agent_r1.trajectory import Task


class FlowFactory:
    def __init__(self, config: EpisodeConfig) -> None:
        self._config = config
        self._declared = _read_declarations(config.agent_flow_config_path) if config.agent_flow_config_path else {}

    def name_for(self, task: Task) -> str:
        return task.metadata.get("agent_name") or self._config.default_agent_flow

    def build(self, task: Task) -> AgentFlowBase | Rollout:
        name = self.name_for(task)
        args = dict(self._declared.get(name, {}))
        found = load_object(args.pop("_target_")) if "_target_" in args else FLOWS.resolve(name)
        if name == self._config.default_agent_flow:
            args.update(self._config.flow_args)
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
                    "Check actor_rollout_ref.rollout.agent.default_agent_flow, its flow_args and the row's env_kwargs."
                ) from error


def _read_declarations(path: str) -> dict[str, dict[str, Any]]:
    entries = read_yaml(Path(path).expanduser())
    if not isinstance(entries, list) or not all(isinstance(entry, dict) and "name" in entry for entry in entries):
        raise ConfigError(f"{path} must be a list of flows, each with a name, a _target_ and the flow's arguments.")
    return {entry.pop("name"): entry for entry in entries}
