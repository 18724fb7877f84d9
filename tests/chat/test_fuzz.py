"""Seeded random texts, built from the pieces that each parser looks for, and the cases that fuzzing has found."""

import asyncio
import json
import random
from fractions import Fraction

import pytest

from agent_r1 import Action
from agent_r1.chat import hermes
from agent_r1.chat.call_formats import LLAMA
from agent_r1.chat.reply import parse as parse_reply
from agent_r1.chat.reply import read_reply
from agent_r1.data.task_writer import _task_in
from agent_r1.gateway.request import Refusal, parse, read_body
from recipes.countdown import reward_fn as countdown
from recipes.countdown.env.stepwise import StepwiseCountdown
from recipes.countdown.expression import evaluate
from recipes.gsm8k import reward_fn as gsm8k
from recipes.hotpotqa import reward_fn as hotpotqa

ANYWHERE = ["0", "1", "2", "9" * 40, " ", "\n", "x", "é", "٣", "²", "\0", "{", "}", "-", ".", "\\"]
MARKS = ["<answer>", "</answer>", "\\boxed{"]
ARITHMETIC = [*MARKS, *"()[]+*/=×", "\\frac", "\\left"]
CALL = hermes.OPEN + '{"name": "a", "arguments": '
KEYS = [
    *("role", "content", "text", "tool_calls", "function", "name", "arguments"),
    *("tools", "tool_choice", "stop", "metadata", "anchor", "n", "\ud800"),
]


def texts(pieces, count=1500):
    rng = random.Random(0)
    return ["".join(rng.choices([*ANYWHERE, *pieces * 2], k=rng.randrange(16))) for _ in range(count)]


def json_value(rng, depth=3):
    match rng.randrange(3) if depth else 0:
        case 0:
            return rng.choice([None, True, -1, 10**30, 0.5, float("nan"), "", "required", '"}</tool_call>é', *KEYS])
        case 1:
            return [json_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return json_object(rng, depth - 1)


def json_object(rng, depth=3):
    return {rng.choice(KEYS): json_value(rng, depth) for _ in range(rng.randrange(3))}


def expression(rng, depth):
    """A text, its value and its numbers."""
    if depth == 0 or rng.random() < 0.3:
        number = rng.randrange(12)
        return str(number), Fraction(number), [number]
    (left, a, first), (right, b, second) = expression(rng, depth - 1), expression(rng, depth - 1)
    symbol = rng.choice("+-*/")
    value = None if None in (a, b) else {"+": a + b, "-": a - b, "*": a * b, "/": a / b if b else None}[symbol]
    forms = {"*": ["(L*R)", "[L \\times R]"], "/": ["(L ÷ R)", "\\dfrac{L}{R}"], "+": ["(L + R)"], "-": ["{L−R}"]}
    return rng.choice(forms[symbol]).replace("L", left).replace("R", right), value, first + second


def test_an_expression_has_the_value_of_its_tree():
    rng = random.Random(0)
    for text, value, numbers in (expression(rng, 4) for _ in range(500)):
        assert evaluate(text) == (value, numbers), text


def test_countdown_scores_any_reply_and_a_last_answer_wins():
    truth = {"target": 3, "numbers": [1, 2]}
    for text in texts(ARITHMETIC):
        assert countdown.compute_score("", text, truth) in (0, 0.1, 1), text
        assert countdown.compute_score("", text + "<answer>1+2</answer>", truth) == 1, text


def test_stepwise_countdown_takes_any_move():
    async def play():
        for text in texts(ARITHMETIC):
            env = StepwiseCountdown("short")
            await env.reset(target=3, nums=[0, 1, 2])
            _, reward, done, info = await env.step(Action(text, token_ids=[]))
            assert reward == 0 and done == info["illegal_move"], text

    asyncio.run(play())


def test_gsm8k_scores_any_reply_and_a_last_box_wins():
    for text in [*texts(["####", "\\boxed{", "\\frac{", ",000", "/", "$", "=", "{,}"]), "9" * 1_000_001 + "/1"]:
        assert gsm8k.compute_score("", text, "7") == 0, text[:200]
        assert gsm8k.compute_score("", text + "\nSo\n\\boxed{7}", "7") == 1, text[:200]


def test_hotpotqa_scores_any_reply_and_a_last_answer_wins():
    for text in texts([*MARKS, "the", " a ", "yes", "\u0301", "\u0f73"]):
        assert 0 <= hotpotqa.compute_score("", text, "x é")["f1"] <= 1, text
        assert hotpotqa.compute_score("", text + "<answer>X e\u0301</answer>", "x é")["score"] == 1, text


def is_stored_whole(value):
    return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode()) == value


