"""GSM8K prompts."""

from agent_r1 import Message

REQUESTS = {
    "single": "Work it out step by step, and end with #### followed by the number.",
    "tool": (
        "Work it out step by step. Check your result with calc_gsm8k_reward at least once, and then end with #### "
        "followed by the number."
    ),
}
COMPACT_SYSTEM = "Calculate, then write check[number]. After the check, answer with #### and the number."


def question_prompt(question: str, mode: str) -> list[Message]:
    return [{"role": "user", "content": f"{question}\n{REQUESTS[mode]}"}]


def compact_prompt(question: str) -> list[Message]:
    return [{"role": "system", "content": COMPACT_SYSTEM}, {"role": "user", "content": question}]
