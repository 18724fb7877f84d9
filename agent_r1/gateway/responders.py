"""Answering a chat request: from the run's own model, or from another endpoint."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from jinja2 import TemplateError

from agent_r1.backends.protocols.sampler import SamplingParams
from agent_r1.chat import hermes
from agent_r1.chat.call_formats import HERMES
from agent_r1.chat.format import ChatFormat, Tools, with_system_text
from agent_r1.chat.reply import Reply, parse, read_reply
from agent_r1.content import unmarked
from agent_r1.flow.base import AgentFlowStep, Prompt
from agent_r1.gateway import structured
from agent_r1.gateway.reply import ClientReply
from agent_r1.gateway.request import LEFT_OFF, SET_BY_THE_RUN, ChatRequest, FunctionUse, Refusal
from agent_r1.services.endpoint import Endpoint, request_settings
from agent_r1.trajectory import Message, Step

ANSWERED_HERE = ("stream", "stream_options", "metadata", "model")


class Recorder(Protocol):
    """An episode's handle on the policy."""

    @property
    def sampling_params(self) -> dict[str, Any]: ...

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: Mapping[str, Any],
        tools: Tools | None,
        prefill: str,
        seed: str | None,
        template_arguments: Mapping[str, Any] | None,
    ) -> AgentFlowStep: ...

    def verified(self, step: AgentFlowStep) -> Step: ...


@dataclass(frozen=True)
class Answer:
    step: Step
    choice: dict[str, Any]
    usage: dict[str, Any] | None
    tool_calls: int = 0
    malformed_calls: int = 0
    misfit: str | None = None
    """How the reply fails the JSON schema that was asked for, if it does."""


class OwnModel:
    """Answers one episode's chat requests by sampling from the policy."""

    def __init__(self, recorder: Recorder, chat: ChatFormat, notify: Callable[[str], None]) -> None:
        self._recorder = recorder
        self._chat = chat
        self._notify = notify
        self._sampled_as: dict[str, str] = {}
        """Each reply as it was sampled, by the text that the client will echo for it, so that its tokens are kept."""
        self._arguments: dict[str | None, str] = {}
        """Each tool call's arguments as they were given to the client, by the call's id."""
        self._asked: Counter[str] = Counter()
        self._latest: dict[int, list[Message]] = {}

    async def answer(self, request: ChatRequest, fields: dict[str, Any], trajectory: int) -> Answer:
        request.check_sampling()
        self._respell_arguments(request)
        ours = self._recorder.sampling_params
        used = {name: ours[name] for name in SET_BY_THE_RUN} | LEFT_OFF
        if others := [name for name, value in used.items() if fields.get(name, value) != value]:
            self._notify(f"The flow asks for its own {' and '.join(others)}, but the run's settings decide sampling.")
        if self._chat.call_format is HERMES:
            messages = request.plain_messages(lambda echo: self._sampled_as.get(echo, echo))
        else:
            messages = [message.structured() for message in request.messages]
        if schema := structured.wanted_schema(fields.get("response_format")):
            messages = with_system_text(messages, structured.instruction(schema))
        messages = self._latest[trajectory] = _sharing(self._latest.get(trajectory, []), messages)
        # Not by order of arrival, which would differ from run to run.
        asked = f"{trajectory}/{messages[-1]['content']}"
        self._asked[asked] += 1
        sampled = await self._generate(request, messages, fields.get("tools"), f"{asked}/{self._asked[asked]}")

        parts = self._cut_at_stop(read_reply(sampled.text), request, fields.get("tools"))
        reply, step = ClientReply(request, parts), self._recorder.verified(sampled)
        self._sampled_as[hermes.join_reply(reply.content, reply.calls)] = parts.visible
        step.model_response, step.chat_completions = parts.without_reasoning(), unmarked(messages, request._images)
        choice: dict[str, Any] = reply.choice(step.truncated) | {
            "logprobs": self._logprobs(step) if request.logprobs else None
        }
        self._arguments |= {use["id"]: use["function"]["arguments"] for use in choice["message"].get("tool_calls", [])}
        sizes = {"prompt_tokens": len(step.prompt), "completion_tokens": len(step.response_ids)}
        parsed = parts.calls if request.takes_calls else []
        malformed = sum(isinstance(call, hermes.MalformedCall) for call in parsed)
        misfit = structured.misfit(reply.content, schema) if schema and not reply.calls else None
        return Answer(step, choice, sizes | {"total_tokens": sum(sizes.values())}, len(parsed), malformed, misfit)

    def _respell_arguments(self, request: ChatRequest) -> None:
        """Restore the text of tool call arguments that the client reformatted, so that the turn keeps its tokens."""
        for use in (use for message in request.messages for use in message.tool_calls or []):
            echoed, given = use.function.arguments, self._arguments.get(use.id, use.function.arguments)
            with suppress(ValueError, RecursionError):
                if echoed != given and json.loads(echoed) == json.loads(given):
                    use.function.arguments = given

    async def _generate(self, request: ChatRequest, messages: list[Message], tools: Any, seed: str) -> AgentFlowStep:
        ours = self._recorder.sampling_params
        only_one = request.takes_calls and not request.parallel_tool_calls and self._chat.call_format is HERMES
        limit = request.max_completion_tokens or request.max_tokens or ours["max_tokens"]
        # A call that is drafted in the reasoning must not end the reply.
        only_one = only_one and "</think>" not in self._chat.tokenizer.chat_template
        params = {"max_tokens": limit, "stop": [*ours["stop"], *request.stop, *[hermes.CLOSE] * only_one]}
        rest = params, tools, self._prefill(request), seed, request.chat_template_kwargs
        try:
            try:
                return await self._recorder.generate(unmarked(messages, request._images), *rest)
            except TemplateError:
                # Some templates insist that roles alternate.
                return await self._recorder.generate(unmarked(_joined(messages), request._images), *rest)
        except TemplateError as error:
            raise Refusal(f"The model's chat template refuses these messages: {error}", "messages") from error

    def _prefill(self, request: ChatRequest) -> str:
        """The opening of a forced tool call, or "". It ends the prompt, so it is never trained."""
        if isinstance(request.tool_choice, FunctionUse):
            return self._chat.call_opening(request.tool_choice.function.name)
        return self._chat.call_opening(None) if request.tool_choice == "required" else ""

    def _cut_at_stop(self, reply: Reply, request: ChatRequest, tools: Any) -> Reply:
        prefill = self._prefill(request)
        start = reply.find(prefill) + len(prefill)
        ends = [at for stop in request.stop if (at := reply.find(stop, start)) >= 0]
        return parse(reply[: min(ends)], self._chat.call_format, tools, reply.opened) if ends else reply

    def _logprobs(self, step: Step) -> dict[str, Any]:
        texts = (self._chat.decode([token], keep_special=True) for token in step.response_ids)
        pairs = zip(texts, step.logprobs, strict=True)
        return {"content": [{"token": text, "logprob": p, "bytes": None, "top_logprobs": []} for text, p in pairs]}


