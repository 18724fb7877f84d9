"""The tool agent of docs/tutorial.md, warm-started as the tutorial says, as a workload of real episodes."""

import re
import runpy
from contextlib import chdir
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from agent_r1 import load_config, train
from agent_r1.trajectory import Message
from benchmarks.common import ROOT

WARM_START = [
    "algorithm=sft",
    "data.default_rows=weather.py:demonstrations",
    "actor.optim.lr=3e-4",
    "trainer={total_training_steps:12,default_local_dir:warm,val_before_train:false,test_freq:-1}",
]
TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'tool' %}"
    "<|im_start|>user\n<tool_response>\n{{ message.content }}\n</tool_response>"
    "{% else %}<|im_start|>{{ message.role }}\n{{ message.content }}{% endif %}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
"""What we render for a model whose own template has no tools."""


def warm_start(folder: Path) -> str:
    """Write the tutorial's files into `folder`, and return the path of the model that its fourth step trains."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S):
        (folder / name).write_text(content)
    with chdir(folder):
        return str(train(load_config(WARM_START, "weather.yaml")).resolve() / "checkpoints/step_12/huggingface")


def prompts(folder: Path, count: int) -> list[list[Message]]:
    tasks = runpy.run_path(str(folder / "weather.py"))["tasks"]("train", {})
    # With a stride, so that a batch asks about several cities, as a shuffled one does.
    return [[{"role": "user", "content": task["question"]}] for task in islice(cycle(tasks), 0, 11 * count, 11)]


def overrides(folder: Path) -> list[str]:
    arguments = f"{{env_type:tool,tools:['{folder / 'weather.py'}:weather']}}"
    return [f"agent={{default_agent_flow:agent_env_loop,max_steps:2,flow_args:{arguments}}}"]


def trl_settings(folder: Path, prompts: list[list[Message]], our_rollouts: Path) -> dict[str, Any]:
    """The same prompts for TRL, with the description of the tool that we showed."""
    shown = pq.read_table(our_rollouts)["prompt_text"][0].as_py()
    system = {"role": "system", "content": shown.partition("system\n")[2].partition("<|im_end|>")[0]}
    with_system = [[system, *prompt] for prompt in prompts]
    return {"chat_template": TEMPLATE, "tool_file": str(folder / "weather.py"), "prompts": with_system}
