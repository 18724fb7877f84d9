"""A sampled reply as a chat completion, whole or as a stream."""

import json
import secrets
import time
from typing import Any

from agent_r1.chat import hermes
from agent_r1.chat.reply import Reply
from agent_r1.gateway.request import ChatRequest


class ClientReply:
    """A reply's reasoning, content and tool calls for the client. Arguments that are not valid JSON stay as sampled."""

    def __init__(self, request: ChatRequest, reply: Reply) -> None:
        self.reasoning, self.content = reply.reasoning, reply.visible
        self.calls: list[tuple[str, str]] = []
        if request.takes_calls and reply.is_hermes and hermes.OPEN in reply.visible:
            self.content, _, self.calls = hermes.parse(reply.visible)
        elif request.takes_calls:
            self.calls = [(call.name, _arguments(call)) for call in reply.calls if call.name]
            self.content = reply.content if self.calls else reply.visible
        self.calls = self.calls[: None if request.parallel_tool_calls else 1]

    def choice(self, truncated: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": self.content or (None if self.calls else "")}
        if self.reasoning is not None:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": {"name": n, "arguments": a}}
                for n, a in self.calls
            ]
        ending = "length" if truncated else "tool_calls" if self.calls else "stop"
        return {"index": 0, "message": message, "finish_reason": ending}


def _arguments(call: hermes.Call) -> str:
    return json.dumps(call.arguments, ensure_ascii=False) if isinstance(call, hermes.ToolCall) else call.text


def completion(call_id: str, model: str, choice: dict[str, Any], usage: dict[str, Any] | None) -> dict[str, Any]:
    header = {"id": call_id, "object": "chat.completion", "created": int(time.time()), "model": model}
    return header | {"choices": [choice], "usage": usage}


def event_stream(whole: dict[str, Any], with_usage: bool) -> str:
    """A chat completion as server-sent events: the message as one delta, then its finish reason, then the usage."""
    (choice,) = whole["choices"]
    delta = dict(choice["message"])
    if delta.get("tool_calls"):
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
    chunk = whole | {"object": "chat.completion.chunk", "usage": None}
    events = [
        chunk | {"choices": [{"index": 0, "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}]},
        chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        *([chunk | {"choices": [], "usage": whole["usage"]}] if with_usage else []),
    ]
    return "".join(f"data: {line}\n\n" for line in [*map(json.dumps, events), "[DONE]"])
