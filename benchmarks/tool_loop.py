"""The multi-turn workload of speed.py: whatever the model replies, a tool answers with the same number of tokens."""

import random
from functools import cache
from typing import Any

from agent_r1.flow.environment import Action, AgentEnv, Observation, Transition, register_env
from agent_r1.trajectory import Message

RESULT_TOKENS = 64
"""From the end of one reply to the start of the next."""
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
WORD = " more"
"""One token."""


@cache
def _tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def _ids(messages: list[Message], model: str, before: str = "") -> list[int]:
    tokenizer = _tokenizer(model)
    text = tokenizer.apply_chat_template(messages, chat_template=TEMPLATE, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(before + text, add_special_tokens=False)


def lengthened(prompt: list[Message], tokens: int, model: str) -> list[Message]:
    """The filler comes last, so that two tasks share next to nothing."""
    (question,) = prompt
    return [question | {"content": question["content"] + WORD * (tokens - len(_ids(prompt, model)))}]


def _result_ids(text: str, model: str) -> list[int]:
    return _ids([{"role": "tool", "content": text}], model, before="\n")


@cache
def result_text(model: str) -> str:
    return "See" + WORD * (RESULT_TOKENS - len(_result_ids("See", model)))


@register_env("fixed_results")
class FixedResults(AgentEnv):
    def __init__(self, model: str) -> None:
        self._model = model

    async def reset(self, **row: Any) -> Observation:
        self._history = _ids(list(row["raw_prompt"]), self._model)
        return Observation(token_ids=self._history)

    async def step(self, action: Action) -> Transition:
        self._history = self._history + action.token_ids + _result_ids(result_text(self._model), self._model)
        return Observation(token_ids=self._history), random.random(), False, {}


def overrides(model: str, turns: int, longest: int) -> list[str]:
    agent = f"default_agent_flow:agent_env_loop,max_steps:{turns},flow_args:{{env_type:fixed_results,model:'{model}'}}"
    return [
        f"imports=[{__name__}]",
        f"actor_rollout_ref.rollout.agent={{{agent}}}",
        f"data.max_prompt_length={longest}",
    ]