def _sharing(earlier: list[Message], messages: list[Message]) -> list[Message]:
    """The messages, reusing the equal objects of `earlier`. It saves memory, as each step keeps its whole request."""
    return [old if old == new else new for old, new in zip(earlier, messages, strict=False)] + messages[len(earlier) :]


def _joined(messages: list[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] != "tool" and "tool_calls" not in joined[-1]:
            message = message | {"content": f"{joined.pop()['content']}\n\n{message['content']}"}
        joined.append(message)
    return joined


@dataclass(frozen=True)
class OtherModel:
    """Answers chat requests from another endpoint. Its steps hold text and no tokens, so they are never trained."""

    endpoint: Endpoint
    params: SamplingParams | None = None
    """The run's sampling parameters, if the endpoint stands in for the policy. None for a role's own endpoint."""
    template_arguments: Mapping[str, Any] | None = None

    async def answer(self, request: ChatRequest, fields: dict[str, Any], trajectory: int) -> Answer:
        if fields.get("n", 1) != 1:
            raise Refusal("Each call is one step, so n must be 1. Make several calls.", "n", "unsupported_parameter")
        dropped = (*ANSWERED_HERE, *((*SET_BY_THE_RUN, *LEFT_OFF) if self.params else ()))
        passed_on = {name: value for name, value in fields.items() if name not in dropped}
        passed_on["messages"] = unmarked(fields["messages"], request._images, portable=True)
        if self.params:
            limit = "max_completion_tokens" if "max_completion_tokens" in fields else "max_tokens"
            passed_on[limit] = min(self.params.max_tokens, getattr(request, limit) or self.params.max_tokens)
            passed_on |= request_settings(self.params)
            if self.params.stop:
                passed_on["stop"] = [*self.params.stop, *request.stop]
        if self.template_arguments:
            passed_on["chat_template_kwargs"] = {**self.template_arguments, **request.chat_template_kwargs}
        choice, usage = await self.endpoint.complete(passed_on)
        functions = [call["function"] for call in choice["message"].get("tool_calls") or []]
        calls = [(function["name"], function["arguments"]) for function in functions]
        step = Step(
            model_response=hermes.join_reply(choice["message"].get("content") or "", calls),
            chat_completions=unmarked(request.plain_messages(), request._images),
            tools=fields.get("tools"),
            truncated=choice["finish_reason"] == "length",
            by_policy=self.params is not None,
        )
        return Answer(step, choice, usage)
