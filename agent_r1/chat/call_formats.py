"""The ways in which model families write tool calls. The `renderers` library reads those that it knows."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from agent_r1.chat import hermes
from agent_r1.chat.hermes import Call, MalformedCall

Tools = list[dict[str, Any]]
Reading = tuple[str, list[Call]]
"""The prose, and the calls."""
FIRST_TAG = 0x110000
NO_REASONING = {"think_id": -1, "think_end_id": -2}


@dataclass(frozen=True)
class CallFormat:
    name: str
    opening: str
    closing: str
    read: Callable[[str, Tools | None], Reading]
    """From a reply without its reasoning."""
    turn_ends: tuple[str, ...] = ()
    """Tokens with which the model hands over to the tool."""


class _Spelling:
    """A tokenizer for the library's parsers, with an id for each character and each tag.

    So they read a tag whether the model's tokenizer has a token for it or the model spelled it out.
    """

    unk_token_id = None

    def __init__(self, **tags: str) -> None:
        self._tags = list(tags.values())
        self._pattern = re.compile("|".join([*map(re.escape, self._tags), "."]), re.DOTALL)
        self.ids = {f"{name}_id": FIRST_TAG + number for number, name in enumerate(tags)}

    def convert_tokens_to_ids(self, token: str) -> int:
        if token not in self._tags:
            self._tags.append(token)
        return FIRST_TAG + self._tags.index(token)

    def encode(self, text: str, **_: Any) -> list[int]:
        return [
            ord(piece) if len(piece) == 1 else self.convert_tokens_to_ids(piece)
            for piece in self._pattern.findall(text)
        ]

    def decode(self, ids: Iterable[int], **_: Any) -> str:
        return "".join(chr(each) if each < FIRST_TAG else self._tags[each - FIRST_TAG] for each in ids)


def _checked(name: Any, arguments: Any) -> Call:
    (call,) = hermes.read_calls({"name": name, "arguments": arguments})
    return call


def _from_library(parsed: Any) -> Reading:
    """An argument of the wrong type, or an unknown tool, is left to whoever has the tools: their advice is better."""
    calls = []
    for call in parsed.tool_calls[: hermes.MAX_CALLS]:
        if call.name and isinstance(call.arguments, dict) and call.status != "malformed_structure":
            calls.append(_checked(call.name, call.arguments))
        else:
            text = call.arguments if isinstance(call.arguments, str) else call.raw
            calls.append(MalformedCall("the call is not well formed", call.name, text))
    return parsed.content, calls


def _library(parser: str, takes: tuple[str, ...] = (), **tags: str) -> Callable[[str, Tools | None], Reading]:
    def read(text: str, tools: Tools | None) -> Reading:
        from renderers import parsing

        spelling = _Spelling(**tags)
        optional = {name: value for name, value in {"tools": tools, **NO_REASONING}.items() if name in takes}
        ids = spelling.encode(text.removeprefix("<|python_tag|>"))
        return _from_library(getattr(parsing, parser)(spelling, ids, stop_ids=set(), **spelling.ids, **optional))

    return read


def _gemma(text: str, tools: Tools | None) -> Reading:
    from renderers.gemma4 import Gemma4Renderer

    spelling = _Spelling(opening="<|tool_call>", closing="<tool_call|>")
    return _from_library(Gemma4Renderer(spelling).parse_response(spelling.encode(text), tools=tools))


def read_channels(text: str) -> tuple[str | None, bool, Reading]:
    """gpt-oss's reply is a series of messages. Also gives the reasoning, and whether it came to an end."""
    from renderers.parsing import parse_gpt_oss

    names = ("return", "call", "start", "end", "channel", "message", "constrain")
    spelling = _Spelling(**{name: f"<|{name}|>" for name in names})
    parsed = parse_gpt_oss(spelling, spelling.encode(f"<|start|>assistant{text}"), **spelling.ids)
    return parsed.reasoning_content, parsed.reasoning_complete, _from_library(parsed)


def _json_after(opening: str, head: str) -> Callable[[str, Tools | None], Reading]:
    """Each call is its name, which `head` finds, and then its arguments. Or a list of whole calls follows `opening`."""

    def read(text: str, tools: Tools | None) -> Reading:
        prose, *parts = text.split(opening, hermes.MAX_CALLS)
        calls: list[Call] = []
        for part in parts:
            named = re.match(head, part)
            body = part[named.end() if named else 0 :].strip()
            try:
                content = json.JSONDecoder().raw_decode(body)[0]
            except ValueError:
                calls.append(MalformedCall("the call is not valid JSON", named and named[1], body))
            else:
                calls += [_checked(named[1], content)] if named else hermes.read_calls(content)
        return prose.removesuffix("<｜tool▁calls▁begin｜>").strip(), calls

    return read


