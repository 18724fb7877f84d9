"""The scripted policy of the warm start. It gives a training problem's published solution."""

import ast
import json
from collections.abc import Callable, Mapping
from typing import Any

from agent_r1 import Message, Task
from agent_r1.chat.hermes import write_call


def demonstrator(task: Task, recipe: Mapping[str, Any]) -> Callable[[list[Message]], str]:
    if not task.get("code"):
        raise ValueError("A demonstration needs the problem's solution in the column `code`.")
    # The published solutions differ in their indentation and line ends.
    code, problem = ast.unparse(ast.parse(task["code"])), json.loads(task.ground_truth)
    trial = "\n".join(filter(None, [code, problem["setup"], problem["tests"][0], "print('ok')"]))

    def player(messages: list[Message]) -> str:
        if recipe["mode"] == "tool" and not any(each["role"] == "assistant" for each in messages):
            return write_call("python", {"code": trial})
        return f"```python\n{code}\n```"

    return player
