"""The ways in which model families write tool calls. Each is read as leniently as vLLM's parser for it reads it."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from agent_r1.chat import hermes
from agent_r1.chat.hermes import Call, MalformedCall, ToolCall
from agent_r1.chat.tagged_calls import NOT_WELL_FORMED, Reading, Tools, read_glm, read_qwen, typed_call

FIRST_TAG = 0x110000
CALL_LIST = re.compile(r"(?:<\|tool_call\|>|\bfunctools)\s*(?=\[\s*\{)")
"""How Granite 3 and Phi-4-mini begin a list of calls, whichever format the prompt has taught."""
BARE_RECIPIENT = re.compile(
    r"(<\|(?:start\|>assistant|channel\|>\w+) to=)(?!functions\.|(?:assistant|python|browser|container)\b)"
)


@dataclass(frozen=True)
class CallFormat:
    name: str
    opening: str
    closing: str
    read: Callable[[str, Tools | None], Reading]
    """Parses a reply, without its reasoning, into its prose and its calls."""
    turn_ends: tuple[str, ...] = ()
    """Tokens with which the model hands over to the tool."""
    may_lack_opening: bool = False
    """Whether a call counts without its opening tag, when tools are offered."""


class _Spelling:
    """A stand-in tokenizer for the parsers of `renderers`, with an id for each character and each tag.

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
    """Convert a `renderers` result to prose and calls. Wrong types and unknown tools are left to the caller."""
    calls = []
    for call in parsed.tool_calls[: hermes.MAX_CALLS]:
        if call.name and isinstance(call.arguments, dict) and call.status != "malformed_structure":
            calls.append(_checked(call.name, call.arguments))
        else:
            text = call.arguments if isinstance(call.arguments, str) else call.raw
            calls.append(MalformedCall(NOT_WELL_FORMED, call.name, text))
    return parsed.content, calls


def _deepseek(text: str, tools: Tools | None) -> Reading:
    from renderers.parsing import parse_deepseek_v3

    spelling = _Spelling(**_DEEPSEEK_TAGS)
    return _from_library(parse_deepseek_v3(spelling, spelling.encode(text), stop_ids=set(), **spelling.ids))


def _llama(text: str, tools: Tools | None) -> Reading:
    """Parse Llama 3's calls: every JSON object with a name and parameters, wherever it stands."""
    calls: list[Call] = []
    prose, position = text, 0
    for _ in range(0 if hermes.OPEN in text else hermes.MAX_CALLS):
        if (start := text.find("{", position)) < 0:
            break
        try:
            content, position = json.JSONDecoder().raw_decode(text, start)
        except ValueError:
            position = start + 1
            continue
        if "name" in content and content.keys() & {"parameters", "arguments"}:
            prose = prose if calls else text[:start].replace("<|python_tag|>", "").strip()
            calls += _listed(content)
    return prose, calls


def _listed(content: Any) -> list[Call]:
    """Calls as JSON objects, whose arguments may be called parameters, or be left out."""
    members = content if isinstance(content, list) else [content]
    return hermes.read_calls(
        [{"arguments": each.get("parameters", {})} | each if isinstance(each, dict) else each for each in members]
    )


def read_call_list(text: str) -> Reading:
    if not (opening := CALL_LIST.search(text)):
        return text, []
    try:
        calls = _listed(json.JSONDecoder().raw_decode(text, opening.end())[0])
    except ValueError:
        calls = [MalformedCall("the call is not valid JSON", text=text[opening.end() :])]
    return text[: opening.start()].strip(), calls[: hermes.MAX_CALLS]


def _gemma(text: str, tools: Tools | None) -> Reading:
    from renderers.gemma4 import Gemma4Renderer

    spelling = _Spelling(opening="<|tool_call>", closing="<tool_call|>")
    if text.rstrip().endswith("}") and text.rfind("<|tool_call>") > text.rfind("<tool_call|>"):
        text += "<tool_call|>"
    prose, calls = _from_library(Gemma4Renderer(spelling).parse_response(spelling.encode(text), tools=tools))
    return prose, [
        typed_call(call.name, call.arguments, tools, guesses=False) if isinstance(call, ToolCall) else call
        for call in calls
    ]