def _python_calls(name: str, opening: str, closing: str) -> CallFormat:
    """Calls such as `add(a=1)`, in a list or a line each. They are parsed, and never run."""

    def read(text: str, tools: Tools | None) -> Reading:
        prose, *parts = text.split(opening, hermes.MAX_CALLS)
        return prose.strip(), [call for part in parts for call in _parse_python(part.partition(closing)[0].strip())]

    return CallFormat(name, opening, closing, read)


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


def _parse_python(source: str) -> list[Call]:
    try:
        with warnings.catch_warnings(action="ignore"):
            lines: list[Any] = [_JsonConstants().visit(line) for line in ast.parse(source).body]
        nodes = [node for line in lines for node in getattr(line.value, "elts", [line.value])]
        if not nodes or any(node.args for node in nodes):
            raise ValueError
        values = ({each.arg: ast.literal_eval(each.value) for each in node.keywords} for node in nodes)
        return [_checked(ast.unparse(node.func), own) for node, own in zip(nodes, values, strict=True)]
    except (SyntaxError, ValueError, TypeError, AttributeError, MemoryError):
        return [MalformedCall("a call needs a name, and arguments that are named and plain values", text=source)]


def write_lfm2_call(name: str, arguments: dict[str, Any]) -> str:
    listed = ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
    return f"{LFM2.opening}[{name}({listed})]{LFM2.closing}"


def write_deepseek_call(name: str, arguments: dict[str, Any]) -> str:
    call = f"function<｜tool▁sep｜>{name}\n```json\n{json.dumps(arguments, ensure_ascii=False)}\n```"
    return f"{DEEPSEEK.opening}<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"


_TYPED = ("tools", *NO_REASONING)
_TAGGED = {"tool_call": hermes.OPEN, "tool_call_end": hermes.CLOSE}
_GLM_TAGS = {f"arg_{part}{end}": f"<{'/' * bool(end)}arg_{part}>" for part in ("key", "value") for end in ("", "_end")}
_DEEPSEEK_TAGS = {
    name: f"<｜{name.replace('_', '▁')}｜>"
    for name in ("tool_calls_begin", "tool_calls_end", "tool_call_begin", "tool_call_end", "tool_sep")
}
_DEEPSEEK = _DEEPSEEK_TAGS["tool_calls_begin"], "▁end｜>"

HERMES = CallFormat(
    "Hermes", hermes.OPEN, hermes.CLOSE, lambda text, _: (hermes.split_reply(text)[0], hermes.parse_calls(text))
)
HARMONY = CallFormat("Harmony", " to=functions.", "}", lambda text, _: read_channels(text)[2], ("<|call|>",))
LLAMA = CallFormat("Llama 3", '{"name"', "}", _library("parse_llama_3"), ("<|eom_id|>", "<|eot_id|>"))
LFM2 = _python_calls("LFM2", "<|tool_call_start|>", "<|tool_call_end|>")
DEEPSEEK = CallFormat("DeepSeek V3", *_DEEPSEEK, _library("parse_deepseek_v3", (), **_DEEPSEEK_TAGS))
FORMATS = (
    HERMES,
    CallFormat("Qwen XML", hermes.OPEN, hermes.CLOSE, _library("parse_qwen35", _TYPED, **_TAGGED)),
    CallFormat(
        "GLM", hermes.OPEN, hermes.CLOSE, _library("parse_glm", _TYPED, **_TAGGED, **_GLM_TAGS), ("<|observation|>",)
    ),
    DEEPSEEK,
    CallFormat("DeepSeek V3.1", *_DEEPSEEK, _json_after(_DEEPSEEK_TAGS["tool_call_begin"], r"([\w.-]+)<｜tool▁sep｜>")),
    CallFormat("Mistral", "[TOOL_CALLS]", "}", _json_after("[TOOL_CALLS]", r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]")),
    CallFormat("Mistral 7B", "[TOOL_CALLS]", "]", _json_after("[TOOL_CALLS]", r"(?!)")),
    CallFormat("Gemma 4", "<|tool_call>", "<tool_call|>", _gemma, ("<|tool_response>",)),
    HARMONY,
    LFM2,
    _python_calls("OLMo 3", "<function_calls>", "</function_calls>"),
    LLAMA,
)
