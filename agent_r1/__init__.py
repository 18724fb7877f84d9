"""Reinforcement learning for LLM agents. docs/api.md lists the public interface, most of which is here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agent_r1.chat.reply import read_reply
    from agent_r1.config.load import load_config
    from agent_r1.data.task_choice import TaskChoice, TaskOutcome
    from agent_r1.errors import AgentR1Error
    from agent_r1.flow.base import (
        AgentFlowBase,
        AgentFlowOutput,
        AgentFlowStep,
        PromptTooLongError,
        SingleStepAgentFlow,
        register_flow,
    )
    from agent_r1.flow.code_tests import Verdict, last_code_block, run_tests
    from agent_r1.flow.command_env import CommandEnv
    from agent_r1.flow.env_loop import AgentEnvLoop
    from agent_r1.flow.environment import Action, AgentEnv, Observation, Transition, register_env
    from agent_r1.flow.evaluators import EvalOutput, Signal, evaluator
    from agent_r1.flow.functions import AgentConfig, rollout
    from agent_r1.flow.tool_env import ToolEnv
    from agent_r1.flow.tools import BaseTool, ToolError, ToolResponse, ToolResult, register_tool
    from agent_r1.flow.workflow import Judge, Tuner, Workflow, WorkflowOutput, WorkflowTask
    from agent_r1.processes.sandbox.sandbox import Sandbox, SandboxResult
    from agent_r1.runs.comparison import Comparison, compare
    from agent_r1.trainer import train
    from agent_r1.trajectory import Episode, Message, Step, Task, Termination, Trajectory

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
    "CommandEnv",
    "Comparison",
    "Episode",
    "EvalOutput",
    "Judge",
    "Message",
    "Observation",
    "PromptTooLongError",
    "Sandbox",
    "SandboxResult",
    "Signal",
    "SingleStepAgentFlow",
    "Step",
    "Task",
    "TaskChoice",
    "TaskOutcome",
    "Termination",
    "ToolEnv",
    "ToolError",
    "ToolResponse",
    "ToolResult",
    "Trajectory",
    "Transition",
    "Tuner",
    "Verdict",
    "Workflow",
    "WorkflowOutput",
    "WorkflowTask",
    "compare",
    "evaluator",
    "last_code_block",
    "load_config",
    "read_reply",
    "register_env",
    "register_flow",
    "register_tool",
    "rollout",
    "run_tests",
    "train",
]
_MODULES = {
    "chat.reply": "read_reply",
    "config.load": "load_config",
    "flow.environment": "Action AgentEnv Observation Transition register_env",
    "flow.command_env": "CommandEnv",
    "flow.tool_env": "ToolEnv",
    "flow.tools": "BaseTool ToolError ToolResponse ToolResult register_tool",
    "errors": "AgentR1Error",
    "flow.base": "AgentFlowBase AgentFlowOutput AgentFlowStep PromptTooLongError SingleStepAgentFlow register_flow",
    "flow.env_loop": "AgentEnvLoop",
    "flow.evaluators": "EvalOutput Signal evaluator",
    "flow.functions": "AgentConfig rollout",
    "flow.workflow": "Judge Tuner Workflow WorkflowOutput WorkflowTask",
    "flow.code_tests": "Verdict last_code_block run_tests",
    "processes.sandbox.sandbox": "Sandbox SandboxResult",
    "data.task_choice": "TaskChoice TaskOutcome",
    "runs.comparison": "Comparison compare",
    "trainer": "train",
    "trajectory": "Episode Message Step Task Termination Trajectory",
}


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used, so that the command line and child processes start at once."""
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
