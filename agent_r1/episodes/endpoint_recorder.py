"""An episode's handle on a model behind an external endpoint."""

from collections.abc import Mapping
from functools import partial
from numbers import Integral
from typing import Any

from agent_r1.backends.protocols.sampler import SamplingParams
from agent_r1.chat import hermes
from agent_r1.chat.format import Tools, with_system_text
from agent_r1.chat.reply import read_reply
from agent_r1.content import marked, unmarked
from agent_r1.flow.base import AgentFlowStep, Prompt, PromptTooLongError
from agent_r1.images import read_image
from agent_r1.services.endpoint import Endpoint, RequestRejected, request_settings
from agent_r1.trajectory import Step


class EndpointRecorder:
    """The Recorder of an external endpoint, for flows that call `generate`. Its steps hold text and no tokens."""

    unused_calls = 0
    write_call = staticmethod(hermes.write_call)

    def __init__(
        self, endpoint: Endpoint, params: SamplingParams, template_arguments: Mapping[str, Any], fetches_images: bool
    ) -> None:
        self._fetches_images = fetches_images
        self._extra = {"chat_template_kwargs": template_arguments} if template_arguments else {}
        self._endpoint = endpoint
        self._params = params
        self._given: list[AgentFlowStep] = []
        self.sampling_params = params.for_flows()

    async def generate(self, prompt: Prompt, sampling_params: Mapping[str, Any], tools: Tools | None) -> AgentFlowStep:
        messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if messages and isinstance(messages[0], Integral):
            raise TypeError("This flow sends token ids, which a remote endpoint does not take. Use a local model.")
        messages, images = marked(messages, partial(read_image, may_fetch=self._fetches_images))
        kept = {"messages": unmarked(messages, images), "tools": tools}
        messages = with_system_text(messages, hermes.describe_tools(tools)) if tools else messages
        messages = unmarked(messages, images, portable=True)
        fields = request_settings(self._params) | {"messages": messages} | self._extra
        fields["max_tokens"] = min(self._params.max_tokens, sampling_params.get("max_tokens", self._params.max_tokens))
        if stop := sampling_params.get("stop", self._params.stop):
            fields["stop"] = stop
        try:
            choice, _ = await self._endpoint.complete(fields)
        except RequestRejected as error:
            if error.code == "context_length_exceeded":
                raise PromptTooLongError(str(error)) from None
            raise
        text, truncated = choice["message"].get("content") or "", choice["finish_reason"] == "length"
        self._given.append(AgentFlowStep([], [], text=read_reply(text), truncated=truncated, extra_fields=kept))
        return self._given[-1]

    def steps_so_far(self) -> list[AgentFlowStep]:
        return self._given

    def verified(self, step: AgentFlowStep) -> Step:
        messages, tools = step.extra_fields.get("messages", []), step.extra_fields.get("tools")
        return Step(model_response=step.text, chat_completions=messages, tools=tools, truncated=step.truncated)

    def close(self) -> None:
        pass
