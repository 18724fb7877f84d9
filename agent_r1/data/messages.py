"""Converting the message formats of data sets to the one layout that every chat template takes."""

import json
from typing import Any

from agent_r1.chat import hermes
from agent_r1.content import holds_images, text_of
from agent_r1.data.columns import require_unicode, with_known_names
from agent_r1.trajectory import Message

ROLES = ("system", "user", "assistant", "tool")
OTHER_ROLE_NAMES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "ai", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "environment"), "tool"),
}


def prompt_messages(prompt: Any, column: str = "prompt") -> list[Message]:
    """A prompt as a list of roles and contents, from text or from any usual spelling of messages."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list):
        raise ValueError(f"the column '{column}' must be text or a list of {{role, content}}, not {prompt!r:.60}.")
    return [read_message(each, column) for each in messages]


def read_message(given: Any, column: str) -> Message:
    """One message in the standard layout. Null fields are dropped: Arrow gives each message the fields of all."""
    if not isinstance(given, dict):
        raise ValueError(f"the column '{column}' must hold a list of {{role, content}}, but has {given!r:.60}.")
    named = with_known_names(given, ("role", "content", "from", "value"))
    message = {key: value for key, value in named.items() if value is not None}
    speaker = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    name = str(speaker).strip().lower()
    if (role := OTHER_ROLE_NAMES.get(name, name)) not in ROLES:
        raise ValueError(f"a message has the role {speaker!r:.30}, in the column '{column}'. Use: {', '.join(ROLES)}.")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if name == "function_call":
        calls, content = content, ""
    if content is None and not (role == "assistant" and (calls or "content" in named)):
        raise ValueError(f"a {role} message in the column '{column}' has no content. Give it a text.")
    message = {"role": role, "content": content if holds_images(content) else _text(content, role, column)} | message
    require_unicode(text_of(message["content"]), column)
    calls = _decoded(calls, "tool calls") if calls else []
    return message | ({"tool_calls": [*map(_call, calls if isinstance(calls, list) else [calls])]} if calls else {})


def _text(content: Any, role: str, column: str) -> str:
    if not isinstance(content, list | dict):
        return "" if content is None else str(content)
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if role == "tool" and not (parts and all(isinstance(part, dict) and "text" in part for part in parts)):
        return json.dumps(content, ensure_ascii=False, default=str)
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(
            f"the column '{column}' has a part that is neither text nor image: {content!r:.60}. Remove it."
        )
    return "\n".join(map(str, texts))


def _call(given: Any) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict):
        raise ValueError(f"a tool call must have a name and arguments, but is {given!r:.60}.")
    arguments = _decoded(_without_nulls(function.get("arguments") or {}), "arguments")
    (call,) = hermes.read_calls({"name": function.get("name"), "arguments": arguments})
    if isinstance(call, hermes.MalformedCall):
        raise ValueError(f"{call.problem}: {given!r:.80}.")
    return {"id": given.get("id"), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def read_tool(given: Any) -> dict[str, Any]:
    given = _decoded(given, "tools")
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise ValueError(f"a tool must be a JSON schema with a name, but is {given!r:.60}.")
    function = {key: _decoded(each, key) if key == "parameters" else each for key, each in function.items()}
    return _without_nulls((given if "function" in given else {"type": "function"}) | {"function": function})


def _decoded(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the {what} {value!r:.60} are not valid JSON ({error}).") from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(each) for key, each in value.items() if each is not None or key == "default"}
