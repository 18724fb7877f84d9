"""The scripted policy of the warm start. It follows a training problem's published solution."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from agent_r1 import Message, Task
from agent_r1.chat.hermes import write_call
from recipes.gsm8k.reward_fn import final_number

CALCULATION = re.compile(r"<<(.*?)>>")


def demonstrator(task: Task, recipe: Mapping[str, Any]) -> Callable[[list[Message]], str]:
    solution = str((task.get("extra_info") or {}).get("answer") or task.get("answer") or "").rpartition("####")[0]
    if not solution.strip():
        raise ValueError("A demonstration needs the worked solution in `answer`, before its last line '#### <number>'.")
    is_compact, label = recipe["prompt_style"] == "compact", str(task.ground_truth)
    working = "\n".join(CALCULATION.findall(solution)) if is_compact else CALCULATION.sub("", solution).strip()
    check = f"check[{label}]" if is_compact else write_call("calc_gsm8k_reward", {"answer": label})

    def player(messages: list[Message]) -> str:
        if is_compact and final_number(working) != final_number(label):
            # The answer would come from nowhere. This reply earns nothing, and so is left out.
            return "Unknown."
        if recipe["mode"] != "tool":
            return f"{working}\n#### {label}"
        return f"#### {label}" if any(each["role"] == "assistant" for each in messages) else f"{working}\n{check}"

    return player
