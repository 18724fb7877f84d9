"""Running a chat template as transformers does, without the checks that it makes of every message at every turn."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from agent_r1.trajectory import Message

LOOP_COUNTERS = frozenset(("first", "last", "index", "index0", "length"))
DICT_ATTRIBUTES = frozenset(dir(dict))


def can_render(tokenizer: Any) -> bool:
    from transformers import PreTrainedTokenizerBase
    from transformers.utils import chat_template_utils

    is_usual = type(tokenizer).apply_chat_template is PreTrainedTokenizerBase.apply_chat_template
    return is_usual and hasattr(chat_template_utils, "_compile_jinja_template")


def render(tokenizer: Any, messages: list[Message], tools: Any, **arguments: Any) -> str:
    """Render the messages with the tokenizer's chat template. They must hold only what JSON can."""
    given = {"tools": tools or None, "documents": None, "add_generation_prompt": True}
    return _compiled(tokenizer.chat_template)(tokenizer.special_tokens_map | given | arguments, messages=messages)


@lru_cache(8)
def _compiled(source: str) -> Callable[..., str]:
    """The template in transformers' sandbox, with a shorter way to a message's keys and a loop's counters.

    That renders a long history three times as fast. A sandbox of our own would lack what transformers adds to Jinja's.
    """
    from jinja2.runtime import LoopContext
    from transformers.utils.chat_template_utils import _compile_jinja_template

    sandbox = _compile_jinja_template(source).environment

    def shortened(usual: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def look_up(owner: Any, name: Any) -> Any:
            if type(owner) is dict and type(name) is str and name not in DICT_ATTRIBUTES:
                return owner[name] if name in owner else sandbox.undefined(obj=owner, name=name)
            if type(owner) is LoopContext and type(name) is str and name in LOOP_COUNTERS:
                return getattr(owner, name)
            return usual(owner, name)

        return look_up

    ours = sandbox.overlay()
    ours.getattr, ours.getitem = shortened(sandbox.getattr), shortened(sandbox.getitem)
    return ours.from_string(source).render
