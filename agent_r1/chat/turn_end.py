"""The token with which a chat template ends the assistant's turn. A base model's EOS is often another one."""

import json
from pathlib import Path
from typing import Any

from agent_r1 import files
from agent_r1.chat.template_profile import QUESTION, attempt
from agent_r1.trajectory import Message

ANSWER = {"role": "assistant", "content": "probe answer"}


def find_turn_end(tokenizer: Any) -> int | None:
    """The id of the token that ends an assistant turn, or None if the template uses plain text or nothing."""
    if not tokenizer.chat_template:
        return None
    added = tokenizer.added_tokens_decoder

    def render(messages: list[Message], tools: Any) -> str:
        return tokenizer.apply_chat_template(messages, tokenize=False)

    # As the last turn first, since gpt-oss ends an earlier one with a token that also ends its reasoning.
    for messages in ([QUESTION, ANSWER], [QUESTION, ANSWER, QUESTION]):
        _, found, rest = attempt(render, messages, None).partition(ANSWER["content"])
        for token in tokenizer.encode(rest, add_special_tokens=False) if found else []:
            text = added[token].content if token in added else tokenizer.decode([token])
            # A closing tag such as </answer> is part of the reply.
            if text.strip() and (text == "</s>" or not text.startswith("</")):
                return token if token in added and text in rest else None
    return None


def stop_at_turn_end(folder: Path, tokenizer: Any) -> None:
    """Add the turn-end token to a saved model's EOS ids, so that transformers' `generate` and vLLM stop at it."""
    file = folder / "generation_config.json"
    if (end := find_turn_end(tokenizer)) is None or not file.is_file():
        return
    settings = json.loads(file.read_bytes())
    known = [ids] if isinstance(ids := settings.get("eos_token_id"), int) else ids or []
    if end not in known:
        # With this mark, transformers may take the ids from config.json instead.
        settings.pop("_from_model_config", None)
        files.write_text(file, json.dumps(settings | {"eos_token_id": [*known, end]}, indent=2))
