"""The Responses and Messages APIs, structured output and shared URLs, through the real SDKs."""

import asyncio
import os
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path

import anthropic
import openai
import psutil
import pytest
from pydantic import BaseModel

from agent_r1.episodes.serving import PolicyServer
from tests.helpers.processes import is_running, wait_for
from tests.helpers.support import ScriptedSampler, configure, make_task, play, play_flow

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
REPLIES = ['<think>hm</think>Adding.\n<tool_call>\n{"name":"add","arguments":{"a":2}}\n</tool_call>', "It is 3."]
ROOMY = "data.max_prompt_length=2000"
USER = [{"role": "user", "content": "2+1?"}]
SYSTEM = "Be brief."


def by_chat(url, stream):
    create = openai.OpenAI(base_url=url, api_key="x").chat.completions.create
    tools = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
    messages = [{"role": "system", "content": SYSTEM}, *USER]
    first = create(model="x", messages=messages, tools=tools).choices[0].message
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "3"}
    create(model="x", messages=[*messages, first, result], tools=tools)


def by_responses(url, stream, by_id=False):
    client = openai.OpenAI(base_url=url, api_key="x", _strict_response_validation=True)

    def create(**fields):
        fields |= {
            "model": "x",
            "instructions": SYSTEM,
            "tools": [{"type": "function", "name": "add", "parameters": SCHEMA}],
        }
        if not stream:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as events:
            deltas = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            assert deltas == events.get_final_response().output_text
            return events.get_final_response()

    first = create(input="2+1?")
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text, call.name, call.arguments) == (
        "hm",
        "Adding.",
        "add",
        '{"a":2}',
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
    history = (
        {"previous_response_id": first.id, "input": [result]} if by_id else {"input": [*USER, *first.output, result]}
    )
    assert create(**history).output_text == "It is 3."


def by_previous_id(url, stream):
    by_responses(url, stream, by_id=True)


def by_messages(url, stream):
    client = anthropic.Anthropic(base_url=url, api_key="x", _strict_response_validation=True)

    def create(messages):
        fields = {"model": "x", "max_tokens": 500, "system": SYSTEM, "tools": [{"name": "add", "input_schema": SCHEMA}]}
        if not stream:
            return client.messages.create(messages=messages, **fields)
        with client.messages.stream(messages=messages, **fields) as events:
            return events.get_final_message()

    first = create(USER)
    thought, text, use = first.content
    assert (thought.thinking, text.text, use.input, first.stop_reason) == ("hm", "Adding.", {"a": 2}, "tool_use")
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "3"}]}
    last = create([*USER, {"role": "assistant", "content": first.content}, result])
    assert (last.content[0].text, last.stop_reason) == ("It is 3.", "end_turn")


def played(chat, talk, stream=False):
    (episode,), _ = play_flow(chat, list(REPLIES), lambda task, config: talk(config.base_url, stream), ROOMY)
    assert episode.error is None, episode.traceback
    return [(step.prompt_ids, step.response_ids) for step in episode.steps]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("talk", [by_responses, by_previous_id, by_messages])
def test_each_dialect_trains_the_tokens_that_chat_completions_would(chat, talk, stream):
    assert played(chat, talk, stream) == played(chat, by_chat)


def test_errors_have_each_apis_shape(chat):
    def flow(task, config):
        with pytest.raises(openai.BadRequestError) as unknown:
            openai.OpenAI(base_url=config.base_url, api_key="x").responses.create(input="a", previous_response_id="b")
        assert unknown.value.code == "previous_response_not_found"
        create = anthropic.Anthropic(base_url=config.base_url.removesuffix("/v1"), api_key="x").messages.create
        with pytest.raises(anthropic.BadRequestError) as long:
            create(model="x", max_tokens=5, messages=[{"role": "user", "content": "z" * 3000}])
        assert (long.value.body["type"], long.value.body["error"]["type"]) == ("error", "invalid_request_error")
        assert create(model="x", max_tokens=50, messages=USER).content[0].text == "ok"

    (episode,), _ = play_flow(chat, ["ok"], flow)
    assert episode.error is None, episode.traceback


class Sum(BaseModel):
    total: int


PARSERS = {
    "chat": lambda url: (
        openai.OpenAI(base_url=url, api_key="x")
        .chat.completions.parse(model="x", messages=USER, response_format=Sum, frequency_penalty=0.5)
        .choices[0]
        .message.parsed
    ),
    "responses": lambda url: (
        openai.OpenAI(base_url=url, api_key="x").responses.parse(input="2+1?", text_format=Sum).output_parsed
    ),
    "messages": lambda url: (
        anthropic.Anthropic(base_url=url, api_key="x")
        .messages.parse(model="x", max_tokens=99, messages=USER, output_format=Sum)
        .parsed_output
    ),
}


