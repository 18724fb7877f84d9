"""TRL's side of speed.py, run in an environment of its own: speed_trl.py SETTINGS.json RESULT.json"""

import json
import random
import re
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset, Image
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._started)


def fixed_results(settings: dict[str, Any]) -> tuple[Callable[..., Any], Callable[[str], dict[str, Any]]]:
    """A tool, and a reader that takes every reply for a call of it."""

    def look() -> str:
        """Look around.

        Returns:
            What there is to see.
        """
        return settings["tool_result"]

    return look, lambda reply: as_call({"name": "look", "arguments": {}})


def weather_agent(settings: dict[str, Any]) -> tuple[Callable[..., Any], Callable[[str], dict[str, Any]]]:
    """The tutorial's tool, and a reader of its calls."""
    station = runpy.run_path(settings["tool_file"])["weather"]

    def weather(city: str, measure: str) -> int:
        """Read a city's weather station.

        Args:
            city: The city.
            measure: What to read.
        """
        return station(city, measure)

    def read(reply: str) -> dict[str, Any]:
        call = re.search(r"<tool_call>(.*)</tool_call>", reply, re.S)
        return as_call(json.loads(call[1])) if call else {"role": "assistant", "content": reply}

    return weather, read


def as_call(function: dict[str, Any]) -> dict[str, Any]:
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}


def tool_loop(settings: dict[str, Any]) -> dict[str, Any]:
    """The trainer's arguments for a workload with a tool."""
    tool, read = (weather_agent if "tool_file" in settings else fixed_results)(settings)
    tokenizer = AutoTokenizer.from_pretrained(settings["model"], padding_side="left")
    tokenizer.chat_template = settings["chat_template"]
    # With a template of its own, TRL looks for none and asks the tokenizer to read the replies.
    tokenizer.response_template = {"fields": {}}
    tokenizer.parse_response = lambda ids, **kwargs: read(tokenizer.decode(ids))
    return {"tools": [tool], "processing_class": tokenizer}


def main(settings_path: Path, result_path: Path) -> None:
    settings = json.loads(settings_path.read_text())
    config = GRPOConfig(
        output_dir=str(result_path.parent / "trl"),
        per_device_train_batch_size=settings["rows_per_pass"],
        gradient_accumulation_steps=settings["tasks"] * settings["rollouts"] // settings["rows_per_pass"],
        num_generations=settings["rollouts"],
        max_completion_length=settings["completion_tokens"],
        generation_kwargs={"max_new_tokens": settings["reply_tokens"]},
        max_tool_calling_iterations=settings["turns"] - 1,
        max_steps=settings["iterations"],
        learning_rate=settings["lr"],
        temperature=1.0,
        beta=0.0,
        gradient_checkpointing=False,
        bf16=settings["arithmetic"] == "bfloat16",
        use_cpu=settings["device"] == "cpu",
        model_init_kwargs={"dtype": settings["arithmetic"]},
        shuffle_dataset=False,
        save_strategy="no",
        logging_steps=1,
        report_to="none",
    )
    completion_lengths: list[int] = []

    def random_reward(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
        completion_lengths.extend(map(len, completion_ids))
        return [random.random() for _ in completion_ids]

    stopwatch = Stopwatch()
    prompts = Dataset.from_list([{"prompt": prompt} for prompt in settings["prompts"]])
    if "images" in settings:
        prompts = prompts.add_column("image", settings["images"]).cast_column("image", Image())
    tools = tool_loop(settings) if settings["turns"] > 1 else {}
    trainer = GRPOTrainer(
        settings["model"], random_reward, config, train_dataset=prompts, callbacks=[stopwatch], **tools
    )
    for name, weight in trainer.model.named_parameters():
        weight.requires_grad_(not name.startswith(("model.vision_model.", "model.connector.")))
    trainer.train()
    tokens = max(line.get("num_tokens", 0) for line in trainer.state.log_history) / settings["iterations"]
    lengths = [line[key] for line in trainer.state.log_history for key in line if key == "completions/mean_length"]
    sampled = fmean(lengths) * settings["tasks"] * settings["rollouts"]
    # TRL's own count leaves the tools' results out.
    tokens += sum(completion_lengths) / settings["iterations"] - sampled
    result_path.write_text(json.dumps({"seconds": stopwatch.seconds, "flat_tokens": tokens, "sampled_tokens": sampled}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
