"""MBPP problems as verl-style rows."""

import ast
import builtins
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent_r1.data.columns import is_blank, with_known_names
from agent_r1.data.download import download_dataset_files
from agent_r1.data.layouts import structured_cell
from agent_r1.data.splits import data_files_in
from agent_r1.data.tables import read_rows
from agent_r1.data.tasks import require_columns, row_errors
from agent_r1.errors import DataError
from agent_r1.flow.code_tests import plan_tests
from recipes.mbpp.prompts import REQUESTS, problem_prompt

REPOSITORY = "google-research-datasets/mbpp"
RAW_COLUMNS = ("text", "test_list")
OTHER_COLUMNS = ("task_id", "code", "test_setup_code", "test_imports")
OWN_FILES = "Give problems of your own as data.train_files."
SPLITS = {"test": range(11, 511), "train": range(511, 975)}
"""The published test ids, and those for training and validation. Ids 1 to 10 are the paper's prompt examples."""


def prepare_row(row: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The row in verl's layout, with a prompt for `recipe.mode`. A prompt that this recipe did not write is kept."""
    own = with_known_names(dict(row), OTHER_COLUMNS)
    if is_blank(own.get("text")) and isinstance(own.get("prompt"), str):
        # The sanitized subset calls the text `prompt`.
        own["text"] = own.pop("prompt")
    require_columns(own, ["test_list"] if own.get("prompt") else RAW_COLUMNS)
    tests = [_clean(each) for each in structured_cell(own, "test_list", list, "a list of asserts")]
    imports = structured_cell(own, "test_imports", list, "a list of imports")
    setup = _clean("\n".join([*imports, _clean(own.get("test_setup_code"))]))
    with warnings.catch_warnings(action="ignore"):
        names = plan_tests(tests, _names(_clean(own.get("code")), [setup, *tests]), setup)[0]
    text, shown = _clean(own.get("text")), f"{setup}\n{tests[0]}".strip()
    if not own.get("prompt") or any(own["prompt"] == problem_prompt(text, shown, mode) for mode in REQUESTS):
        own |= {"prompt": problem_prompt(text, shown, recipe["mode"]), "task_key": f"{text}\n{tests[0]}"}
    truth = json.dumps({"tests": tests, "setup": setup, "names": names})
    return own | {"data_source": own.get("data_source") or "mbpp", "reward_model": {"ground_truth": truth}}


def _clean(text: Any) -> str:
    return "" if is_blank(text) else re.sub(r"[ \t]*\r?\n", "\n", str(text)).strip()


def _names(solution: str, tests: list[str]) -> list[str]:
    """What the tests use of the solution's definitions. A built-in's name counts only if there is no other."""
    try:
        nodes = [node for test in tests for node in ast.walk(ast.parse(test))]
    except SyntaxError:
        return []
    defined = re.findall(r"^(?:def|class) +(\w+)", solution, re.MULTILINE)
    names = sorted({node.id for node in nodes if isinstance(node, ast.Name)}.intersection(defined))
    return [name for name in names if name not in vars(builtins)] or names


def published_rows(source: Path | None) -> dict[str, list[dict[str, Any]]]:
    """The raw rows of each split, from the hub, from a file with all the problems, or from a folder of files."""
    if source is None:
        paths = download_dataset_files(REPOSITORY, "full/*.parquet")
    elif source.is_dir():
        paths = data_files_in(source / "full" if (source / "full").is_dir() else source)
    else:
        paths = [source]
    found: dict[int, dict[str, Any]] = {}
    for path in paths:
        for place, row in read_rows(path, (*RAW_COLUMNS, *OTHER_COLUMNS)):
            with row_errors(str(path), place):
                require_columns(row, ["task_id", "test_list"])
                if not (number := re.fullmatch(r"(\d+)(\.0+)?", str(row["task_id"]).strip())):
                    raise ValueError(f"the task_id {row['task_id']!r:.30} must be a number, which decides its split.")
                if not 0 < int(number[1]) < SPLITS["train"].stop or int(number[1]) in found:
                    raise ValueError(f"the task_id {number[1]} is not one of MBPP's, or comes twice. {OWN_FILES}")
                prepare_row(row, {"mode": "single"})
                found[int(number[1])] = row | {"task_id": int(number[1])}
    if not found:
        raise DataError(f"{source} holds no problems. Give mbpp.jsonl, or a folder with the hub's parquet files.")
    splits = {split: [found[number] for number in ids if number in found] for split, ids in SPLITS.items()}
    return splits | {"train": [row for row in splits["train"] if not expects_one_value(row)]}


def expects_one_value(row: Mapping[str, Any]) -> bool:
    """Whether returning what the prompt's test expects would pass all the tests."""
    tests = structured_cell(dict(row), "test_list", list, "a list of asserts")
    return len({test.rpartition("==")[2].strip() for test in tests}) == 1


def default_rows(split: str, recipe: Mapping[str, Any]) -> list[dict[str, Any]]:
    source = Path(recipe["source"]).expanduser() if recipe["source"] else None
    return published_rows(source)["test" if split == "val" else "train"]
