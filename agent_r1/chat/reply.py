"""A reply's text, split into reasoning, content and calls."""

import json
from collections.abc import Sequence
from typing import Any

from agent_r1.chat import hermes
from agent_r1.chat.call_formats import HARMONY, HERMES, LLAMA, CallFormat, Reading, Tools, read_call_list, read_channels
from agent_r1.chat.hermes import Call, MalformedCall, ToolCall
from agent_r1.trajectory import Message

REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
CHANNEL_MARK = "<|channel|>"


class Reply(str):
    """A reply's text as the model wrote it, with its parsed parts as attributes. It works wherever a str does."""

    reasoning: str | None = None
    visible: str = ""
    """What follows the reasoning: the content and the calls, as they were written."""
    content: str = ""
    calls: Sequence[Call] = ()
    """The tool calls outside the reasoning."""
    opened: tuple[str, str] | None = None
    """The tags of the reasoning, if the prompt began it."""
    ended_in_reasoning = False
    is_hermes = True

    def strip(self, chars: str | None = None) -> str:
        return self._as(super().strip()) if chars is None else super().strip(chars)

    def lstrip(self, chars: str | None = None) -> str:
        return self._as(super().lstrip()) if chars is None else super().lstrip(chars)

    def rstrip(self, chars: str | None = None) -> str:
        return self._as(super().rstrip()) if chars is None else super().rstrip(chars)

    def without_reasoning(self) -> "Reply":
        return self._as(self.visible)

    def _as(self, text: str) -> "Reply":
        """Another text with the same parts. A plain one would be read again as Hermes, whatever the model writes."""
        reply = Reply(text)
        vars(reply).update(vars(self))
        return reply

    def with_results(self, results: list[str]) -> list[Message]:
        """This reply and its tool results, as messages. The last result may stand for several calls."""
        valid = [call for call in self.calls if isinstance(call, ToolCall)]
        if self.is_hermes or len(valid) < len(self.calls):
            return [{"role": "assistant", "content": self}, {"role": "user", "content": hermes.format_results(results)}]
        functions = [
            {"type": "function", "function": {"name": each.name, "arguments": each.arguments}} for each in valid
        ]
        turn: Message = {"role": "assistant", "content": self.content, "tool_calls": functions}
        answers = results + results[-1:] * (len(valid) - len(results))
        thought = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return [turn | thought, *({"role": "tool", "content": answer} for answer in answers)]


def read_reply(text: str) -> Reply:
    """The parts of a reply. One that the run sampled has them already; any other text is read as Hermes."""
    return text if isinstance(text, Reply) else parse(text, HERMES)


def describe_calls(reply: Reply) -> list[dict[str, str]]:
    """The reply's calls for display: each one's name and arguments, or its problem."""
    return [
        {"problem": call.problem}
        if isinstance(call, MalformedCall)
        else {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        for call in reply.calls
    ]


def open_reasoning(prompt: str) -> tuple[str, str] | None:
    """The tags of the reasoning that some templates begin in the prompt."""
    return next((tags for tags in REASONING_TAGS if prompt[-64:].rstrip().endswith(tags[0])), None)


def outside_reasoning(prompt: str, text: str) -> str:
    """The text, preceded by a closing tag if the prompt has opened reasoning."""
    if not (text and (tags := open_reasoning(prompt))):
        return text
    line_break = "\n" * prompt.endswith("\n")
    return f"{line_break}{tags[1]}{line_break * 2}{text}"


def parse(text: str, form: CallFormat, tools: Tools | None = None, opened: tuple[str, str] | None = None) -> Reply:
    reply = Reply(text)
    reply.opened = opened
    if text.lstrip().startswith((CHANNEL_MARK, HARMONY.opening.lstrip())) and CHANNEL_MARK in text:
        reply.reasoning, closed, (reply.content, reply.calls) = _guarded(read_channels, text) or (None, True, _TOO_DEEP)
        reply.visible = reply.content
    else:
        reply.reasoning, closed, reply.visible = _split_reasoning(text, form, opened)
        # Llama's calls are bare JSON, which without tools is an answer like any other.
        is_opened = form not in (HARMONY, LLAMA) and form.opening in reply.visible
        reading: Reading = "", []
        if is_opened:
            reading = _guarded(form.read, reply.visible, tools) or _TOO_DEEP
        elif tools and form.may_lack_opening:
            reading = _guarded(form.read, reply.visible, tools) or reading
        elif tools and form is HERMES:
            reading = _guarded(read_call_list, reply.visible) or _TOO_DEEP
        reply.content, reply.calls = reading if reading[1] else (reply.visible, [])
    reply.ended_in_reasoning, reply.is_hermes = not closed, form is HERMES
    # A prompt may teach Hermes, whatever the template does.
    if form is not HERMES or (CHANNEL_MARK in text and not reply.calls):
        content, calls = HERMES.read(reply.visible, tools)
        # GLM's parser would take a Hermes call's JSON for a name.
        has_own = _any_valid(reply.calls) and not (form.opening == HERMES.opening and _any_valid(calls[:1]))
        if not has_own and (_any_valid(calls) or (calls and not reply.calls)):
            reply.content, reply.calls, reply.is_hermes = content, calls, True
    return reply


_TOO_DEEP: tuple[str, list[Call]] = "", [MalformedCall("the call is nested too deeply, or holds too long a number")]


def _guarded(read: Any, *arguments: Any) -> Any:
    try:
        return read(*arguments)
    except (RecursionError, ValueError):
        return None


def _any_valid(calls: Sequence[Call]) -> bool:
    return any(isinstance(call, ToolCall) for call in calls)


def _split_reasoning(text: str, form: CallFormat, opened: tuple[str, str] | None) -> tuple[str | None, bool, str]:
    """The reasoning, whether it was closed, and the rest. Tags inside a call are part of its arguments."""
    tags = opened or next((tags for tags in REASONING_TAGS if tags[0] in text or tags[1] in text), None)
    if tags is None:
        return None, True, text
    opening, closing = tags

    def is_in_a_call(before: str) -> bool:
        return any(before.rfind(each.opening) > before.rfind(each.closing) for each in (form, HERMES))

    before, found, _ = text.partition(closing)
    if opened or (found and opening not in before and not is_in_a_call(before)):
        text = opening + text.lstrip().removeprefix(opening)
    thoughts: list[str] = []
    said, closed, position = "", True, 0
    while len(thoughts) < hermes.MAX_CALLS and (start := text.find(opening, position)) >= 0:
        said += text[position:start]
        position = start + len(opening)
        if is_in_a_call(said):
            said += opening
            continue
        thought, end, _ = text[position:].partition(closing)
        thoughts.append(thought.strip())
        closed, position = bool(end), position + len(thought) + len(end)
    if not thoughts:
        return None, True, text
    return "\n".join(thoughts), closed, (said + text[position:]).lstrip()
