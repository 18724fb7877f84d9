"""HotpotQA prompts. What changes least comes first, so that the steps of an episode share a prefix."""

import json
from collections.abc import Sequence

from agent_r1 import Message
from agent_r1.chat import hermes

SYSTEM = "You answer questions from Wikipedia passages. A question often needs facts from two or more of them."
THINKING = {"reasoning": "First say in <analysis></analysis> what the passages show and what is missing. ", "short": ""}
ANSWERING = "reply with a name, a date, a few words, yes or no, between <answer> and </answer>."
COMPACT_SYSTEM = "Reply with search[words] if a fact is missing, and else with the answer alone."


def passage_line(title: str, text: str) -> str:
    return f"[{title}] {text}\n"


def step_prompt(
    question: str,
    passages: Sequence[str],
    queries: Sequence[str],
    feedback: str,
    style: str,
    may_search: bool,
    write_call: hermes.WriteCall = hermes.write_call,
) -> list[Message]:
    parts = [f"Passages:\n{''.join(passages).rstrip() or '(none yet)'}"]
    if queries:
        parts.append(f"Searched so far: {json.dumps(list(queries), ensure_ascii=False)}")
    if feedback:
        parts.append(f"Your last reply had a faulty call:\n{feedback}")
    if may_search:
        example = write_call("search", {"query": "words to look for"})
        parts.append(f"{THINKING[style]}If a fact is missing, search:\n{example}\nOtherwise {ANSWERING}")
    else:
        parts.append(f"{THINKING[style]}There are no searches left, so {ANSWERING}")
    parts.append(f"Question: {question}")
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "\n\n".join(parts)}]


def compact_turn(question: str, passages: str, is_first: bool) -> str:
    """One user turn of the compact style. The question ends it, as a small model answers what it read last."""
    found = passages.rstrip() or ("No passages yet." if is_first else "Nothing new.")
    return f"{found}\nQuestion: {question}"
