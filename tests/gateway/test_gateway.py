"""The gateway, through the real openai SDK."""

import asyncio
import json
import random
import threading

import openai
import pytest

from agent_r1 import Episode, Step, Termination, Trajectory
from agent_r1.chat.format import ChatFormat
from agent_r1.gateway import server, session
from tests.helpers import tiny
from tests.helpers.endpoint import chat_endpoint
from tests.helpers.support import ScriptedSampler, make_task, play_flow, tool_call

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


def user(text):
    return [{"role": "user", "content": text}]


def client_of(config, **options):
    return openai.OpenAI(base_url=config.base_url, api_key="any key", **options)


def asking(chat, replies, talk, *overrides):
    """Runs `talk(create)` as a flow. Returns its episode and the prompts that the model saw."""

    def flow(task, config):
        with client_of(config) as client:
            talk(lambda messages, **options: client.chat.completions.create(model="x", messages=messages, **options))

    (episode,), prompts = play_flow(chat, replies, flow, "data.max_prompt_length=2000", *overrides)
    assert episode.error is None, episode.traceback
    return episode, prompts


def test_a_call_becomes_a_step_with_the_sampled_ids(chat):
    unusual = [chat.tokenizer.convert_tokens_to_ids(letter) for letter in "from"]
    assert unusual != chat.encode("from")
    seen = []
    episode, _ = asking(chat, [unusual], lambda create: seen.append(create(user("hi"), logprobs=True, temperature=0)))
    (step,), (response,) = episode.steps, seen
    assert (step.id, step.response_ids[:-1], step.logprobs) == (response.id, unusual, [-0.5] * 5)
    assert step.prompt_ids == chat.tokenizer.apply_chat_template(user("hi"), add_generation_prompt=True)["input_ids"]
    choice = response.choices[0]
    assert (choice.message.content, choice.finish_reason, choice.logprobs.content[0].token) == ("from", "stop", "f")
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (len(step.prompt_ids), 5)


def test_a_stream_adds_up_to_the_same_message(chat):
    def flow(task, config):
        options = {"model": "x", "messages": user("hi"), "tools": TOOLS, "stream_options": {"include_usage": True}}
        with client_of(config).chat.completions.stream(**options) as stream:
            final = stream.get_final_completion()
        assert [model.id for model in client_of(config).models.list()] == [config.model]
        return Episode(trajectories=[Trajectory(steps=[Step(id=final.id)])], artifacts={"final": final})

    (episode,), _ = play_flow(chat, ["So:\n" + tool_call("add", a=1) + tool_call("add", a=2)], flow)
    final = episode.artifacts["final"]
    message, calls = final.choices[0].message, final.choices[0].message.tool_calls
    assert (message.content, final.choices[0].finish_reason) == ("So:", "tool_calls")
    assert [json.loads(call.function.arguments) for call in calls] == [{"a": 1}, {"a": 2}]
    assert calls[0].id != calls[1].id and final.usage.completion_tokens == len(episode.steps[0].response_ids)


@pytest.mark.parametrize(
    ("reply", "arguments", "malformed"),
    [
        ('<tool_call>{ "name":"add","arguments":{"a":  1} }</tool_call>', '{"a":  1}', 0),
        ('<tool_call>\n{"name": "add", "arguments": {"a": 1,, oops}}\n</tool_call>', '{"a": 1,, oops}', 1),
        ('<tool_call>{"arguments": {"a": "</tool_call>"}, "name": "add"}</tool_call>', '{"a": "</tool_call>"}', 0),
    ],
)
def test_an_echoed_tool_call_keeps_its_tokens_even_as_invalid_json(chat, reply, arguments, malformed):
    def talk(create):
        message = create(user("hi"), tools=TOOLS).choices[0].message
        assert (message.content, message.tool_calls[0].function.arguments) == (None, arguments)
        results = [{"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": text} for text in "ab"]
        create([*user("hi"), message, *results], tools=TOOLS)

    episode, prompts = asking(chat, [reply, "done"], talk)
    first, second = episode.steps
    assert second.prompt_ids[: len(first.prompt_ids + first.response_ids)] == first.prompt_ids + first.response_ids
    assert "<tool_response>\na\n</tool_response>\n<tool_response>\nb\n" in prompts[1]
    assert (first.anchor, second.anchor, episode.metrics["malformed_tool_calls"]) == ("hi", "a\nb", malformed)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "gemma"])
