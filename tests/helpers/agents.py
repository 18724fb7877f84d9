"""Small environments and rewards, as a user would write them."""

import asyncio
import contextlib
import os
import signal
from itertools import islice

import openai

from agent_r1 import AgentEnv, Observation, Workflow, WorkflowOutput, rollout
from recipes.countdown.puzzles import generate


def length_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": len(solution_str.encode()) % 5 / 4, "characters": len(solution_str)}


class SignalsItself:
    """A reward that sends its own process TEST_SIGNAL at its TEST_SIGNAL_AT-th call."""

    calls = 0

    async def __call__(self, data_source, solution_str, ground_truth, extra_info=None):
        self.calls += 1
        if self.calls == int(os.environ.get("TEST_SIGNAL_AT", 0)):
            os.kill(os.getpid(), signal.Signals[os.environ["TEST_SIGNAL"]])
        return length_score(data_source, solution_str, ground_truth)


signalling_score = SignalsItself()


class Doors(AgentEnv):
    """Two doors, each showing a sign that must be answered with its opposite. Only the end tells if both opened."""

    WORDS = ("left", "right", "first", "second")

    async def reset(self, signs, **row):
        self.signs, self.answers = signs, []
        return Observation(text=f"first {signs[0]}")

    async def step(self, action):
        self.answers.append(action.text)
        if len(self.answers) == 1:
            return Observation(text=f"second {self.signs[1]}"), 0.0, False, {}
        wanted = [{"left": "right", "right": "left"}[sign] for sign in self.signs]
        return None, float(self.answers == wanted), True, {}


class HeldDoors(Doors):
    """While the file $HOLD exists, an episode says so in it and waits. The sampler is then awake and idle."""

    async def reset(self, signs, **row):
        while os.path.exists(hold := os.environ.get("HOLD", "")):
            with contextlib.suppress(FileNotFoundError), open(hold, "r+") as file:
                file.write("held")
            await asyncio.sleep(0.1)
        return await super().reset(signs, **row)


class Chatter(AgentEnv):
    """A conversation that appends each turn, keeps only the last, or is rewritten. Blocking, and with randomness."""

    def __init__(self, turns=3, history="append", remark="and then", think=False):
        self.turns, self.history, self.remark, self.think = turns, history, remark, think

    def reset(self, raw_prompt, **row):
        self.messages, self.taken = raw_prompt, 0
        return Observation(messages=self.messages)

    def step(self, action):
        self.taken += 1
        reply = f"<think>\n{action.text}\n</think>\n\nfine" if self.think else action.text
        self.messages = [*self.messages, {"role": "assistant", "content": reply}]
        self.messages.append({"role": "user", "content": f"{self.remark} {self.rng.randrange(3)}"})
        shown = {
            "append": self.messages,
            "window": self.messages[-2:],
            "rewrite": [{"role": "user", "content": f"summary of {self.taken} turns"}],
        }[self.history]
        return Observation(messages=shown), action.token_ids[0] % 4 / 8, self.taken == self.turns, {}


class LengthJudge:
    def __init__(self, config):
        pass

    def compute_reward(self, workflow_task, workflow_output):
        return len(workflow_output.metadata["final_answer"]), False


def few_puzzles(split, recipe):
    """Countdown's own validation puzzles come first. Its 8,000 for training would take longer than a tiny run."""
    puzzles = islice(generate(recipe["numbers"]), *{"val": (0, 20), "train": (20, 100)}[split])
    return [{"target": puzzle.target, "nums": list(puzzle.numbers)} for puzzle in puzzles]


CHATTER = ["agent.default_agent_flow=agent_env_loop", "agent.flow_args.env_type=tests.helpers.agents:Chatter"]


ECHO_REWARD = ["custom_reward_function.path=tests.helpers.agents", "custom_reward_function.name=echo"]


def echo(data_source, solution_str, ground_truth, extra_info=None):
    """Rewards with whatever the task's ground truth is, or does."""
    return ground_truth() if callable(ground_truth) else ground_truth


async def ask(client, text):
    return await client.chat.completions.create(model="x", messages=[{"role": "user", "content": text}])


@rollout
def existing_agent(task, config):
    """As people have them: its own client, its own temperature, two turns."""
    with openai.OpenAI(base_url=config.base_url, api_key="sk-none") as client:
        messages = [{"role": "user", "content": task.instruction}]
        for _ in range(2):
            reply = client.chat.completions.create(model="gpt", messages=messages, temperature=0.2)
            messages += [reply.choices[0].message, {"role": "user", "content": "Sure?"}]


class Chatty(Workflow):
    trainable_targets = ["agent"]

    def __init__(self, reward=None):
        self.reward = reward

    async def execute(self, workflow_task, tuner):
        await ask(tuner.as_raw_openai_sdk_client("helper"), "hint?")
        reply = (await ask(tuner.as_raw_openai_sdk_client(), workflow_task.task.main_query)).choices[0].message.content
        if workflow_task.gym_env:
            await workflow_task.gym_env.step(reply)
        return WorkflowOutput(self.reward, False, metadata={"said": reply}, log_metrics={"words": 1})
