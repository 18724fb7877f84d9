"""The default: code runs in workers, and either gives what threads would give or stops the run."""

import asyncio
import os
import sys
import textwrap

import pytest

from agent_r1 import Termination, load_config, train
from agent_r1.episodes.runner import EpisodeRunner
from agent_r1.errors import FatalError
from agent_r1.registry import load_module
from tests.helpers import unruly
from tests.helpers.processes import run_to_end
from tests.helpers.support import ROOT, ScriptedSampler, expand, make_task, read_metrics, tool_call

HEADER = """
import contextlib, dataclasses, enum, functools, itertools, logging, os, random, re, sqlite3, threading, time
import numpy as np
import pydantic
from agent_r1 import *

class Plain(AgentEnv):
    def __init__(self, **given):
        self.given = given
    def reset(self, **row):
        return Observation(text="go")
    def step(self, action):
        return None, float(self.pay()), True, {"pid": os.getpid()}

class Tool(BaseTool):
    name, description, parameters = "use", "Use.", {"type": "object"}
    async def execute(self, args, **kwargs):
        return ToolResponse("used"), float(self.pay(**kwargs)), {}

def compute_score(**row):
    return {"score": pay(), "pid": os.getpid()}

def pay():
    return 0
"""
ENV = "agent.default_agent_flow=agent_env_loop", "agent.flow_args.env_type=FILE:Env"
TOOL = "agent.default_agent_flow=agent_env_loop", "agent.flow_args={env_type:tool,tools:['FILE:use']}"
FLOW = ("agent.default_agent_flow=FILE:Flow",)


