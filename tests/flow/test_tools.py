import asyncio
import random
import threading
from typing import Literal

import pytest

from agent_r1 import AgentR1Error, BaseTool, Termination, ToolError, ToolResponse, register_tool
from agent_r1.chat import hermes
from agent_r1.chat.format import ChatFormat
from agent_r1.flow.tools import make_tool
from tests.helpers import tiny
from tests.helpers.agents import ECHO_REWARD
from tests.helpers.support import make_task, play, tool_call

meeting = threading.Barrier(2)


@register_tool("add")
def add(a: int, b: int = 1, unit: Literal["kg", "m"] = "m") -> str:
    """Add two lengths or weights."""
    if a < 0:
        raise ToolError("a must not be negative")
    return f"{a + b} {unit}"


@register_tool("meet")
def meet() -> dict:
    return {"met": meeting.wait(30) >= 0}


@register_tool("hang")
async def hang() -> None:
    await asyncio.Event().wait()


@register_tool("search")
def search(query: str) -> str:
    raise ConnectionError("the index is down")


@register_tool("tip")
class Tip(BaseTool):
    name, description, parameters = "tip", "Leave a tip.", {"type": "object"}

    async def execute(self, args, **kwargs):
        return ToolResponse(f"thanks from {kwargs['waiter']}"), 0.25, {"tipped": 1}


def use_tools(chat, replies, *overrides, **env_kwargs):
    env_kwargs = {"tools": ["add", "meet", "hang", "search", "tip"], **env_kwargs}
    flow = ["agent.default_agent_flow=agent_env_loop", "agent.flow_args.env_type=tool", "data.max_prompt_length=4000"]
    (episode,), prompts = play(
        chat, replies, [make_task(truth=1.0, env_kwargs=env_kwargs)], *flow, *ECHO_REWARD, *overrides
    )
    return episode, prompts


def test_a_typed_function_describes_itself():
    schema = make_tool(add).schema["function"]
    assert (schema["name"], schema["description"]) == ("add", "Add two lengths or weights.")
    assert schema["parameters"]["required"] == ["a"]
    assert schema["parameters"]["properties"]["unit"] == {"default": "m", "enum": ["kg", "m"], "type": "string"}
    with pytest.raises(AgentR1Error, match="typed parameters"):
        make_tool(lambda untyped: untyped)


def test_results_come_back_in_order_and_only_the_answer_is_scored(chat):
    calls = tool_call("add", a=2, b=3, unit="kg") + tool_call("tip") + tool_call("tip") + tool_call("add", a=-1)
    episode, prompts = use_tools(chat, [calls, "done"], tools_kwargs={"waiter": "the bar"})
    assert hermes.format_results(["5 kg", *["thanks from the bar"] * 2, "Error: a must not be negative"]) in prompts[1]
    assert [step.reward for step in episode.steps] == [0.5, 1.0]
    assert [episode.metrics[name] for name in ("tool_calls", "tool_errors", "tipped")] == [4, 1, 1]


def test_calls_run_concurrently(chat):
    _, prompts = use_tools(chat, [tool_call("meet") * 2, "done"])
    assert prompts[1].count('{"met": true}') == 2


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ('<tool_call>{"name": "add", "argum', "not valid JSON"),
        ('<tool_call>{"name": "add"}</tool_call>', 'needs "arguments"'),
        ('<tool_call>{"name": "add", "arguments": "a=1"}</tool_call>', 'needs "arguments"'),
        ("<tool_call>[1]</tool_call>", 'no "name"'),
        (tool_call("subtract", a=1), "no tool 'subtract'"),
        (tool_call("add", a="one"), "not of type 'integer'"),
        (tool_call("add", b=1), "'a' is a required property"),
        ("<tool_call>" + "[" * 2000, "not valid JSON"),
    ],
)
def test_a_malformed_call_is_an_observation_a_trained_step_and_one_count(chat, call, complaint):
    episode, prompts = use_tools(chat, [call, "done"], "data.max_response_length=2100")
    assert complaint in prompts[1].rpartition("<tool_response>")[2]
    assert (len(episode.steps), episode.metrics["malformed_tool_calls"], episode.reward) == (2, 1, 1)


def test_a_call_that_the_length_limit_cut_is_not_malformed(chat):
    episode, _ = use_tools(chat, [tool_call("add", a=1)], "data.max_response_length=12")
    assert episode.termination == Termination.RESPONSE_TOO_LONG
    assert (episode.metrics["malformed_tool_calls"], episode.reward) == (0, 0)


def test_a_dead_or_hanging_tool_fails_the_episode_unless_told_otherwise(chat):
    assert "the index is down" in use_tools(chat, [tool_call("search", query="x")])[0].error
    failed, _ = use_tools(chat, [tool_call("hang")], tool_timeout=0.05)
    assert failed.termination == Termination.TIMEOUT and "hang gave no answer" in failed.error
    observed, prompts = use_tools(chat, [tool_call("hang"), "done"], tool_timeout=0.05, on_timeout="observe")
    assert observed.metrics["tool_timeouts"] == 1 and "gave no answer" in prompts[1]


def test_a_window_keeps_the_task_and_the_latest_turns(chat):
    _, prompts = use_tools(chat, [tool_call("add", a=10), tool_call("add", a=20), "done"], history_window=1)
    assert [text in prompts[2] for text in ("hello", "11 m", "21 m")] == [True, False, True]


@pytest.mark.parametrize(("template", "own_words"), [("qwen2_5", True), ("qwen3", True), ("smollm2", False)])
def test_stock_templates_teach_the_hermes_format_once(stock_template, template, own_words):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = stock_template(template)
    episode, prompts = use_tools(ChatFormat(tokenizer, [0]), [tool_call("add", a=2), "done"])
    assert prompts[0].count("Add two lengths") == 1 and "<tool_call>" in prompts[0]
    assert ("You can use these tools" not in prompts[0]) == own_words
    first, second = episode.steps
    assert "3 m" in prompts[1] and second.prompt_ids[: len(first.prompt_ids)] == first.prompt_ids


def test_an_argument_may_contain_the_tags():
    text = "</tool_call><tool_call>"
    assert hermes.parse(tool_call("say", text=text)).calls == [hermes.ToolCall("say", {"text": text})]


def test_the_parser_takes_any_text():
    pieces = [
        "<tool_call>",
        "</tool_call>",
        "{",
        "}",
        '"name"',
        ":",
        '"arguments"',
        ",",
        "[",
        "1e999",
        '"',
        "\\",
        "9" * 5000,
    ]
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices(pieces, k=rng.randrange(12)))
        assert bool(hermes.parse(text).calls) == ("<tool_call>" in text)
