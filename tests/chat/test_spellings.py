"""What models really write, beside what their templates render. tests/on_vllm holds the same cases to vLLM."""

import json

import pytest

from agent_r1.chat.hermes import ToolCall
from agent_r1.gateway.reply import ClientReply
from agent_r1.gateway.request import parse
from tests.helpers.formats import ADD_TOOL, SPELLINGS, family_format


@pytest.mark.parametrize(("family", "parser", "text", "expected"), SPELLINGS)
def test_environments_and_clients_get_the_calls(stock_template, family, parser, text, expected):
    chat = family_format(stock_template, family)
    reply = chat.read(chat.encode(text), chat.encode("hello"), ADD_TOOL)
    assert list(map(repr, reply.calls)) == [repr(ToolCall("add", each)) for each in expected]
    request, _ = parse({"model": "x", "messages": [{"role": "user", "content": "hello"}], "tools": ADD_TOOL})
    assert [(name, json.loads(given)) for name, given in ClientReply(request, reply).calls] == [
        ("add", each) for each in expected
    ]