@pytest.fixture
def agent(chat, tmp_path, monkeypatch):
    """Gives the user's module, and a function that plays a batch of three episodes under the default settings."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(source, *settings):
        (file := tmp_path / "own.py").write_text(HEADER + textwrap.dedent(source))
        settings = [f"custom_reward_function.path={file}", "rollout.n=3", "data.max_prompt_length=4000", *settings]
        config = load_config(expand(each.replace("FILE", str(file)) for each in settings))
        config.custom_reward_function.reward_kwargs |= getattr(load_module(str(file)), "KWARGS", {})
        sampler = ScriptedSampler(
            chat, lambda text: tool_call("use") if '"use"' in text and "used" not in text else "ok"
        )
        module, runner = load_module(str(file)), EpisodeRunner(config, chat, sampler)
        return module, lambda: asyncio.run(runner.run([make_task(cart=[])]))

    return load


def rewards(episodes):
    assert [episode.error for episode in episodes] == [None] * 3
    return [episode.reward for episode in episodes]


def test_a_reward_that_freezes_costs_its_episode_alone(chat):
    settings = f"custom_reward_function.path={unruly.__file__}", "rollout.n=1", "agent.process_timeout=2"
    sampler = ScriptedSampler(chat, lambda prompt: "power" if "freeze" in prompt else "fine")
    runner = EpisodeRunner(load_config(expand(settings)), chat, sampler)
    episodes = asyncio.run(runner.run([make_task(text, name=text) for text in ("a", "freeze", "b")]))
    assert [(each.termination, each.reward) for each in episodes] == [
        ("stop", 1),
        (Termination.TIMEOUT, 0),
        ("stop", 1),
    ]


KEEPS_STATE = {
    "own.CALLS": ["CALLS = 0\ndef pay():\n global CALLS\n CALLS += 1\n return CALLS"],
    "own.LATER": ["def pay():\n globals()['LATER'] = 1\n return 1"],
    "own.pay.seen": ["def pay(seen=set()):\n seen.add(1)\n return 1"],
    "own.pay.made": ["def make():\n made = []\n return lambda: made.append(1) or 1\npay = make()"],
    "own.RNG": ["RNG = random.Random(0)\ndef pay():\n return RNG.random()"],
    "own.TABLE": ["TABLE = {str(n): [n] for n in range(300_000)}\ndef pay():\n TABLE['7'][0] += 1\n return 1"],
    "tally.n": [
        """
        class Tally:
            n = 0
        KWARGS = {"tally": Tally()}
        def compute_score(tally, **row):
            tally.n += 1
            return tally.n
        """
    ],
    "own.DB": [
        """
        DB = sqlite3.connect(":memory:")
        DB.execute("create table t (a)")
        def pay():
            return DB.execute("insert into t values (1)").lastrowid
        """
    ],
    "Env.best": ["class Env(Plain):\n best = np.zeros(2)\n def pay(self):\n  self.best[1] += 1\n  return 1", *ENV],
    "Use.n": ["class Use(Tool):\n n = 0\n def pay(self, row):\n  self.n += 1\n  return 1\nuse = Use()", *TOOL],
    "Use.m": [
        "class Use(Tool):\n def pay(self, row):\n  self.m = 1\n  return 1\nuse = Use()\nclass Env(ToolEnv): ...",
        *(*TOOL, *ENV),
    ],
    "Use.lock": ["class Use(Tool):\n pay = dict\nuse = Use()\nuse.lock = threading.Lock()", *TOOL],
    "row": ["class use(Tool):\n def pay(self, row):\n  row['cart'].append(1)\n  return 1", *TOOL],
    "task": ["def use(task: Task) -> str:\n task['cart'].append(1)\n return 'used'", *TOOL],
    "own.IDS": [
        """
        IDS = itertools.count()
        def use() -> str:
            return f"used {next(IDS)}"
        class Env(ToolEnv):
            def __init__(self):
                super().__init__([use])
        """,
        *ENV,
    ],
    "argument 2": [
        "def rank(task, episodes):\n episodes[0].metrics['a'] = 1\n return [0] * 3",
        "agent.group_reward=FILE:rank",
    ],
    "own.NOW": [
        """
        NOW = {}
        def pay():
            return NOW["it"]
        class Flow(AgentFlowBase):
            async def run(self, params, raw_prompt, **row):
                NOW["it"] = self.rng.random()
                return AgentFlowOutput([await self.generate(raw_prompt, params)])
        """,
        *FLOW,
    ],
    "Env.given['bank']": [
        """
        BANK = []
        class Env(Plain):
            def pay(self):
                return self.given["bank"].append(1) or 1
        class Flow(AgentEnvLoop):
            def make_env(self, **row):
                return Env(bank=BANK)
        """,
        *FLOW,
    ],
    "Env.given": [
        """
        class Env(Plain):
            pay = int
        class Flow(AgentEnvLoop):
            def make_env(self, **row):
                self.env = Env()
                return self.env
            async def run(self, *args, **row):
                output = await super().run(*args, **row)
                with contextlib.suppress(Exception):
                    self.env.given
                return output
        """,
        *FLOW,
    ],
}


@pytest.mark.parametrize("variable", KEEPS_STATE)
def test_state_that_a_worker_would_lose_stops_the_run_with_its_name_and_the_upgrade_step(agent, variable):
    _, play = agent(*KEEPS_STATE[variable])
    with pytest.raises(FatalError, match=r"agent\.isolation=thread") as stop:
        play()
    assert f"`{variable}`" in str(stop.value)


def test_the_upgrade_steps_work(agent):
    source = "CALLS = itertools.count(1)\nasync def compute_score(**row):\n return next(CALLS)"
    assert rewards(agent(source, "agent.isolation=thread")[1]()) == [1, 2, 3]
    assert rewards(agent(source, "agent.isolation=process")[1]())[0] == 1


def test_the_values_that_the_trainer_has_between_batches_reach_the_workers(agent, tmp_path, monkeypatch):
    (tmp_path / "own_settings.py").write_text("SCALE = 1\nUNUSED = []")
    module, play = agent("""
        LEVEL, STARTED, WORDS = 1, time.time(), list({"a", "b", "c", "d", "e", "f"})
        class Rules:
            bonus = 0
        def pay():
            import own_settings
            own = LEVEL * own_settings.SCALE + Rules.bonus + int(os.environ.get("EXTRA", 0))
            return own + STARTED + WORDS.index("a")
    """)
    monkeypatch.delitem(sys.modules, "own_settings", raising=False)
    for change in ("LEVEL = 2", "Rules.bonus = 10", "import own_settings; own_settings.SCALE = 3", "pay = lambda: 5"):
        exec(change, vars(module))  # noqa: S102
        monkeypatch.setenv("EXTRA", str(len(change)))
        episodes = play()
        assert rewards(episodes) == [module.pay()] * 3 and episodes[0].metrics["pid"] != os.getpid()


def test_caches_tables_clients_and_an_episodes_own_state_are_no_reason_to_stop(agent):
    _, play = agent(
        """
        import openai
        CLIENT, LOG, LOCK = openai.OpenAI(api_key="none"), logging.getLogger("own"), threading.Lock()
        TABLE, STOP, WORD = {str(n): n for n in range(200_000)}, {"a", "the", ("x", 1)}, re.compile("a+")
        class Color(enum.Flag):
            RED, BLUE = 1, 2
        @dataclasses.dataclass
        class Point:
            x: int = 1
            @functools.cached_property
            def twice(self):
                return 2 * self.x
        class Form(pydantic.BaseModel):
            n: int = 1
        POINT, FORM = Point(), Form()
        @functools.cache
        def square(n):
            return n * n
        class Env(Plain):
            def pay(self):
                self.given["mine"] = [CLIENT.chat.completions, Color.RED | Color.BLUE, STOP, WORD.match("a")]
                with LOCK:
                    LOG.info("paying")
                return TABLE["7"] + square(3) + POINT.twice + FORM.n + self.given["more"][0]
        """,
        *ENV,
        "agent.flow_args.more=[100]",
    )
    assert rewards(play()) == rewards(play()) == [119] * 3


def test_what_make_env_builds_for_one_episode_stays_whole(agent):
    source = """
        PRICES = {"tea": 3}
        class Env(ToolEnv):
            def __init__(self, prices):
                bought = self.bought = []
                def use() -> str:
                    bought.append(prices["tea"])
                    return "used"
                super().__init__([use])
                self.total = lambda: sum(bought)
            async def step(self, action):
                observation, _, done, info = await super().step(action)
                return observation, float(self.total() * done), done, info
        class Flow(AgentEnvLoop):
            def make_env(self, **row):
                return Env(PRICES)
    """
    assert rewards(agent(source, *FLOW)[1]()) == [3] * 3


def test_a_flow_reads_what_its_environment_did_to_an_object_that_both_hold(agent):
    source = """
        class Env(Plain):
            def pay(self):
                return self.given["log"].append(7) or 0
        class Flow(AgentEnvLoop):
            def make_env(self, **row):
                self.log = []
                return Env(log=self.log)
            async def run(self, *args, **row):
                output = await super().run(*args, **row)
                output.steps[-1].reward_score = sum(self.log)
                return output
    """
    assert rewards(agent(source, *FLOW)[1]()) == [7] * 3


def test_a_tool_that_stays_in_the_trainer_shares_its_state(agent):
    source = "class Use(Tool):\n stays_in_trainer, calls = True, 0\n def pay(self, row):\n  self.calls += 1\n"
    module, play = agent(source + "  return self.calls\nuse = Use()", *TOOL)
    assert sorted(rewards(play())) == [1, 2, 3] and module.use.calls == 3


def test_a_file_that_was_edited_since_the_trainer_imported_it_is_not_run(agent, tmp_path):
    _, play = agent("def pay():\n return 1")
    (tmp_path / "own.py").write_text(HEADER + "def pay():\n return 200")
    with pytest.raises(FatalError, match="own.pay`.*has changed"):
        play()


SCRIPT = """
import functools, os, sys
from agent_r1 import ToolEnv, register_tool, train

