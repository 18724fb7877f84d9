"""vLLM's own parsers read the spellings that tests/chat holds ours to."""

import json

import pytest

from tests.helpers import tiny
from tests.helpers.formats import ADD_TOOL, SPELLINGS, TAG


@pytest.mark.parametrize(("name", "text", "expected"), [each[1:] for each in SPELLINGS if each[1]])
def test_vllm_reads_the_same_calls(name, text, expected):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.tool_parsers import ToolParserManager

    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(sorted({tag for each in SPELLINGS for tag in TAG.findall(each[2])} | {"<|tool_call_end|>"}))
    request = ChatCompletionRequest(model="any", messages=[], tools=ADD_TOOL, tool_choice="auto")
    parser = ToolParserManager.get_tool_parser(name)(tokenizer, request.tools)
    # vLLM tells Mistral's two formats apart by the version of a real tokenizer.
    parser._is_pre_v11 = text.startswith("[TOOL_CALLS][")
    calls = [call.function for call in parser.extract_tool_calls(text, request).tool_calls]
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("add", each) for each in expected]
