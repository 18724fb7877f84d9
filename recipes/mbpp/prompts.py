"""MBPP prompts. A problem's text does not name its function, so the prompt shows the first test."""

from agent_r1 import Message

REQUESTS = {
    "single": "Answer with the code in a Python code block.",
    "tool": "You may first try your code with the python tool. Then answer with all of it in a Python code block.",
}


def problem_prompt(text: str, first_test: str, mode: str) -> list[Message]:
    return [{"role": "user", "content": f"{text}\nIt must pass this test:\n{first_test}\n{REQUESTS[mode]}"}]