def test_every_shape_of_message_renders_in_stock_templates(stock_template, template):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = stock_template(template), "<|endoftext|>"
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{not json"}}
    messages = [
        {"role": "user", "name": "ann", "content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]},
        {"role": "user", "content": "three"},
        {"role": "assistant", "name": "bot", "content": None, "tool_calls": [call]},
        {"role": "tool", "name": "add", "tool_call_id": "1", "content": [{"type": "text", "text": "four"}]},
    ]
    _, (prompt,) = asking(ChatFormat(tokenizer, [0]), ["ok"], lambda create: create(messages))
    assert all(text in prompt for text in ("one\ntwo", "three", '"arguments": {not json}', "four"))


def test_tool_choice_and_single_calls(chat):
    def talk(create):
        def ask(**options):
            return create(user("hi"), tools=TOOLS, **options).choices[0].message

        assert ask(tool_choice="none").tool_calls is None
        assert ask(tool_choice=TOOLS[0]).tool_calls[0].function.arguments == '{"a": 1}'
        assert ask(tool_choice="required").tool_calls[0].function.name == "add"
        assert len(ask(parallel_tool_calls=False).tool_calls) == 1

    replies = [tool_call("add"), ' {"a": 1}}\n</tool_call>', ' "add", "arguments": {}}', tool_call("add") * 2]
    episode, prompts = asking(chat, replies, talk)
    assert prompts[1].endswith('assistant\n<tool_call>\n{"name": "add", "arguments":')
    assert chat.reply_text(episode.steps[1].response_ids) == replies[1]


def test_reasoning_is_not_echoed_and_each_call_keeps_its_own_prompt(chat):
    def talk(create):
        message = create(user("hi")).choices[0].message
        assert (message.reasoning_content, message.content) == ("hm", "yes")
        create([*user("hi"), {"role": "assistant", "content": "yes"}, *user("why")], metadata={"anchor": "mine"})

    episode, prompts = asking(chat, ["<think>hm</think>\nyes", "so"], talk)
    assert "hm" in chat.decode(episode.steps[0].response_ids) and "hm" not in prompts[1]
    assert chat.decode(episode.steps[1].prompt_ids, keep_special=True) == prompts[1]
    assert episode.steps[1].anchor == "mine"


def test_limits_and_stop_strings(chat):
    def talk(create):
        for name in ("max_tokens", "max_completion_tokens"):
            choice = create(user("hi"), **{name: 2}, reasoning_effort="low", seed=1, n=1, stop=None).choices[0]
            assert (choice.message.content, choice.finish_reason) == ("12", "length")
        assert create(user("hi"), max_tokens=10**9).choices[0].message.content == "123456"
        assert create(user("hi"), stop="34").choices[0].message.content == "12"

    asking(chat, lambda prompt: "123456789", talk, "data.max_response_length=6")


@pytest.mark.parametrize(
    ("options", "status", "param"),
    [
        ({"n": 2}, 400, "n"),
        ({"logit_bias": {"1": 5}}, 400, "logit_bias"),
        ({"response_format": {"type": "grammar"}}, 400, "response_format"),
        ({"extra_body": {"min_tokens": 3}}, 400, "min_tokens"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"tools": [{"function": 1}]}, 400, "tools.0.function"),
        ({"tool_choice": TOOLS[0]}, 400, "tool_choice"),
        ({"messages": []}, 400, "messages"),
        ({"messages": user([{"type": "image_url"}])}, 400, "messages"),
        ({"messages": user([{"type": "input_audio"}])}, 400, "messages.0.content"),
        ({"messages": user("long " * 2000)}, 400, "messages"),
        ({"messages": user("x" * server.MAX_BODY_BYTES)}, 413, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_is_in_openais_terms_and_is_not_retried(chat, options, status, param):
    def talk(create):
        with pytest.raises(openai.APIStatusError) as caught:
            create(**{"messages": user("hi")} | options)
        error = caught.value
        assert (error.status_code, error.param, error.response.headers["x-should-retry"]) == (status, param, "false")
        assert error.body.keys() == {"message", "type", "param", "code"}
        create(user("hi"))

    episode, prompts = asking(chat, ["ok"], talk)
    assert len(episode.steps) == len(prompts) == 1 and episode.metrics["refused_calls"] == (status == 400)


def test_an_overflow_that_the_flow_lets_pass_ends_the_episode(chat):
    def flow(task, config):
        client_of(config).chat.completions.create(model="x", messages=user("long " * 2000))

    (episode,), _ = play_flow(chat, [], flow)
    assert episode.termination == Termination.PROMPT_TOO_LONG and "Raise data.max_prompt_length" in episode.error


def test_unknown_and_finished_urls_and_endless_flows_are_refused(chat, monkeypatch):
    monkeypatch.setattr(session, "MAX_CALLS", 2)
    urls = []

    def flow(task, config):
        root = config.base_url.rsplit("/", 3)[0]
        for url in [*urls, f"{root}/nobody/0/v1", config.base_url.replace("/0/v1", "/7/v1"), f"{root}/v1"]:
            with pytest.raises(openai.NotFoundError):
                openai.OpenAI(base_url=url, api_key="k").chat.completions.create(model="x", messages=user("hi"))
        urls.append(config.base_url)
        with pytest.raises(openai.BadRequestError, match="at most 2 calls"):
            while True:
                client_of(config).chat.completions.create(model="x", messages=user("hi"))

    episodes, _ = play_flow(chat, lambda prompt: "ok", flow, "rollout.n=2", "agent.max_concurrency=1")
    assert [(episode.error, len(episode.steps)) for episode in episodes] == [(None, 2)] * 2


def test_a_broken_model_fails_the_episode_even_if_the_flow_carries_on(chat):
    def flow(task, config):
        client_of(config).chat.completions.create(model="x", messages=user("one"))
        with pytest.raises(openai.InternalServerError):
            client_of(config).chat.completions.create(model="x", messages=user("two"))

    (episode,), prompts = play_flow(chat, lambda prompt: "ok" if "one" in prompt else 1 / 0, flow)
    assert "ZeroDivisionError" in episode.error and len(prompts) == 2 and not episode.steps


def test_a_reply_that_the_client_gave_up_on_is_not_trained(chat):
    class FirstHangs(ScriptedSampler):
        async def sample(self, prompt, params):
            sample = await super().sample(prompt, params)
            return sample if len(self.prompts) > 1 else await asyncio.Future()

    def flow(task, config):
        client_of(config, timeout=0.5, max_retries=9).chat.completions.create(model="x", messages=user("hi"))

    (episode,), _ = play_flow(chat, FirstHangs(chat, lambda prompt: "late"), flow)
    assert [step.model_response for step in episode.steps] == ["late"] and not episode.metrics["unused_calls"]


def test_a_retry_replaces_a_reply_that_was_sent_but_lost(chat):
    def talk(create):
        create(user("hi"))
        create(user("hi"), extra_headers={"x-stainless-retry-count": "1"})

    episode, _ = asking(chat, ["lost", "received"], talk)
    assert [step.model_response for step in episode.steps] == ["received"]


def test_a_blocking_client_in_an_async_flow_and_a_proxy_do_no_harm(chat, monkeypatch):
    monkeypatch.setenv("no_proxy", "example.org")
    monkeypatch.setenv("NO_PROXY", "example.org")
    with chat_endpoint(lambda request: 502) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))

        async def flow(task, config):
            client_of(config, max_retries=0).chat.completions.create(model="x", messages=user("hi"))

        (episode,), _ = play_flow(chat, ["ok"], flow)
    assert episode.error is None and not proxy.requests


@pytest.mark.parametrize("style", ["async", "sync"])
def test_256_episodes_at_once_with_no_call_lost_or_misfiled(chat, style):
    everyone = threading.Barrier(256)

    class Shuffling(ScriptedSampler):
        arrived = asyncio.Barrier(256)

        async def sample(self, prompt, params):
            await self.arrived.wait()
            await asyncio.sleep(random.Random(params.seed).random() / 50)
            return await super().sample(prompt, params)

    async def async_flow(task, config):
        client = config.async_client()
        for turn in range(3):
            await client.chat.completions.create(model="x", messages=user(f"[{config.session_uid}/{turn}]"))

    def sync_flow(task, config):
        everyone.wait()
        with client_of(config, http_client=openai.DefaultHttpxClient(verify=False)) as client:
            for turn in range(3):
                client.chat.completions.create(model="x", messages=user(f"[{config.session_uid}/{turn}]"))

    echo = Shuffling(chat, lambda prompt: prompt[prompt.index("[") : prompt.index("]") + 1])
    tasks = [make_task(name=f"t{number}") for number in range(32)]
    flow = async_flow if style == "async" else sync_flow
    episodes, _ = play_flow(chat, echo, flow, "rollout.n=8", "agent.episode_timeout=120", tasks=tasks)
    assert len(episodes) == 256
    for episode in episodes:
        assert [chat.reply_text(step.response_ids) for step in episode.steps] == [
            f"[{episode.id}/{n}]" for n in range(3)
        ]