def read_channels(text: str) -> tuple[str | None, bool, Reading]:
    """Parse a gpt-oss (Harmony) reply into its reasoning, whether that was closed, and its prose and calls."""
    from renderers.parsing import parse_gpt_oss

    names = ("return", "call", "start", "end", "channel", "message", "constrain")
    spelling = _Spelling(**{name: f"<|{name}|>" for name in names})
    whole = BARE_RECIPIENT.sub(r"\1functions.", f"<|start|>assistant{text}")
    parsed = parse_gpt_oss(spelling, spelling.encode(whole), **spelling.ids)
    return parsed.reasoning_content, parsed.reasoning_complete, _from_library(parsed)


def _json_after(opening: str, head: str) -> Callable[[str, Tools | None], Reading]:
    """A parser for calls that follow `opening`: a name that `head` matches and JSON arguments, or a JSON list."""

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
                calls += [_checked(named[1], content)] if named else _listed(content)
        return prose.removesuffix("<｜tool▁calls▁begin｜>").strip(), calls

    return read


def _python_calls(name: str, opening: str, closing: str, may_lack_opening: bool = False) -> CallFormat:
    """A format of Python-style calls such as `add(a=1)`, in a list or a line each. They are parsed, and never run."""

    def read(text: str, tools: Tools | None) -> Reading:
        prose, *parts = text.split(opening, hermes.MAX_CALLS)
        if not parts:
            # Without tags, only the tools' names tell calls from an answer in Python.
            calls, offered = (
                _parse_python(text.strip()),
                [tool.get("function", tool).get("name") for tool in tools or []],
            )
            return ("", calls) if all(call.name and call.name in offered for call in calls) else (text, [])
        return prose.strip(), [call for part in parts for call in _parse_python(part.partition(closing)[0].strip())]

    return CallFormat(name, opening, closing, read, (), may_lack_opening)


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


def _statements(source: str) -> list[ast.stmt]:
    try:
        return ast.parse(source).body
    except IndentationError:
        return ast.parse("\n".join(map(str.strip, source.splitlines()))).body


def _parse_python(source: str) -> list[Call]:
    try:
        with warnings.catch_warnings(action="ignore"):
            lines: list[Any] = [_JsonConstants().visit(line) for line in _statements(source)]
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


_DEEPSEEK_TAGS = {
    name: f"<｜{name.replace('_', '▁')}｜>"
    for name in ("tool_calls_begin", "tool_calls_end", "tool_call_begin", "tool_call_end", "tool_sep")
}
_DEEPSEEK = _DEEPSEEK_TAGS["tool_calls_begin"], "▁end｜>"

HERMES = CallFormat("Hermes", hermes.OPEN, hermes.CLOSE, lambda text, _: hermes.parse(text)[:2])
HARMONY = CallFormat("Harmony", " to=functions.", "}", lambda text, _: read_channels(text)[2], ("<|call|>",))
LLAMA = CallFormat("Llama 3", '{"name"', "}", _llama, ("<|eom_id|>", "<|eot_id|>"), may_lack_opening=True)
LFM2 = _python_calls("LFM2", "<|tool_call_start|>", "<|tool_call_end|>")
DEEPSEEK = CallFormat("DeepSeek V3", *_DEEPSEEK, _deepseek)
FORMATS = (
    HERMES,
    CallFormat("Qwen XML", hermes.OPEN, hermes.CLOSE, read_qwen, may_lack_opening=True),
    CallFormat("GLM", hermes.OPEN, hermes.CLOSE, read_glm, ("<|observation|>",)),
    DEEPSEEK,
    CallFormat("DeepSeek V3.1", *_DEEPSEEK, _json_after(_DEEPSEEK_TAGS["tool_call_begin"], r"([^\s<]+)<｜tool▁sep｜>")),
    CallFormat(
        "Mistral", "[TOOL_CALLS]", "}", _json_after("[TOOL_CALLS]", r"([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\]|(?=\{))")
    ),
    CallFormat("Mistral 7B", "[TOOL_CALLS]", "]", _json_after("[TOOL_CALLS]", r"(?!)")),
    CallFormat("Gemma 4", "<|tool_call>", "<tool_call|>", _gemma, ("<|tool_response>",)),
    HARMONY,
    LFM2,
    _python_calls("OLMo 3", "<function_calls>", "</function_calls>", may_lack_opening=True),
    LLAMA,
)