LEVEL = 1

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

def reward(data_source, solution_str, ground_truth, extra_info):
    return {"score": LEVEL * fibonacci(5), "in_worker": os.getpid() != TRAINER}

@register_tool("ring")
def ring() -> str:
    return "rang"

def knock() -> str:
    return "knocked"

class Bell(ToolEnv):
    def __init__(self, tools):
        super().__init__(["ring", *tools])

def harder(metrics):
    global LEVEL
    LEVEL += 1

TRAINER = os.getpid()
settings = {"profile": "cpu", "model.path": sys.argv[1], "rollout.n": 2, "trainer.default_local_dir": sys.argv[2]}
settings |= {"data": {"max_response_length": 3, "max_prompt_length": 1500, "train_batch_size": 2}}
settings |= {"trainer.total_training_steps": 2}
os.chdir(os.path.dirname(sys.argv[2]))
tasks = [{"question": f"q{n}"} for n in range(10)]
train(settings, tasks=tasks, reward=reward, flow=Bell, tools=[knock], on_iteration=harder)
"""


def test_a_script_without_a_main_guard_trains_with_the_global_that_its_callback_sets(tiny_model, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tiny_model, tmp_path / "run"]
    status, shown = run_to_end(command, tmp_path / "log", PYTHONPATH=str(ROOT))
    assert status == 0, shown
    lines = read_metrics(tmp_path / "run")[1:]
    assert [(line["reward/mean"], line["episode/in_worker"]) for line in lines] == [(5, 1), (10, 1)]


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_closure_over_the_callers_list_stops_before_anything_is_trained(tiny_model, tmp_path, monkeypatch, staleness):
    monkeypatch.chdir(tmp_path)
    replies, trained = [], []

    def noting(data_source, solution_str, ground_truth, extra_info):
        replies.append(solution_str)
        return 1.0

    settings = {"profile": "cpu", "model.path": tiny_model, "data": {"max_response_length": 3, "train_batch_size": 2}}
    settings |= {"trainer": {"val_before_train": False, "max_staleness": staleness, "total_training_steps": 2}}
    with pytest.raises(FatalError, match="noting changed `noting.replies`.*isolation=thread.*isolation=process"):
        train(settings, tasks=[{"question": f"q{n}"} for n in range(10)], reward=noting, on_iteration=trained.append)
    assert not trained and not list(tmp_path.glob("runs/*/checkpoints/step_*"))
