"""Translating OpenAI's Responses API to and from chat completions."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from agent_r1.gateway.request import Json, Refusal

WITHOUT_EFFECT = ("include", "reasoning", "truncation", "max_tool_calls", "stream", "stream_options", "storage_routing")
TRANSLATED = ("input", "instructions", "previous_response_id", "text", "tools", "tool_choice", "max_output_tokens")


def to_chat(fields: Json, memory: MutableMapping[str, Any]) -> Json:
    chat = {name: value for name, value in fields.items() if name not in (*WITHOUT_EFFECT, *TRANSLATED)}
    # Instructions belong to one request, and are not carried on by previous_response_id.
    system = [{"role": "system", "content": fields["instructions"]}] if fields.get("instructions") else []
    chat |= {"messages": system + _conversation(fields, memory), "max_tokens": fields.get("max_output_tokens")}
    chat["tools"] = [_nested(tool, "tools") for tool in fields.get("tools", [])] or None
    match fields.get("tool_choice"):
        case {"type": "allowed_tools", "mode": mode, "tools": tools}:
            allowed = {"mode": mode, "tools": [_nested(tool, "tool_choice") for tool in tools]}
            chat["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
        case dict() as forced:
            chat["tool_choice"] = _nested(forced, "tool_choice")
        case word:
            chat["tool_choice"] = word
    if wanted := fields.get("text", {}).get("format"):
        chat["response_format"] = {"type": wanted["type"], "json_schema": wanted}
    return chat


def _nested(tool: Json, place: str) -> Json:
    if tool["type"] != "function":
        raise Refusal(f"Only function tools are supported, not '{tool['type']}'.", place, "unsupported_parameter")
    function = {name: tool[name] for name in ("name", "description", "parameters") if tool.get(name) is not None}
    return {"type": "function", "function": function}


def _conversation(fields: Json, memory: MutableMapping[str, Any]) -> list[Json]:
    if (previous := fields.get("previous_response_id")) and previous not in memory:
        message = f"The previous response '{previous}' is not one of this episode."
        raise Refusal(message, "previous_response_id", "previous_response_not_found")
    given, earlier = fields.get("input", []), memory[previous] if previous else []
    messages: list[Json] = []
    is_open = False

    def reply() -> Json:
        """The open assistant message, or a new one. Reasoning, text and calls are separate items of one turn."""
        if not is_open:
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    items: list[Any] = [{"role": "user", "content": given}] if isinstance(given, str) else given
    for item in items:
        kind = item.get("type", "message" if "role" in item else "item_reference")
        item = memory.get(item["id"], item) if kind == "item_reference" else item
        match item:
            case {"type": "reasoning"}:
                parts = item.get("content") or item.get("summary") or []
                reply()["reasoning_content"] = "\n".join(part["text"] for part in parts)
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
                function = {"name": name, "arguments": arguments}
                reply().setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
            case {"type": "function_call_output", "call_id": name, "output": output}:
                messages.append({"role": "tool", "tool_call_id": name, "content": output})
            case {"role": "assistant", "content": content}:
                is_open = is_open and not messages[-1]["content"]
                reply()["content"] = content
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": content})
            case _:
                raise Refusal(f"The input item {item!r:.80} is not supported.", "input")
        is_open = messages[-1]["role"] == "assistant"
    return earlier + messages


def from_chat(whole: Json, fields: Json, memory: MutableMapping[str, Any]) -> Json:
    (choice,) = whole["choices"]
    message, usage, is_cut = choice["message"], whole["usage"] or {}, choice["finish_reason"] == "length"
    output: list[Json] = []
    if reasoning := message.get("reasoning_content"):
        output.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]})
    if message.get("content") or not message.get("tool_calls"):
        text: Json = {"type": "output_text", "text": message.get("content") or "", "annotations": [], "logprobs": []}
        output.append({"type": "message", "role": "assistant", "content": [text]})
    output += [
        {"type": "function_call", "call_id": use["id"], **use["function"]} for use in message.get("tool_calls") or []
    ]
    output = [item | {"id": f"{whole['id']}-{number}", "status": "completed"} for number, item in enumerate(output)]
    memory[whole["id"]] = [*_conversation(fields, memory), message]
    memory.update({item["id"]: item for item in output})
    echoed = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "previous_response_id": None}
    return {
        **{name: fields.get(name, default) for name, default in echoed.items()},
        "id": whole["id"],
        "object": "response",
        "created_at": whole["created"],
        "model": whole["model"],
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": output,
        "usage": {
            "input_tokens": usage.get("prompt_tokens", 0),
            "output_tokens": usage.get("completion_tokens", 0),
            "total_tokens": usage.get("total_tokens", 0),
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def events(response: Json) -> list[Json]:
    begun: Json = response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    listed = [
        {"type": "response.created", "response": begun},
        *(event for index, item in enumerate(response["output"]) for event in _item_events(item, index)),
        {"type": f"response.{response['status']}", "response": response},
    ]
    return [event | {"sequence_number": number} for number, event in enumerate(listed)]


def _item_events(item: Json, index: int) -> Iterator[Json]:
    def event(kind: str, **more: Any) -> Json:
        return {"type": f"response.{kind}", "output_index": index, **more}

    if item["type"] == "function_call":
        yield event("output_item.added", item=item | {"arguments": "", "status": "in_progress"})
        yield event("function_call_arguments.delta", item_id=item["id"], delta=item["arguments"])
        yield event("function_call_arguments.done", item_id=item["id"], name=item["name"], arguments=item["arguments"])
    else:
        (part,), place = item["content"], {"item_id": item["id"], "content_index": 0}
        yield event("output_item.added", item=item | {"content": [], "status": "in_progress"})
        yield event("content_part.added", part=part | {"text": ""}, **place)
        yield event(f"{part['type']}.delta", delta=part["text"], logprobs=[], **place)
        yield event(f"{part['type']}.done", text=part["text"], logprobs=[], **place)
        yield event("content_part.done", part=part, **place)
    yield event("output_item.done", item=item)
