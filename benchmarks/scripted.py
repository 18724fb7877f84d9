"""Scripted policies in place of a strong model."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from agent_r1.backends.protocols.sampler import Sample, SamplingParams
from agent_r1.chat import hermes
from agent_r1.chat.format import ChatFormat
from agent_r1.model_input import ModelInput

Policy = Callable[[str], str]
"""From the prompt's text to the reply."""


def command_call(command: str) -> str:
    return hermes.join_reply("", [("env_step", json.dumps({"command": command}))])


@dataclass
class PolicySampler:
    chat: ChatFormat
    policy: Policy
    cache_tokens: int = 10**9

    async def sample(self, prompt: ModelInput, params: SamplingParams) -> Sample:
        ids = [*self.chat.encode(self.policy(self.chat.decode(prompt.array))), self.chat.tokenizer.eos_token_id]
        return Sample(ids, [0.0] * len(ids), "stop")
