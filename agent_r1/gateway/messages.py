"""Translating Anthropic's Messages API to and from chat completions."""

import json
from collections.abc import Iterator, MutableMapping
from typing import Any

from agent_r1.chat import hermes
from agent_r1.gateway.request import Json, Refusal

WITHOUT_EFFECT = (
    "thinking",
    "cache_control",
    "inference_geo",
    "speed",
    "diagnostics",
    "context_management",
    "stream",
    "thread",
)
TRANSLATED = ("system", "messages", "tools", "tool_choice", "stop_sequences", "output_config", "output_format")
KEPT_BY_THREADS = ("system", "tools")
CHOICES = {"auto": "auto", "any": "required", "none": "none"}
ERROR_TYPES = {404: "not_found_error", 413: "request_too_large", 500: "api_error"}
DELTAS = {"text": "text_delta", "thinking": "thinking_delta"}


def to_chat(fields: Json, memory: MutableMapping[str, Any]) -> Json:
    fields = _with_thread(fields, memory)
    chat = {name: value for name, value in fields.items() if name not in (*WITHOUT_EFFECT, *TRANSLATED)}
    system = [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
    chat["messages"] = system + [turn for message in fields["messages"] for turn in _turns(message)]
    chat |= {"tools": list(map(_function, fields.get("tools", []))) or None, "stop": fields.get("stop_sequences")}
    if choice := fields.get("tool_choice"):
        chat["tool_choice"] = CHOICES.get(choice["type"]) or {"type": "function", "function": {"name": choice["name"]}}
        chat["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    if wanted := fields.get("output_config", {}).get("format") or fields.get("output_format"):
        chat["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": wanted["schema"]}}
    return chat


def _with_thread(fields: Json, memory: MutableMapping[str, Any]) -> Json:
    """The request with the earlier turns of the thread that it continues. The SDK's tool runner sends only new ones."""
    if not (previous := fields.get("thread", {}).get("previous_message_id")):
        return fields
    if previous not in memory:
        raise Refusal(f"The previous message '{previous}' is not one of this episode.", "thread", status=404)
    return memory[previous] | fields | {"messages": memory[previous]["messages"] + fields.get("messages", [])}


def _function(tool: Json) -> Json:
    if "input_schema" not in tool:
        raise Refusal(f"Only tools with an input_schema are supported, not '{tool.get('type')}'.", "tools")
    described = {name: tool[name] for name in ("name", "description") if name in tool}
    return {"type": "function", "function": described | {"parameters": tool["input_schema"]}}


def _turns(message: Json) -> Iterator[Json]:
    content = message["content"]
    turn: Json = {"role": message["role"], "content": []}
    for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        match block["type"]:
            case "tool_result":
                yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": block.get("content")}
            case "tool_use":
                text = json.dumps(block["input"], ensure_ascii=False)
                use = {"id": block["id"], "type": "function", "function": {"name": block["name"], "arguments": text}}
                turn.setdefault("tool_calls", []).append(use)
            case "thinking" | "redacted_thinking":
                turn["reasoning_content"] = block.get("thinking")
            case _:
                turn["content"].append(block)
    if turn["content"] or turn["role"] == "assistant":
        yield turn


def from_chat(whole: Json, fields: Json, memory: MutableMapping[str, Any]) -> Json:
    (choice,) = whole["choices"]
    message, usage = choice["message"], whole["usage"] or {}
    uses, unreadable = [], []
    for use in message.get("tool_calls") or []:
        name, text = use["function"]["name"], use["function"]["arguments"]
        if (arguments := _as_object(text)) is None:
            unreadable.append((name, text))
        else:
            uses.append({"type": "tool_use", "id": use["id"], "name": name, "input": arguments})
    # This API has no place for arguments that are no JSON object, so such a call stays text.
    text = hermes.join_reply(message.get("content") or "", unreadable) if unreadable else message.get("content") or ""
    thinking = message.get("reasoning_content")
    blocks = [{"type": "thinking", "thinking": thinking, "signature": "unsigned"}] if thinking else []
    blocks += [{"type": "text", "text": text}] if text or not uses else []
    if "thread" in fields:
        asked = _with_thread(fields, memory)
        turns = [*asked["messages"], {"role": "assistant", "content": blocks + uses}]
        memory[whole["id"]] = {name: asked[name] for name in KEPT_BY_THREADS if name in asked} | {"messages": turns}
    return {
        "id": whole["id"],
        "type": "message",
        "role": "assistant",
        "model": whole["model"],
        "stop_sequence": None,
        "content": blocks + uses,
        "stop_reason": "max_tokens" if choice["finish_reason"] == "length" else "tool_use" if uses else "end_turn",
        "usage": {"input_tokens": usage.get("prompt_tokens", 0), "output_tokens": usage.get("completion_tokens", 0)},
    }


def _as_object(text: str) -> Json | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def events(message: Json) -> list[Json]:
    listed: list[Json] = [{"type": "message_start", "message": message | {"content": [], "stop_reason": None}}]
    empty: Json
    for index, block in enumerate(message["content"]):
        if (kind := block["type"]) == "tool_use":
            empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            empty, delta = {kind: ""}, {"type": DELTAS[kind], kind: block[kind]}
        listed += [
            {"type": "content_block_start", "index": index, "content_block": block | empty},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    return [*listed, {"type": "message_delta", "delta": ending, "usage": message["usage"]}, {"type": "message_stop"}]


def error(refusal: Refusal) -> Json:
    kind = ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(refusal)}}
