"""Checks of the agent's settings that need neither tasks nor torch."""

from agent_r1.config.schema import Config
from agent_r1.episodes.clients import role_endpoints
from agent_r1.episodes.flows import ONE_STEP_FLOWS
from agent_r1.errors import ConfigError
from agent_r1.flow.evaluators import load_evaluator
from agent_r1.flow.reward import RewardFunction
from agent_r1.registry import load_module


def check_agent(config: Config) -> None:
    for module in config.imports:
        load_module(module)
    RewardFunction.from_config(config.custom_reward_function)
    role_endpoints(config)
    agent = config.actor_rollout_ref.rollout.agent
    has_reward = load_evaluator(config) or config.custom_reward_function.path
    if agent.default_agent_flow in ONE_STEP_FLOWS and not has_reward and not config.plays_without_reward:
        raise ConfigError("There is no reward. Choose a recipe (recipe=countdown), or set custom_reward_function.path.")
