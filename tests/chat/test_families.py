"""Each family's calls and reasoning, on every path that reads a reply, with its stock template."""

import json
import random
import re

import pytest

from agent_r1 import AgentEnvLoop, BaseTool, Observation, ToolResponse, read_reply, register_flow, rollout
from agent_r1.chat.hermes import ToolCall
from agent_r1.flow.command_env import CommandEnv
from agent_r1.runs.transcript import transcript
from recipes.countdown import reward_fn as countdown
from recipes.gsm8k import reward_fn as gsm8k
from recipes.hotpotqa import reward_fn as hotpotqa
from tests.helpers.formats import FAMILIES, HERMES, answer, family_format
from tests.helpers.support import make_task, play, play_flow

ARGUMENTS = {"a": 2, "unit": "7"}
QUESTION = [{"role": "user", "content": "hello"}]


class Add(BaseTool):
    name, description = "add", "Adds."
    properties = {
        "a": {"type": "integer", "description": "A number."},
        "unit": {"type": "string", "description": "Its unit."},
    }
    parameters = {"type": "object", "properties": properties, "required": ["a"]}

    async def execute(self, args, row):
        row["seen"](args)
        return ToolResponse("the sum"), None, {}


class OneCommand(CommandEnv):
    def __init__(self):
        super().__init__(Add())

    async def step(self, action):
        await self.run_command(action)
        return Observation(text=""), 0.0, True, {}


@register_flow("one_command")
class OneCommandFlow(AgentEnvLoop):
    def __init__(self):
        super().__init__(OneCommand)


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def chat(stock_template, family):
    return family_format(stock_template, family)


def use_tools(chat, replies, *overrides):
    seen = []
    task = make_task(truth="5", seen=lambda args: seen.append(args))
    flow = f"agent={{default_agent_flow:agent_env_loop,flow_args:{{env_type:tool,tools:['{__name__}:Add']}}}}"
    settings = ["data={max_prompt_length:4000}", "custom_reward_function.path=recipes.gsm8k.reward_fn"]
    (episode,), prompts = play(chat, replies, [task], *settings, *(overrides or [flow]))
    assert episode.error is None, episode.traceback
    return episode, prompts, seen


def stock_second_prompt(stock_template, chat, family, thought):
    """By transformers alone, from the conversation in the layout that the template's authors give."""
    name, form, *_ = FAMILIES[family]
    arguments = json.dumps(ARGUMENTS) if "DeepSeek" in family else ARGUMENTS
    call = {"id": "000010000", "type": "function", "function": {"name": "add", "arguments": arguments}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    turn["thinking" if family in ("gpt-oss", "LFM2") else "reasoning_content"] = thought
    result = {"role": "tool", "name": "add", "tool_call_id": "000010000", "content": "the sum"}
    options = {"tools": [Add().schema], "add_generation_prompt": True, "tokenize": False}
    return chat.tokenizer.apply_chat_template([*QUESTION, turn, result], chat_template=stock_template(name), **options)


@pytest.mark.parametrize("special_tags", [True, False])
def test_a_call_runs_once_and_its_draft_never(stock_template, family, special_tags):
    chat = family_format(stock_template, family, special_tags)
    _, form, call, reasoning = FAMILIES[family]
    draft = HERMES if family == "gpt-oss" else call.replace("2", "9")
    replies = [reasoning.format(draft) + call, reasoning.format("No <tool_call> is needed.") + answer(family, "#### 5")]
    episode, prompts, seen = use_tools(chat, replies)
    assert chat.call_format.name == form and seen == [ARGUMENTS] and prompts[0].count("Adds.") == 1
    assert (len(episode.steps), episode.reward, episode.metrics["malformed_tool_calls"]) == (2, 1, 0)
    assert "".join(text for text, _ in transcript(episode, chat)).count('Call: add {"a": 2, "unit": "7"}') == 1
    assert use_tools(chat, replies, "agent.default_agent_flow=one_command")[2] == [ARGUMENTS]


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("Gemma 3", "Phi-4-mini", "SmolLM2")])
def test_the_second_prompt_is_the_stock_templates(stock_template, chat, family):
    _, _, call, reasoning = FAMILIES[family]
    thought = None if family == "Qwen2.5" else "I should add."
    replies = [(reasoning.format(thought) if thought else "") + call, answer(family, "5")]
    expected = stock_second_prompt(stock_template, chat, family, thought)

    @rollout
    async def agent(task, config):
        ask = config.async_client().chat.completions.create
        message = (await ask(model="", messages=QUESTION, tools=[Add().schema])).choices[0].message
        (used,) = message.tool_calls
        assert (used.function.name, json.loads(used.function.arguments)) == ("add", ARGUMENTS)
        assert (message.content, getattr(message, "reasoning_content", None)) == (None, thought)
        result = {"role": "tool", "tool_call_id": used.id, "content": "the sum"}
        await ask(model="", messages=[*QUESTION, message, result], tools=[Add().schema])

    (episode,), through_gateway = play_flow(chat, replies, agent, "data.max_prompt_length=4000")
    assert episode.error is None, episode.traceback
    for prompt in (use_tools(chat, replies)[1][1], through_gateway[1]):
        # DeepSeek's templates list no tools, so a system message does.
        assert re.sub(r"(?s)You can use these tools.*?(?=<｜User)", "", prompt) == expected


