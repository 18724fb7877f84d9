"""Users' code that misbehaves. It imports little, since worker processes load it."""

import asyncio
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

from agent_r1 import AgentEnv, BaseTool, Judge, Observation, ToolEnv, ToolError, ToolResponse

notes = []


class Refusal(Exception):
    def __init__(self, *, reason):
        super().__init__(f"refused: {reason}")


def act(what: str, path: str = "") -> str:
    if what == "power":
        notes.append("stale")
        if path:
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            Path(path).write_text(f"{os.getpid()} {child.pid}")
        return power()
    if what == "script":
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        asyncio.run(asyncio.sleep(0))
        return f"main={threading.current_thread() is threading.main_thread()} notes={notes}"
    if what == "grow":
        hoard = b"x" * 400_000_000
        time.sleep(600)
        return str(len(hoard))
    if what == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if what == "exit":
        sys.exit(0)
    if what == "outage":
        raise Refusal(reason=what) from ConnectionError()
    raise Refusal(reason=what) if what == "refuse" else ToolError(f"no {what}")


def power() -> str:
    base = 99
    return str(base**98**97)


async def wait(block: float = 0.0) -> str:
    time.sleep(block)
    for _ in range(3):
        await asyncio.sleep(0.01)
    return "waited"


async def block(seconds: float) -> str:
    time.sleep(seconds)
    return "blocked"


class Counter(BaseTool):
    name, description, parameters = "count", "Count.", {"type": "object"}
    count = 0

    async def execute(self, args, **kwargs):
        self.count += 1
        return ToolResponse(power() if args else f"count={self.count}"), None, {}


class Ledger(AgentEnv):
    """Its connection cannot be pickled, and works only in the thread that opened it."""

    def __init__(self):
        self.database = sqlite3.connect(":memory:")

    def reset(self, **row):
        self.database.execute("create table replies (text)")
        self.tool_schemas = [Counter().schema]
        return Observation(text=f"{self.write_call('count', {})} {self.rng.random()}")

    def step(self, action):
        self.database.execute("insert into replies values (?)", [power() if action.text == "power" else "reply"])
        (count,) = self.database.execute("select count(*) from replies").fetchone()
        return Observation(text="more"), float(count), count == 2, {"pid": os.getpid()}


class Locator(AgentEnv):
    def reset(self, ballast, **row):
        self.ballast = ballast
        return Observation(text="go")

    def step(self, action):
        return Observation(text="done"), float(len(self.ballast)), True, {"pid": os.getpid()}


class Workshop(ToolEnv):
    def __init__(self, **args):
        super().__init__([act, self.note], **args)
        self.noted = 0

    def note(self) -> int:
        self.noted += 1
        return self.noted

    async def step(self, action):
        observation, reward, done, info = await super().step(action)
        return observation, reward, done, info | {"noted": self.noted}


class Quitter(AgentEnv):
    async def reset(self, how, **row):
        self.how = how
        return Observation(text="go")

    async def step(self, action):
        await (asyncio.gather(self.quit()) if self.how == "in a task" else self.quit())

    async def quit(self):
        raise BaseException("odd") if self.how == "odd" else SystemExit(0)


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": float(power() if solution_str == "power" else 1), "pid": os.getpid()}


def reward_steps(task, episode):
    episode.steps[0].reward = 0.25
    episode.metrics["pid"] = os.getpid()
    return 1.0


class MainThreadJudge(Judge):
    def compute_reward(self, workflow_task, workflow_output):
        return float(threading.current_thread() is threading.main_thread()), True
