"""Checks of the agent's settings that need no torch."""

from collections.abc import Sequence

from agent_r1.config.schema import Config
from agent_r1.config.task_sources import by_source
from agent_r1.episodes.clients import role_endpoints
from agent_r1.episodes.flows import FlowFactory
from agent_r1.episodes.sandbox_checks import check_sandbox, imports_sandbox
from agent_r1.episodes.scoring import Scorer, Scorers
from agent_r1.errors import ConfigError
from agent_r1.registry import load_module
from agent_r1.trajectory import Task


def check_agent(config: Config) -> Scorers:
    """Check the agent's settings, and return the scorers built for that. A judge may load a model, so reuse them."""
    role_endpoints(config)
    scorers = {}
    for name, own in by_source(config).items():
        for module in [*config.imports, *own.imports]:
            load_module(module)
        scorers[name] = Scorer(own)
        if cannot_be_scored(own) and not own.runs_without_reward:
            where = f" for the task source '{name}'" if name else ""
            raise ConfigError(
                f"There is no reward{where}. Choose a recipe (recipe=countdown), or set custom_reward_function.path."
            )
    return scorers


def cannot_be_scored(config: Config) -> bool:
    """Whether nothing gives a reward: no evaluator, no reward function, and a flow that only sends the prompt."""
    agent = config.actor_rollout_ref.rollout.agent
    return agent.sends_only_the_prompt() and not (agent.evaluator or config.custom_reward_function.path)


def check_flows(config: Config, tasks: Sequence[Task]) -> None:
    for name, own in by_source(config).items():
        flows = FlowFactory(own.actor_rollout_ref.rollout.agent)
        if flows.check([task for task in tasks if task.source == name]) or imports_sandbox(own):
            check_sandbox(own)