def test_the_gateway_gives_reasoning_and_content_apart(chat, family):
    @rollout
    async def agent(task, config):
        response = await config.async_client().chat.completions.create(
            model="", messages=QUESTION, tools=[Add().schema]
        )
        message = response.choices[0].message
        assert (message.reasoning_content, message.content, message.tool_calls) == ("No <tool_call>.", "Paris", None)

    reply = FAMILIES[family][3].format("No <tool_call>.") + answer(family, "Paris")
    (episode,), _ = play_flow(chat, [reply], agent, "data.max_prompt_length=4000")
    assert episode.error is None, episode.traceback


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "add"}}])
def test_a_forced_call_lands_outside_the_reasoning(chat, family, choice):
    whole = chat.write_call("add", ARGUMENTS)

    def go_on(prompt):
        assert "<think>" not in prompt.rpartition("hello")[2].rpartition("</think>")[2]
        return whole[max(size for size in range(1, len(whole)) if prompt.endswith(whole[:size])) :]

    @rollout
    async def agent(task, config):
        ask = config.async_client().chat.completions.create
        response = await ask(model="", messages=QUESTION, tools=[Add().schema], tool_choice=choice)
        assert [json.loads(call.function.arguments) for call in response.choices[0].message.tool_calls] == [ARGUMENTS]

    (episode,), _ = play_flow(chat, go_on, agent, "data.max_prompt_length=4000")
    assert episode.error is None, episode.traceback


def test_rewards_read_the_answer_and_not_the_reasoning(chat, family):
    _, _, call, reasoning = FAMILIES[family]

    def read(text):
        return chat.read([*chat.encode(text), 0], chat.encode(chat.render(QUESTION)), [Add().schema])

    def reply(thought, said):
        return read(reasoning.format(thought) + answer(family, said))

    puzzle = {"target": 9, "numbers": [1, 2, 3]}
    assert "<answer>(1+2)*3</answer>" in reply("hm", "<answer>(1+2)*3</answer>")
    assert countdown.compute_score("", reply("hm", "<answer>(1+2)*3</answer>"), puzzle) == 1
    assert countdown.compute_score("", reply("<answer>(1+2)*3</answer>", "I give up"), puzzle) == 0
    assert hotpotqa.compute_score("", reply("No <tool_call> is needed.", "Paris"), "Paris")["score"] == 1
    assert gsm8k.compute_score("", reply("#### 5", "I cannot say."), "5") == 0
    assert gsm8k.compute_score("", read(reasoning.format("hm") + call), "7") == 0
    unfinished = read(reasoning.partition("{}")[0] + "#### 5")
    assert unfinished.ended_in_reasoning and gsm8k.compute_score("", unfinished, "5") == 0


def test_a_prompt_may_still_teach_hermes(chat, family):
    reply = FAMILIES[family][3].format("hm") + answer(family, HERMES)
    _, prompts, seen = use_tools(chat, [reply, answer(family, "5")])
    assert seen == [ARGUMENTS] and "<tool_response>\nthe sum" in prompts[1]


def test_several_calls_and_a_broken_one_get_their_answers(chat, family):
    use = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    broken = {"type": "function", "function": {"name": "add", "arguments": '{"a": '}}
    for calls in ([use, use], [use, broken]):
        results = [{"role": "tool", "content": text} for text in ("first result", "second result")]
        prompt = chat.render(
            [*QUESTION, {"role": "assistant", "content": "So.", "tool_calls": calls}, *results], [Add().schema]
        )
        assert prompt.index("first result") < prompt.index("second result")


def test_any_text_can_be_read_and_answered(chat, family):
    _, _, call, reasoning = FAMILIES[family]
    pieces = [*re.split(r"(?=[<{\[(])|(?<=[>}])", call + reasoning), "[" * 2000, "9" * 5000, "\0", "1e999", "\\ud800"]
    rng = random.Random(0)
    for _ in range(60):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 12)))
        reply = chat.read(chat.encode(text), [5], [Add().schema])
        assert reply == text
        assert not reply.calls or "RESULT" in chat.render([*QUESTION, *reply.with_results(["RESULT"])], [Add().schema])


@pytest.mark.parametrize(
    ("text", "reasoning", "calls"),
    [
        (f"<think>{HERMES}</think>{HERMES}", HERMES, 1),
        (f"Well. <think>a</think> So. <think>{HERMES}</think>", f"a\n{HERMES}", 0),
        (f"hm</think>{HERMES}", "hm", 1),
        (f"<think>{HERMES}", HERMES, 0),
        ('<tool_call>[{"name": "add", "arguments": {"a": 2, "unit": "7"}}]</tool_call>', None, 1),
    ],
)
def test_a_plain_text_is_read_as_hermes(text, reasoning, calls):
    assert (read_reply(text).reasoning, list(read_reply(text).calls)) == (
        reasoning,
        [ToolCall("add", ARGUMENTS)] * calls,
    )


@pytest.mark.parametrize("tags", ["</think>", "<think>a</think>", "<think>"])
def test_reasoning_tags_in_an_argument_stay_there(tags):
    assert list(read_reply(HERMES.replace("7", tags)).calls) == [ToolCall("add", {"a": 2, "unit": tags})]


@pytest.mark.parametrize(("template", "like"), [("deepseekv3_v3", "DeepSeek V3"), ("lfm2", "LFM2")])
def test_a_template_that_writes_no_calls_still_gets_them_back(stock_template, template, like):
    chat = family_format(lambda _: stock_template(template), like)
    call = FAMILIES[like][2].replace("'", '"')
    _, prompts, seen = use_tools(chat, [call, "5"])
    assert seen == [ARGUMENTS] and prompts[1].startswith(prompts[0] + call) and "the sum" in prompts[1]
