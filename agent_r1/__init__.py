"""Reinforcement learning for LLM agents. The names here, and in agent_r1.algorithms, are the public interface."""

from agent_r1.chat.reply import read_reply
from agent_r1.config.load import load_config
from agent_r1.env.base import Action, AgentEnv, Observation, register_env
from agent_r1.env.tool_env import ToolEnv
from agent_r1.env.tools import BaseTool, ToolError, ToolResponse, register_tool
from agent_r1.errors import AgentR1Error
from agent_r1.flow.base import AgentFlowBase, AgentFlowOutput, AgentFlowStep, PromptTooLongError, register_flow
from agent_r1.flow.env_loop import AgentEnvLoop
from agent_r1.flow.evaluators import EvalOutput, Signal, evaluator
from agent_r1.flow.functions import AgentConfig, rollout
from agent_r1.flow.workflow import Judge, Tuner, Workflow, WorkflowOutput, WorkflowTask
from agent_r1.moved import keep_old_imports
from agent_r1.trainer import train
from agent_r1.trajectory import Episode, Step, Task, Termination, Trajectory

keep_old_imports()

__all__ = [
    "Action",
    "AgentConfig",
    "AgentEnv",
    "AgentEnvLoop",
    "AgentFlowBase",
    "AgentFlowOutput",
    "AgentFlowStep",
    "AgentR1Error",
    "BaseTool",
    "Episode",
    "EvalOutput",
    "Judge",
    "Observation",
    "PromptTooLongError",
    "Signal",
    "Step",
    "Task",
    "Termination",
    "ToolEnv",
    "ToolError",
    "ToolResponse",
    "Trajectory",
    "Tuner",
    "Workflow",
    "WorkflowOutput",
    "WorkflowTask",
    "evaluator",
    "load_config",
    "read_reply",
    "register_env",
    "register_flow",
    "register_tool",
    "rollout",
    "train",
]
