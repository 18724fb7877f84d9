"""How a chat template writes tool calls and reasoning, found by having it write some and reading them back."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError

from agent_r1.chat import hermes
from agent_r1.chat.call_formats import (
    DEEPSEEK,
    FORMATS,
    HARMONY,
    LFM2,
    CallFormat,
    Tools,
    write_deepseek_call,
    write_lfm2_call,
)
from agent_r1.trajectory import Message

Render = Callable[[list[Message], Tools | None], str]
QUESTION = {"role": "user", "content": "probe question"}
RESULT = {"role": "tool", "content": "probe result"}
CALL = hermes.ToolCall("probe_tool", {"count": 7, "place": "probe place"})
_PROPERTIES = {"count": {"type": "integer", "description": "a"}, "place": {"type": "string", "description": "b"}}
_FUNCTION = {"name": CALL.name, "description": "c", "parameters": {"type": "object", "properties": _PROPERTIES}}
TOOLS = [{"type": "function", "function": _FUNCTION}]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class TemplateProfile:
    """How a chat template with its own tool-call format takes and writes calls and reasoning."""

    form: CallFormat
    takes_json_text: bool = False
    own_writer: hermes.WriteCall | None = None
    """The function that writes calls, for a template that takes results but cannot write calls itself."""
    takes_several_calls: bool = True
    reasoning_field: str = REASONING_FIELDS[0]

    def adapted(self, messages: list[Message]) -> list[Message]:
        """The messages, converted from OpenAI's layout of calls and results to the one that the template takes."""
        adapted: list[Message] = []
        position = 0
        while position < len(messages):
            turn, end = dict(messages[position]), position + 1
            if thought := turn.pop(REASONING_FIELDS[0], None):
                turn[self.reasoning_field] = thought
            while turn.get("tool_calls") and end < len(messages) and messages[end]["role"] == "tool":
                end += 1
            calls, results = turn.pop("tool_calls", None), messages[position + 1 : end]
            adapted += self._exchange(turn, calls, results, len(adapted)) if calls else [turn]
            position = end
        return adapted

    def _exchange(self, turn: Message, calls: list[Any], results: list[Message], number: int) -> list[Message]:
        order = {call["id"]: at for at, call in enumerate(calls) if call.get("id")}
        texts = [each["content"] for each in sorted(results, key=lambda each: order.get(each.get("tool_call_id"), 0))]
        named = [(call["function"]["name"], as_object(call["function"].get("arguments"))) for call in calls]
        content = turn.get("content") or ""
        if any(isinstance(arguments, str) for _, arguments in named):
            written = hermes.join_reply(content, [(name, _as_text(arguments)) for name, arguments in named])
            answers: list[Message] = [{"role": "user", "content": hermes.format_results(texts)}] if texts else []
            return [turn | {"content": written}, *answers]
        if self.own_writer:
            written = content + "".join(self.own_writer(*call) for call in named)
            return [turn | {"content": written}, *(RESULT | {"content": text} for text in texts)]
        if self.form is HARMONY and content:
            # Its template has no place for both.
            turn[self.reasoning_field], content = f"{turn.get(self.reasoning_field, '')}\n{content}".strip(), ""
        turn["content"] = content
        # Mistral's templates insist on ids of nine letters or digits.
        ids = [f"{number % 10**5:05d}{at:04d}" for at in range(len(named))]
        uses = [
            {"id": own, "type": "function", "function": self._function(*call)}
            for own, call in zip(ids, named, strict=True)
        ]
        answers = [
            {"role": "tool", "name": name, "tool_call_id": own, "content": text}
            for own, (name, _), text in zip(ids, named, texts, strict=False)
        ]
        if self.takes_several_calls:
            return [turn | {"tool_calls": uses}, *answers]
        turns: list[Message] = [turn, *[{"role": "assistant", "content": ""}] * (len(uses) - 1)]
        return [
            each for at, use in enumerate(uses) for each in (turns[at] | {"tool_calls": [use]}, *answers[at : at + 1])
        ]

    def _function(self, name: str, arguments: Any) -> dict[str, Any]:
        return {"name": name, "arguments": _as_text(arguments) if self.takes_json_text else arguments}

    def write_call(self, render: Render, name: str, arguments: dict[str, Any]) -> str:
        if self.own_writer:
            return self.own_writer(name, arguments)
        text = self.written(render, [hermes.ToolCall(name, arguments)])
        call = re.split(r"\[TOOL_RESULTS]|<｜end▁of▁sentence｜>|probe result", text[text.index(self.form.opening) :])[0]
        return call[: call.rindex(self.form.closing) + len(self.form.closing)]

    def written(self, render: Render, calls: list[hermes.ToolCall], **more: str) -> str:
        """What the template makes of these calls and their results, or nothing if it refuses them."""
        uses = [{"function": {"name": call.name, "arguments": call.arguments}} for call in calls]
        messages: list[Message] = [QUESTION, {"role": "assistant", "tool_calls": uses, **more}, *[RESULT] * len(calls)]
        return attempt(render, self.adapted(messages), TOOLS).rpartition(QUESTION["content"])[2]


def attempt(render: Render, messages: list[Message], tools: Tools | None) -> str:
    try:
        return render(messages, tools)
    except (TemplateError, TypeError):
        return ""


def find_profile(render: Render) -> TemplateProfile | None:
    for takes_json_text in (False, True):
        text = TemplateProfile(FORMATS[0], takes_json_text).written(render, [CALL])
        for form in FORMATS:
            if form.opening in text and _reads_back(profile := TemplateProfile(form, takes_json_text), render):
                return _refined(profile, render)
    if re.search(r"List of tools: (<\|tool_list_start\|>)?\[", attempt(render, [QUESTION], TOOLS)):
        return TemplateProfile(LFM2, own_writer=write_lfm2_call)
    # The first DeepSeek V3 template writes calls only beside a content of None, which transformers drops.
    if "<｜tool▁output▁begin｜>" in attempt(render, [QUESTION, {"role": "assistant", "content": ""}, RESULT], None):
        return TemplateProfile(DEEPSEEK, own_writer=write_deepseek_call)
    return None


def _reads_back(profile: TemplateProfile, render: Render) -> bool:
    try:
        return profile.form.read(profile.write_call(render, CALL.name, CALL.arguments), TOOLS)[1] == [CALL]
    except ValueError:
        return False


def _refined(profile: TemplateProfile, render: Render) -> TemplateProfile:
    several = "second place" in profile.written(render, [CALL, replace(CALL, arguments={"place": "second place"})])
    keeping = (
        field
        for field in REASONING_FIELDS
        if "probe thought"
        in replace(profile, reasoning_field=field).written(render, [CALL], reasoning_content="probe thought")
    )
    return replace(profile, takes_several_calls=several, reasoning_field=next(keeping, REASONING_FIELDS[0]))


def as_object(arguments: Any) -> Any:
    """A call's arguments as a dict. Text stays text unless it is a JSON object."""
    return hermes.unquoted(arguments or {})


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
