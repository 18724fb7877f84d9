"""The parts of an open run, as launch.py hands them to the loop."""

import asyncio
from dataclasses import dataclass, field

from agent_r1.backends.protocols.backend import Backend
from agent_r1.backends.protocols.learner import Learner
from agent_r1.chat.format import ChatFormat
from agent_r1.config.schema import Config
from agent_r1.data.order import TaskOrder
from agent_r1.episodes.scoring import Scorers
from agent_r1.runs.folder import RunFolder
from agent_r1.runs.terminal import Terminal
from agent_r1.trainer.stopping import StopRequest
from agent_r1.trajectory import Task


@dataclass(frozen=True, kw_only=True)
class Run:
    config: Config
    backend: Backend
    teacher: Learner | None
    chat: ChatFormat
    scorers: Scorers
    order: TaskOrder
    val_tasks: list[Task]
    first_step: int
    """The number of iterations that were complete when the run was opened."""
    total_steps: int
    trained: set[str]
    """The keys of the tasks that the weights have been trained on. It grows with each iteration."""
    folder: RunFolder
    terminal: Terminal
    event_loop: asyncio.AbstractEventLoop
    stop: StopRequest = field(default_factory=StopRequest)
