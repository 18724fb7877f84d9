"""The Hermes tool-call format: a JSON object {name, arguments} between <tool_call> tags."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

OPEN, CLOSE = "<tool_call>", "</tool_call>"
NAMED_CALL = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\\n]+)"\s*,\s*"arguments"\s*:\s*')
TAG = re.compile(f"{OPEN}|{CLOSE}")
CALL_END = re.compile(rf"\s*\}}?\s*(?:{CLOSE})?")
MAX_CALLS = 256
"""The most calls that are parsed in a reply. The rest stay text, since each costs a pass over the reply."""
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


class Parsed(NamedTuple):
    prose: str
    calls: list[Call]
    spelled: list[tuple[str, str]]
    """Each call's name, and its arguments as the model wrote them, valid JSON or not. One without a readable name is
    not among these, and stays in the prose."""


def parse(text: str) -> Parsed:
    """Every call in a reply, in order. A call whose JSON is whole counts even without its closing tag."""
    prose, calls, spelled = [], list[Call](), []
    kept_from = position = 0
    while len(calls) < MAX_CALLS and (start := text.find(OPEN, position)) >= 0:
        own, written, position = _read_block(text, start + len(OPEN))
        calls += own
        if written:
            spelled += written
            prose.append(text[kept_from:start].strip())
            kept_from = position = CALL_END.match(text, position).end()  # type: ignore[union-attr]
    rest = "\n".join(filter(None, [*prose, text[kept_from:].strip()])) if spelled else text
    return Parsed(rest, calls[:MAX_CALLS], spelled[:MAX_CALLS])


def _read_block(text: str, position: int) -> tuple[list[Call], list[tuple[str, str]], int]:
    """The calls that follow an opening tag, their spellings, and where they end."""
    whole = _json_at(text, position)
    calls: list[Call] = read_calls(whole[0]) if whole else [MalformedCall("the call is not valid JSON")]
    if not (head := NAMED_CALL.match(text, position)):
        named = [(call.name, json.dumps(call.arguments)) for call in calls if isinstance(call, ToolCall)]
        is_readable = len(named) == len(calls) and all(name.isprintable() for name, _ in named)
        return calls, named if is_readable else [], whole[1] if whole else position
    if not (found := _json_at(text, head.end())):
        end = tag.start() if (tag := TAG.search(text, head.end())) else len(text)
        return calls, [(head[1], text[head.end() : end].rstrip().removesuffix("}"))], end
    arguments, end = found
    is_quoted = isinstance(arguments, str) and isinstance(unquoted(arguments), dict)
    written = (arguments.encode(errors="replace").decode() or "{}") if is_quoted else text[head.end() : end]
    return calls, [(head[1], written)], whole[1] if whole else end


def _json_at(text: str, position: int) -> tuple[Any, int] | None:
    """The JSON value at `position` and its end, or None. It ignores closing tags, which an argument may hold."""
    try:
        return json.JSONDecoder().raw_decode(text, len(text) - len(text[position:].lstrip()))
    except (ValueError, RecursionError):
        return None


def read_calls(content: Any) -> list[Call]:
    """The calls in decoded JSON: one, or a list, which models such as SmolLM2 write between one pair of tags."""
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
    """The arguments, decoded if they are a JSON object inside a string, as Granite 4 writes them."""
    if not isinstance(arguments, str):
        return arguments
    try:
        content = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments
    return content if isinstance(content, dict) else arguments


def nests_too_deep(value: Any) -> bool:
    """Whether the value nests deeper than MAX_NESTING, and could overflow the stack of whatever handles it next."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list)]
        if not containers:
            return False
        level = [member for container in containers for member in container]
    return True


def join_reply(prose: str, calls: list[tuple[str, str]]) -> str:
    written = (f"{call_opening(name)} {arguments or '{}'}}}\n{CLOSE}" for name, arguments in calls)
    return "\n".join(filter(None, [prose, *written]))


WriteCall = Callable[[str, dict[str, Any]], str]
"""A function that writes a call in some model's format, such as an environment's `write_call`."""


def write_call(name: str, arguments: dict[str, Any]) -> str:
    """A tool call in the Hermes format."""
    return join_reply("", [(name, json.dumps(arguments, ensure_ascii=False))])


def call_opening(name: str | None) -> str:
    """A call's text up to its arguments or, without a name, up to the name. It ends before the space, as tokens do."""
    return f'{OPEN}\n{{"name":' + ("" if name is None else f' {json.dumps(name, ensure_ascii=False)}, "arguments":')


def describe_tools(schemas: list[dict[str, Any]]) -> str:
    """System text for chat templates that do not teach this format themselves."""
    listing = "\n".join(json.dumps(schema, ensure_ascii=False) for schema in schemas)
    return f"{BEFORE_TOOLS}{listing}{AFTER_TOOLS}{OPEN}\n{EXAMPLE}\n{CLOSE}"


def format_results(results: list[str]) -> str:
    return "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)


def read_results(text: str) -> list[str]:
    return [part.rpartition("\n</tool_response>")[0] for part in text.split("<tool_response>\n")[1:]]
