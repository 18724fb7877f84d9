"""GSM8K problems as verl-style rows."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent_r1.data.download import download_dataset_files
from agent_r1.data.tables import read_rows
from agent_r1.errors import ConfigError
from recipes.gsm8k.prompts import REQUESTS, compact_prompt, question_prompt
from recipes.gsm8k.reward_fn import NUMBER, final_number, in_digits

REPOSITORY = "openai/gsm8k"
RAW_COLUMNS = ("question", "answer")


def prepare_row(row: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The row in verl's layout, with a prompt for `recipe.mode`. A prompt that this recipe did not write is kept."""
    label, is_compact = _label(row), recipe.get("prompt_style") == "compact"
    if is_compact and recipe["mode"] != "tool":
        raise ConfigError("recipe.prompt_style=compact is a style of the tool mode. Add recipe.mode=tool.")
    question, prompt = str(row.get("question") or ""), row.get("prompt")
    prepared = {**row, "data_source": row.get("data_source") or REPOSITORY}
    prepared["reward_model"] = {"style": "rule", "ground_truth": label}
    if asked := question or (row.get("extra_info") or {}).get("question"):
        prepared["task_key"] = asked
    if not prompt or any(prompt == question_prompt(question, mode) for mode in REQUESTS):
        prepared["prompt"] = compact_prompt(question) if is_compact else question_prompt(question, recipe["mode"])
        if (is_compact or recipe["mode"] != "tool") and row.get("agent_name") == "gsm8k_tool":
            del prepared["agent_name"]
    return prepared


def prepare_row_with_env(row: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    """`prepare_row` with `env_kwargs` added, for the plain agent_env_loop, which takes its environment from the row."""
    env = {"env_type": "tool", "tools": ["calc_gsm8k_reward"], "max_parallel_calls": 1}
    own = row.get("env_kwargs") or {}
    return prepare_row(row, recipe) | {"env_kwargs": own if own.get("env_type") else env | own}


def _label(row: Mapping[str, Any]) -> str:
    given = (row.get("reward_model") or {}).get("ground_truth", row.get("answer"))
    text = in_digits(str(given).rpartition("####")[2].strip().removesuffix(".").strip("'"))
    if not NUMBER.fullmatch(text):
        raise ValueError(f"the answer must be a number, or end in '#### <number>', but ends in {str(given)[-40:]!r}.")
    return f"{final_number(text):f}"


def stored_row(row: Mapping[str, Any], mode: str, split: str, index: int) -> dict[str, Any]:
    """The row as it is written to parquet, with all the columns of the published files."""
    raw = {column: str(row[column]) for column in RAW_COLUMNS}
    prepared = prepare_row(raw, {"mode": mode})
    del prepared["task_key"]
    label = prepared["reward_model"]["ground_truth"]
    prepared |= {"ability": "math", "ground_truth": label}
    prepared["extra_info"] = {"split": split, "index": index, **raw, "ground_truth": label}
    if mode == "tool":
        prepared |= {"agent_name": "gsm8k_tool", "env_kwargs": json.dumps({"tools_kwargs": {"ground_truth": label}})}
    return prepared


def download_split(split: str) -> list[Path]:
    return download_dataset_files(REPOSITORY, f"main/{split}-*.parquet")


def downloaded_rows(split: str, recipe: Mapping[str, Any]) -> list[dict[str, Any]]:
    files = download_split("test" if split == "val" else split)
    return [row for path in files for _, row in read_rows(path, RAW_COLUMNS)]
