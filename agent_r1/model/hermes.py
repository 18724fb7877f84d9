"""The Hermes tool-call format: a JSON object {name, arguments} between <tool_call> tags."""

import json
from dataclasses import dataclass
from typing import Any

OPEN, CLOSE = "<tool_call>", "</tool_call>"
EXAMPLE = '{"name": "<tool name>", "arguments": {"<argument>": <value>}}'


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class MalformedCall:
    problem: str


def parse_calls(text: str) -> list[ToolCall | MalformedCall]:
    """Every call in a reply, in order. A call whose JSON is whole counts even without its closing tag."""
    calls: list[ToolCall | MalformedCall] = []
    position = 0
    while (start := text.find(OPEN, position)) >= 0:
        position = start + len(OPEN)
        body = text[position:].lstrip()
        try:
            # Decoding, and not a search for the closing tag, finds the end: an argument may contain the tags.
            content, length = json.JSONDecoder().raw_decode(body)
        except (ValueError, RecursionError):
            calls.append(MalformedCall("the call is not valid JSON"))
        else:
            position = len(text) - len(body) + length
            calls.append(_read_call(content))
    return calls


def _read_call(content: Any) -> ToolCall | MalformedCall:
    if not isinstance(content, dict) or not isinstance(content.get("name"), str):
        return MalformedCall('the call has no "name"')
    if not isinstance(content.get("arguments"), dict):
        return MalformedCall('the call needs "arguments" that are a JSON object')
    return ToolCall(content["name"], content["arguments"])


def describe_tools(schemas: list[dict[str, Any]]) -> str:
    """System text for chat templates that do not teach this format themselves."""
    listing = "\n".join(json.dumps(schema, ensure_ascii=False) for schema in schemas)
    return f"You can use these tools:\n<tools>\n{listing}\n</tools>\nTo use one, write:\n{OPEN}\n{EXAMPLE}\n{CLOSE}"


def format_results(results: list[str]) -> str:
    return "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)
