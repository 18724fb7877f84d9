"""One episode's handle on the model. It records each call, so that only sampled tokens can be trained on."""

import asyncio
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from agent_r1.backends.protocols.sampler import Sample, Sampler, SamplingParams
from agent_r1.chat.format import ChatFormat, Tools
from agent_r1.chat.reply import Reply, outside_reasoning
from agent_r1.chat.turns import Turns
from agent_r1.config.schema import Config
from agent_r1.content import Images, marked, shows_images
from agent_r1.episodes.history_budget import HistoryBudget
from agent_r1.flow.base import AgentFlowStep, Prompt, PromptTooLongError
from agent_r1.images import read_image
from agent_r1.model_input import ModelInput
from agent_r1.processes.concurrency import call
from agent_r1.trajectory import Message, Step

ADJUSTABLE = ("max_tokens", "stop")


@dataclass(frozen=True)
class Call:
    prompt: ModelInput
    sample: Sample
    reply: Reply
    given: AgentFlowStep
    """The step that the flow was handed, on which it may since have set a reward and an anchor."""


class Recorder:
    def __init__(
        self,
        sampler: Sampler,
        chat: ChatFormat,
        params: SamplingParams,
        config: Config,
        budget: HistoryBudget,
        seed: str,
        idle_seconds: float,
    ) -> None:
        self._sampler = sampler
        self._chat = chat
        self._params = replace(params, episode=seed)
        self._max_prompt_length = chat.prompt_limit(config.data.max_prompt_length)
        self._max_steps = config.actor_rollout_ref.rollout.agent.max_steps
        self._read_image = partial(read_image, may_fetch=config.data.fetch_images)
        self._budget = budget
        self._idle_seconds = idle_seconds
        self._reserved: int | None = None
        self._seeds = random.Random(seed)
        self._turns = Turns()
        self._in_turn = asyncio.Lock()
        self.calls: list[Call] = []
        self._used: set[int] = set()

    @property
    def sampling_params(self) -> dict[str, Any]:
        return self._params.for_flows()

    @property
    def unused_calls(self) -> int:
        return len(self.calls) - len(self._used)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: Mapping[str, Any],
        tools: Tools | None,
        prefill: str = "",
        seed: str | None = None,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> AgentFlowStep:
        """Sample a reply and record the call.

        `prefill` begins the reply, as part of the prompt. Without a `seed`, calls draw theirs in turn.
        """
        text, images = await self._render(prompt, tools, template_arguments)
        # Calls that a flow makes at once draw their seeds in order, however long each takes to tokenize.
        async with self._in_turn:
            if text is None:
                model_input = self._with_images(ModelInput.of(self._known_ids(prompt)))
            else:
                prefill = outside_reasoning(text, prefill)
                continued, rest = self._turns.split(text + prefill)
                texts, shown = self._chat.pieces(rest, images)
                encoded = [await self._chat.encoder.encode(each) for each in texts]
                model_input = self._chat.joined(continued.ids, encoded, shown)
        if len(model_input) > self._max_prompt_length:
            raise PromptTooLongError(
                f"The prompt has {len(model_input)} tokens, over the limit of {self._max_prompt_length}. "
                "Raise data.max_prompt_length, or catch PromptTooLongError in the flow and return the steps so far."
            )
        await self._reserve_history(model_input)
        seeds = self._seeds if seed is None else random.Random(f"{self._params.episode}/{seed}")
        params = replace(self._params_for(len(model_input), sampling_params), seed=seeds.getrandbits(63))
        with self._budget.sampling():
            sample = await self._sample(prompt, tools, model_input, params)
        reply = self._chat.read(sample.token_ids, model_input.array, tools, prefill)
        step = AgentFlowStep(
            model_input,  # type: ignore[arg-type]
            list(sample.token_ids),
            response_logprobs=list(sample.logprobs),
            text=reply,
            truncated=sample.finish_reason == "length",
        )
        self.calls.append(Call(model_input, sample, reply, step))
        if text is not None:
            self._turns.add(text + step.text, model_input.extended(self._chat.without_eos(sample.token_ids)), continued)
        return step

    async def _sample(
        self, prompt: Any, tools: Tools | None, model_input: ModelInput, params: SamplingParams
    ) -> Sample:
        return await self._sampler.sample(model_input, params)

    async def _reserve_history(self, prompt: ModelInput) -> None:
        """Reserve cache room at the first prompt that extends the last, assuming that each turn adds as much."""
        previous = self.calls[-1].prompt if self.calls else prompt
        growth = len(prompt) - len(previous)
        if self._reserved is None and growth > 0 and prompt.starts_with(previous):
            self._reserved = 0
            last_prompt = len(prompt) + growth * max(0, self._max_steps - len(self.calls) - 1)
            expected = min(last_prompt, self._max_prompt_length) + self._params.max_tokens
            self._reserved = await self._budget.reserve(expected, self._idle_seconds)

    def close(self) -> None:
        self._budget.release(self._reserved or 0)

    def write_call(self, name: str, arguments: dict[str, Any]) -> str:
        return self._chat.write_call(name, arguments)

    async def _render(
        self, prompt: Any, tools: Tools | None, arguments: Mapping[str, Any] | None
    ) -> tuple[str | None, Images]:
        """The prompt as text from the chat template, or None for a prompt of token ids, and its images."""
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if len(prompt) == 0 or isinstance(prompt[0], Integral):
            return None, {}
        images: Images = {}
        if shows_images(prompt):
            prompt, images = await call(marked, prompt, self._read_image)
        return self._chat.render(prompt, tools, arguments, images), images

    def _with_images(self, prompt: ModelInput) -> ModelInput:
        """Give a flow's own ids the images of the earlier prompt that they begin with. Ids alone hold none."""
        vision = self._chat.vision
        if vision is None or prompt.images or not len(places := np.flatnonzero(prompt.array == vision.placeholder)):
            return prompt
        start = prompt.array[: places[-1] + 1]
        fitting = {
            made.prompt.images
            for made in self.calls
            if np.array_equal(made.prompt.plain[: len(start)], start)
            and made.prompt.array[len(start) :].min(initial=0) >= 0
        }
        if len(fitting) != 1:
            raise ValueError("These ids hold image tokens, but do not say of which images. Send the model messages.")
        return self._chat.joined(ModelInput.of([]), [prompt.array], fitting.pop())

    def _known_ids(self, prompt: Any) -> list[int]:
        """The prompt's ids, checked against the vocabulary. A bad one would fail its whole batch, or the sampler."""
        ids = [int(token) for token in prompt]
        if ids and not 0 <= min(ids) <= max(ids) < self._chat.vocab_size:
            raise ValueError(
                f"A prompt's ids must be from 0 to {self._chat.vocab_size - 1}, not {min(ids)} to {max(ids)}."
            )
        return ids

    def _params_for(self, prompt_length: int, requested: Mapping[str, Any]) -> SamplingParams:
        for name, value in requested.items():
            if name not in ADJUSTABLE and getattr(self._params, name, None) != value:
                raise ValueError(
                    f"A flow cannot set {name}={value!r}: the run's settings decide sampling, or training would be "
                    f"off-policy. A flow may change {' and '.join(ADJUSTABLE)}."
                )
        max_tokens = min(requested.get("max_tokens", self._params.max_tokens), self._params.max_tokens)
        if self._chat.context_length:
            max_tokens = min(max_tokens, self._chat.context_length - prompt_length)
        stop = requested.get("stop", self._params.stop) or ()
        stop = (stop,) if isinstance(stop, str) else tuple(stop)
        return replace(self._params, max_tokens=max_tokens, stop=stop)

    def steps_so_far(self) -> list[AgentFlowStep]:
        """Every call as it was sampled, for a flow that has raised."""
        self._used.clear()
        return [
            replace(made.given, prompt_ids=made.prompt, response_ids=made.sample.token_ids, response_mask=None)  # type: ignore[arg-type]
            for made in self.calls
        ]

    def verified(self, step: AgentFlowStep) -> Step:
        """The flow's step with the sampler's log-probs. Raises unless each trained token was sampled in its context."""
        prompt, response = self._with_images(step.prompt), list(step.response_ids)
        mask = None if step.response_mask is None else [int(flag) for flag in step.response_mask]
        if mask is not None and len(mask) != len(response):
            raise ValueError(f"A step has {len(response)} response ids, but a response_mask of {len(mask)}.")
        made = self._exact_call(prompt, response)
        anchor = step.extra_fields.get("anchor_obs")
        return Step(
            prompt_ids=made.prompt if made else prompt,  # type: ignore[arg-type]
            response_ids=response,
            logprobs=made.sample.logprobs if made else self._covering_calls(prompt, response, mask),
            model_response=made.reply if made else self._chat.read(response, prompt.array),
            response_mask=mask,
            anchor=None if anchor is None else str(anchor),
            truncated=step.truncated,
            weights_version=(made or self.calls[0]).sample.weights_version if self.calls else None,
        )

    def _exact_call(self, prompt: ModelInput, response: list[int]) -> Call | None:
        for index, made in enumerate(self.calls):
            if index not in self._used and made.sample.token_ids == response and made.prompt == prompt:
                self._used.add(index)
                return made
        return None

    def _covering_calls(self, prompt: ModelInput, response: list[int], mask: list[int] | None) -> list[float]:
        """The log-probs of a step that holds part of a reply, or several replies with masked tokens between them."""
        tokens = ModelInput.of([*prompt.array.tolist(), *response])
        sampled: dict[int, float] = {}
        for index, made in enumerate(self.calls):
            start = len(made.prompt)
            if index in self._used or start < len(prompt) or start in sampled or not tokens.starts_with(made.prompt):
                continue
            for offset, (ours, theirs) in enumerate(zip(made.sample.token_ids, tokens.array[start:], strict=False)):
                if ours != theirs:
                    break
                sampled[start + offset] = made.sample.logprobs[offset]
                self._used.add(index)
        for index in range(len(response)):
            if len(prompt) + index not in sampled and (mask is None or mask[index]):
                raise ValueError(
                    f"Token {index} of a step's response was not sampled after that prompt, or is in two steps. "
                    "Return the ids that generate() gave, each once, and mask any other tokens with response_mask."
                )
        return [sampled.get(position, 0.0) for position in range(len(prompt), len(tokens))]


class ScriptedRecorder(Recorder):
    """A Recorder in which a scripted policy answers in the model's place. Its replies have no log-probs."""

    script: Callable[[list[Message]], Any]

    async def _sample(
        self, prompt: Any, tools: Tools | None, model_input: ModelInput, params: SamplingParams
    ) -> Sample:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if not isinstance(messages[0], dict):
            raise TypeError("This flow sends token ids, but data.demonstrator needs messages.")
        text = await call(self.script, messages)
        ids = self._chat.write_reply(
            marked(messages, self._read_image)[0], {"role": "assistant", "content": text}, tools
        )
        if len(ids) > params.max_tokens:
            raise ValueError(f"The demonstrator's reply has {len(ids)} tokens. Raise data.max_response_length.")
        return Sample(ids, [0.0] * len(ids), "stop")
