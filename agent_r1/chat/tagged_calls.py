"""Parsing calls whose arguments are bare text between tags, so that only the tool's schema gives their types."""

import json
import re
from typing import Any

from agent_r1.chat import hermes
from agent_r1.chat.hermes import Call, MalformedCall

Tools = list[dict[str, Any]]
Reading = tuple[str, list[Call]]
"""A parsed reply: its prose and its calls."""
NOT_WELL_FORMED = "the call is not well formed"
QWEN_FUNCTION = re.compile(r"<function=([^<>\n]+)>")
QWEN_PARAMETER = re.compile(r"<parameter ?= ?([^<>\n]+)>")
GLM_KEY = re.compile(r"<arg_key>([^<>]*)</arg_key>\s*<arg_value>")
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def read_qwen(text: str, tools: Tools | None) -> Reading:
    """Parse Qwen's XML calls. Qwen3-Coder often leaves out `<tool_call>`, and now and then a `</parameter>`."""
    prose, *parts = QWEN_FUNCTION.split(text, hermes.MAX_CALLS)
    calls: list[Call] = []
    for name, rest in zip(parts[::2], parts[1::2], strict=True):
        body, end, _ = rest.rpartition("</function>" if "</function>" in rest else hermes.CLOSE)
        _, *pairs = QWEN_PARAMETER.split(body)
        texts = {key.strip(): _until("</parameter>", value).strip() for key, value in _paired(pairs)}
        calls.append(typed_call(name.strip(), texts, tools) if end else MalformedCall(NOT_WELL_FORMED, name, rest))
    prose, opened, rest = prose.partition(hermes.OPEN)
    return prose.strip(), calls or [MalformedCall(NOT_WELL_FORMED, text=rest)] * bool(opened)


def read_glm(text: str, tools: Tools | None) -> Reading:
    prose, *parts = text.split(hermes.OPEN, hermes.MAX_CALLS)
    calls: list[Call] = []
    for part in parts:
        name, *pairs = GLM_KEY.split(body := _until(hermes.CLOSE, part))
        is_whole = all("</arg_value>" in value for value in pairs[1::2]) and (pairs or hermes.CLOSE in part)
        if is_whole and re.fullmatch(r"[^\s<>]+", name := name.strip()):
            texts = {key.strip(): _until("</arg_value>", value) for key, value in _paired(pairs)}
            calls.append(typed_call(name, texts, tools))
        else:
            calls.append(MalformedCall(NOT_WELL_FORMED, text=body))
    return prose.strip(), calls


def typed_call(name: str, arguments: dict[str, Any], tools: Tools | None, guesses: bool = True) -> Call:
    """A call with its arguments converted to the types in the tool's schema.

    A value that fits no type of its parameter stays as it is, for the tool's own check to name. With `guesses`, a text
    whose parameter has no known type is read as JSON if it can be.
    """
    functions = (tool.get("function", tool) for tool in tools or [])
    schema = next((each.get("parameters") for each in functions if each.get("name") == name), None) or {}
    known = schema.get("properties") or {}
    typed = {key: _typed(value, _types(known.get(key), schema), guesses) for key, value in arguments.items()}
    (call,) = hermes.read_calls({"name": name, "arguments": typed})
    return call


def _types(schema: Any, root: dict[str, Any], depth: int = 5) -> set[str]:
    if not isinstance(schema, dict) or not depth:
        return set()
    own = schema.get("type") or []
    others = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key) or []]
    others.append((root.get("$defs") or {}).get(str(schema.get("$ref")).rpartition("/")[2]))
    found = {own} if isinstance(own, str) else set(own)
    if any(isinstance(choice, str) for choice in schema.get("enum") or []):
        found.add("string")
    return found.union(*(_types(each, root, depth - 1) for each in others))


def _typed(value: Any, types: set[str], guesses: bool) -> Any:
    if not isinstance(value, str):
        return json.dumps(value) if isinstance(value, int | float) and types - {"null"} == {"string"} else value
    word = value.strip().lower()
    if "null" in types and word == "null":
        return None
    if types & {"integer", "number"} and re.fullmatch(r"[+-]?[0-9]{1,1000}", word):
        return int(word)
    if "boolean" in types and word in BOOLEANS:
        return BOOLEANS[word]
    if not (types or guesses):
        return value
    try:
        decoded = json.loads(value)
    except (ValueError, RecursionError):
        return value
    kind = {float: "number", list: "array", dict: "object"}.get(type(decoded))
    return value if "string" in types and kind not in types else decoded


def _until(tag: str, text: str) -> str:
    """The text up to the tag's last occurrence, since a value may itself hold the tag."""
    return text.rpartition(tag)[0] if tag in text else text


def _paired(items: list[str]) -> list[tuple[str, str]]:
    return list(zip(items[::2], items[1::2], strict=True))
