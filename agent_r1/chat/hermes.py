"""The Hermes tool-call format: a JSON object {name, arguments} between <tool_call> tags."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

OPEN, CLOSE = "<tool_call>", "</tool_call>"
NAMED_CALL = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\\n]+)"\s*,\s*"arguments"\s*:\s*')
CALL_END = re.compile(rf"\s*\}}?\s*(?:{CLOSE})?")
MAX_CALLS = 256
"""Per reply. The rest stay text, since each costs a pass over the reply."""
MAX_NESTING = 100
EXAMPLE = '{"name": "<tool name>", "arguments": {"<argument>": <value>}}'
BEFORE_TOOLS, AFTER_TOOLS = "You can use these tools:\n<tools>\n", "\n</tools>\nTo use one, write:\n"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class MalformedCall:
    problem: str
    name: str | None = field(default=None, compare=False)
    text: str = field(default="", compare=False)
    """What stood in the place of the arguments."""


Call = ToolCall | MalformedCall


def parse_calls(text: str) -> list[ToolCall | MalformedCall]:
    """Every call in a reply, in order. A call whose JSON is whole counts even without its closing tag."""
    calls: list[ToolCall | MalformedCall] = []
    position = 0
    while len(calls) < MAX_CALLS and (start := text.find(OPEN, position)) >= 0:
        position = start + len(OPEN)
        body = text[position:].lstrip()
        try:
            # Decoding, and not a search for the closing tag, finds the end: an argument may contain the tags.
            content, length = json.JSONDecoder().raw_decode(body)
        except (ValueError, RecursionError):
            calls.append(MalformedCall("the call is not valid JSON"))
        else:
            position = len(text) - len(body) + length
            calls += read_calls(content)
    return calls[:MAX_CALLS]


def read_calls(content: Any) -> list[Call]:
    """Some models, SmolLM2 among them, write a list of calls between one pair of tags."""
    return [_read_call(each) for each in (content if isinstance(content, list) and content else [content])]


def _read_call(content: Any) -> ToolCall | MalformedCall:
    if not isinstance(content, dict) or not isinstance(content.get("name"), str):
        return MalformedCall('the call has no "name"')
    content = content | {"arguments": unquoted(content.get("arguments"))}
    if not isinstance(content["arguments"], dict):
        return MalformedCall('the call needs "arguments" that are a JSON object')
    if nests_too_deep(content):
        return MalformedCall(f"the call nests more than {MAX_NESTING} levels deep")
    try:
        text = json.dumps([content["name"], content["arguments"]], allow_nan=False, ensure_ascii=False)
    except ValueError:
        return MalformedCall("the call holds a number that is not finite")
    # JSON can spell half of a character, which no tokenizer or file takes. It becomes a question mark.
    return ToolCall(*json.loads(text.encode(errors="replace")))


def unquoted(arguments: Any) -> Any:
    """Granite 4 writes a call's arguments as JSON inside a string. Text stays text unless it is a JSON object."""
    if not isinstance(arguments, str):
        return arguments
    try:
        content = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments
    return content if isinstance(content, dict) else arguments


def nests_too_deep(value: Any) -> bool:
    """JSON that only just decodes would overflow the stack of whatever checks, copies or stores it next."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list)]
        if not containers:
            return False
        level = [member for container in containers for member in container]
    return True


def split_reply(text: str) -> tuple[str, list[tuple[str, str]]]:
    """A reply's prose, and each call's name and arguments. Arguments are the model's own text, valid JSON or not.

    A call without a readable name stays in the prose.
    """
    prose, calls = [], []
    kept_from = position = 0
    for _ in range(MAX_CALLS):
        if (start := text.find(OPEN, position)) < 0:
            break
        position = start + len(OPEN)
        if found := _named_call(text, position) or _whole_calls(text, position):
            more, end = found
            calls += more
            prose.append(text[kept_from:start].strip())
            kept_from = position = CALL_END.match(text, end).end()  # type: ignore[union-attr]
    return "\n".join(filter(None, [*prose, text[kept_from:].strip()])) if calls else text, calls


def _named_call(text: str, position: int) -> tuple[list[tuple[str, str]], int] | None:
    if not (head := NAMED_CALL.match(text, position)):
        return None
    try:
        arguments, end = json.JSONDecoder().raw_decode(text, head.end())
    except (ValueError, RecursionError):
        end = close if (close := text.find(CLOSE, head.end())) >= 0 else len(text)
        return [(head[1], text[head.end() : end].rstrip().removesuffix("}"))], end
    if isinstance(arguments, str) and isinstance(unquoted(arguments), dict):
        return [(head[1], arguments.encode(errors="replace").decode() or "{}")], end
    return [(head[1], text[head.end() : end])], end


def _whole_calls(text: str, position: int) -> tuple[list[tuple[str, str]], int] | None:
    try:
        content, end = json.JSONDecoder().raw_decode(text, len(text) - len(text[position:].lstrip()))
    except (ValueError, RecursionError):
        return None
    calls = read_calls(content)[:MAX_CALLS]
    named = [(call.name, json.dumps(call.arguments)) for call in calls if isinstance(call, ToolCall)]
    return (named, end) if len(named) == len(calls) and all(name.isprintable() for name, _ in named) else None


def join_reply(prose: str, calls: list[tuple[str, str]]) -> str:
    written = (f"{call_opening(name)} {arguments or '{}'}}}\n{CLOSE}" for name, arguments in calls)
    return "\n".join(filter(None, [prose, *written]))


WriteCall = Callable[[str, dict[str, Any]], str]


def write_call(name: str, arguments: dict[str, Any]) -> str:
    return join_reply("", [(name, json.dumps(arguments, ensure_ascii=False))])


def call_opening(name: str | None) -> str:
    """Up to the arguments or, without a name, up to the name. It ends where a token would: before the space."""
    return f'{OPEN}\n{{"name":' + ("" if name is None else f' {json.dumps(name, ensure_ascii=False)}, "arguments":')


def describe_tools(schemas: list[dict[str, Any]]) -> str:
    """System text for chat templates that do not teach this format themselves."""
    listing = "\n".join(json.dumps(schema, ensure_ascii=False) for schema in schemas)
    return f"{BEFORE_TOOLS}{listing}{AFTER_TOOLS}{OPEN}\n{EXAMPLE}\n{CLOSE}"


def format_results(results: list[str]) -> str:
    return "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)


def read_results(text: str) -> list[str]:
    return [part.rpartition("\n</tool_response>")[0] for part in text.split("<tool_response>\n")[1:]]