def test_any_reply_gives_calls_that_can_be_stored_and_hides_no_earlier_call():
    first = CALL + '{"b": 1}}' + hermes.CLOSE
    pieces = [hermes.OPEN, hermes.CLOSE, CALL, CALL + '{"a":', '"\\ud800"', "NaN", "1e999", "}}", "[", '"']
    for text in texts(pieces, 5000):
        calls = hermes.parse(text).calls
        assert bool(calls) == (hermes.OPEN in text) and all(is_stored_whole(vars(call)) for call in calls), text
        assert hermes.parse(first + text).calls == [hermes.ToolCall("a", {"b": 1}), *calls], text
        assert is_stored_whole(hermes.join_reply(*hermes.parse(text)[::2])), text


def test_a_reply_that_was_joined_splits_into_its_parts():
    rng = random.Random(0)
    for _ in range(500):
        calls = [(rng.choice("aé"), json.dumps(json_object(rng))) for _ in range(rng.randrange(3))]
        assert hermes.parse(hermes.join_reply("Hm.", calls))[::2] == ("Hm.", calls)


@pytest.mark.parametrize("depth", [hermes.MAX_NESTING - 2, hermes.MAX_NESTING - 1, 900, 100_000])
def test_nesting_is_taken_up_to_the_limit(depth):
    nested, fits = "[" * depth + "]" * depth, depth + 2 <= hermes.MAX_NESTING
    text = f'{hermes.OPEN}{{"arguments": {{"a": {nested}}}, "name": "a"}}'
    assert isinstance(hermes.parse(text).calls[0], hermes.ToolCall) == bool(hermes.parse(text).spelled) == fits
    assert is_served(f'{{"messages": [{{"role": "user"}}], "metadata": {{"anchor": {nested}}}}}'.encode()) == fits


def is_served(body):
    try:
        request, _ = parse(read_body(body))
        request.check_sampling()
    except Refusal as refusal:
        json.dumps(refusal.body, ensure_ascii=False).encode()
        return False
    json.dumps([request.plain_messages(), request.anchor], ensure_ascii=False).encode()
    return True


def test_any_request_is_served_or_refused():
    rng, served = random.Random(0), 0
    for _ in range(2000):
        messages = [{"role": rng.choice(["user", "assistant", "tool"])} | json_object(rng) for _ in range(2)]
        body = json.dumps({"messages": messages} | json_object(rng)).encode()
        served += is_served(body)
        cut = rng.randrange(len(body))
        is_served(body[:cut] + rng.randbytes(1) + body[cut + 1 :])
    assert 100 < served < 1900


def test_any_reply_gives_a_generated_task_that_can_be_stored_and_the_last_one_wins():
    for text in texts(['{"question": "q", "answer":', '"\\ud800"}', '"a"}', "[", '"']):
        assert is_stored_whole(_task_in(text)), text
        assert _task_in(text + '{"question": " Why? ", "answer": 7}') == {"question": "Why?", "answer": "7"}, text


def test_a_stripped_reply_keeps_the_calls_of_its_own_format():
    reply = parse_reply(' {"name": "add", "parameters": {"a": 1}}\n', LLAMA, [{"function": {"name": "add"}}])
    for text in (reply.strip(), reply.lstrip().rstrip()):
        assert text == str(reply).strip() and [(each.name, each.arguments) for each in read_reply(text).calls] == [
            ("add", {"a": 1})
        ]