@pytest.mark.parametrize("api", PARSERS)
@pytest.mark.parametrize(
    ("reply", "ending", "reward"), [('{"total": 3}', "stop", 1), ('{"total": "x"}', "policy_error", 0)]
)
def test_the_schema_is_in_the_prompt_and_a_misfit_is_the_policys_mistake(chat, api, reply, ending, reward):
    def flow(task, config):
        assert PARSERS[api](config.base_url) == Sum(total=3)

    (episode,), (prompt,) = play_flow(chat, [reply], flow, ROOMY)
    assert (episode.error, episode.termination, episode.reward) == (None, ending, reward) and '"total"' in prompt


def test_only_allowed_tools_are_shown(chat):
    def flow(task, config):
        tools = [{"type": "function", "function": {"name": name}} for name in ("wanted", "withheld")]
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[:1]}}
        client = openai.OpenAI(base_url=config.base_url, api_key="x")
        client.chat.completions.create(model="x", messages=USER, tools=tools, tool_choice=choice)

    _, (prompt,) = play_flow(chat, ["ok"], flow, ROOMY)
    assert "wanted" in prompt and "withheld" not in prompt


@pytest.mark.parametrize("shared_through", ["environment", "global"])
def test_calls_to_a_shared_url_are_routed_or_refused_and_never_merged(chat, monkeypatch, shared_through):
    monkeypatch.setenv("OPENAI_BASE_URL", "unset")
    together, shared = threading.Barrier(3, timeout=60), {}

    def flow(task, config):
        (os.environ if shared_through == "environment" else shared)["OPENAI_BASE_URL"] = config.base_url
        together.wait()
        client = openai.OpenAI(base_url=shared.get("OPENAI_BASE_URL"), api_key="x")
        try:
            client.chat.completions.create(model="x", messages=task.messages)
        finally:
            together.wait()

    tasks = [make_task(f"task {number}", name=str(number)) for number in range(3)]
    episodes, _ = play_flow(chat, lambda prompt: "ok", flow, tasks=tasks)
    if shared_through == "environment":
        assert [[step.chat_completions for step in each.steps] for each in episodes] == [[t.messages] for t in tasks]
    else:
        assert all("cannot be told apart" in episode.error for episode in episodes)


NODE_AGENT = """
import { readFileSync } from "node:fs";
const body = JSON.stringify({ model: "x", input: readFileSync(0, "utf8") });
const reply = await (await fetch(`${process.env.OPENAI_BASE_URL}/responses`, { method: "POST", body })).json();
console.log(reply.output[0].content[0].text, readFileSync(process.env.AGENT_R1_TASK, "utf8").includes("hidden"));
"""
COMMAND = (
    "agent.default_agent_flow=command",
    "custom_reward_function.path=tests.helpers.agents",
    "custom_reward_function.name=length_score",
)


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
def test_a_node_program_is_an_agent(chat, tmp_path, monkeypatch):
    (tmp_path / "agent.mjs").write_text(NODE_AGENT)
    monkeypatch.chdir(tmp_path)
    tasks = [make_task(f"$(echo {word})", "hidden", word, answer="hidden") for word in ("one", "two")]
    episodes, _ = play(
        chat,
        lambda prompt: "1" if "$(echo one)" in prompt else "2",
        tasks,
        *COMMAND,
        "agent.flow_args.command='node agent.mjs'",
    )
    assert [(each.artifacts["answer"], len(each.steps)) for each in episodes] == [("1 false", 1), ("2 false", 1)]
    assert len({each.artifacts["folder"] for each in episodes}) == 2 and Path(episodes[0].artifacts["folder"]).is_dir()


def test_a_time_out_ends_the_programs_children(chat, tmp_path):
    (tmp_path / "agent.sh").write_text(f"setsid sleep 600 & echo $! > {tmp_path}/child; sleep 600")
    settings = f"agent.flow_args.command=[sh,{tmp_path}/agent.sh]", "agent.flow_args.timeout=2"
    (episode,), _ = play(chat, [], [make_task()], *COMMAND, *settings)
    assert episode.termination == "timeout"
    child = int((tmp_path / "child").read_text())
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(child)
        wait_for(lambda: not is_running(process))
    (episode,), _ = play(chat, [], [make_task()], *COMMAND, f"agent.flow_args.command=[{sys.executable},-S,-c,'1/0']")
    assert "CommandFailed" in episode.error and "ZeroDivisionError" in episode.error


@pytest.mark.parametrize("talk", [by_previous_id, by_messages])
def test_a_served_policy_gets_the_prompts_that_it_trained_on(chat, talk):
    sampler = ScriptedSampler(chat, list(REPLIES))

    async def serve():
        async with PolicyServer("run", configure(ROOMY), chat, sampler).serving() as server:
            await asyncio.to_thread(talk, f"{server.url}/v1", False)
            client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="x", default_headers={"Origin": "null"})
            with pytest.raises(openai.PermissionDeniedError):
                await client.responses.create(input="a")

    asyncio.run(serve())
    first, second = (chat.decode(list(prompt), keep_special=True) for prompt, _ in played(chat, by_chat))
    assert sampler.prompts[0] == first and sampler.prompts[1].replace(" ", "") == second.replace(" ", "")
