"""Questions as verl-style rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from agent_r1.data.columns import as_text, is_blank, with_known_names
from agent_r1.data.layouts import structured_cell
from agent_r1.data.release import fetch_release, require_data
from agent_r1.data.tables import FORMAT_KEY, read_rows
from agent_r1.data.tasks import require_columns
from agent_r1.errors import DataError
from recipes.hotpotqa.data_preprocess.raw import COLUMNS
from recipes.hotpotqa.layout import HOTPOTQA, MUSIQUE, QUESTIONS, TWO_WIKI, Dataset, validated_on

RAW_COLUMNS = ("question", "answer")
QUESTIONS_MEGABYTES = 29


def prepare_row(row: Mapping[str, Any], recipe: Mapping[str, Any]) -> dict[str, Any]:
    if not row.get("prompt"):
        row = with_known_names(row, COLUMNS)
        return stored_row(row, recognize(row) or HOTPOTQA)
    if (row.get("reward_model") or {}).get("ground_truth", row.get("answer")) in (None, "", []):
        raise ValueError("the question has no label. Give it a reward_model.ground_truth, or an answer.")
    return {"reward_model": {"style": "rule", "ground_truth": row.get("answer")}, **row}


def recognize(row: Mapping[str, Any]) -> Dataset | None:
    """MuSiQue or 2WikiMultiHopQA if the row has a field that only their official files have, or else None."""
    return MUSIQUE if "question_decomposition" in row else TWO_WIKI if "evidences" in row else None


def stored_row(row: Mapping[str, Any], dataset: Dataset, split: str = "", index: int = 0) -> dict[str, Any]:
    """A raw question as a row like the release's. Its paragraphs are left out: the model must search for them."""
    require_columns(dict(row), RAW_COLUMNS)
    aliases = row.get("answer_aliases")
    if isinstance(aliases, str) and aliases.startswith("["):
        aliases = structured_cell(dict(row), "answer_aliases", list, "a list of texts")
    answers = [_text(each, "answer") for each in [*_listed(row["answer"]), *_listed(aliases)]]
    details = {"index": index, "question_id": str(row.get("_id") or row.get("id") or ""), "split": split}
    details |= {key: str(row.get(key) or "") for key in ("type", "level")}
    return {
        "data_source": row.get("data_source") or dataset.data_source,
        "prompt": [{"role": "user", "content": _text(row["question"], "question")}],
        "reward_model": {"style": "rule", "ground_truth": answers[0]},
        "extra_info": details | {"source_dataset": dataset.name, "answers": answers},
    }


def _listed(value: Any) -> list[Any]:
    return [] if is_blank(value) else value if isinstance(value, list) else [value]


def _text(value: Any, column: str) -> str:
    if type(value) not in (str, int, float) or is_blank(value):
        raise ValueError(f"the {column} must be text, but is {value!r:.60}.")
    return as_text(value)


def default_rows(split: str, recipe: Mapping[str, Any]) -> list[dict[str, Any]]:
    data_dir = Path(recipe["data_dir"]).expanduser()
    if split == "train":
        return _questions(HOTPOTQA, data_dir, "train")
    datasets = validated_on(recipe["cross_eval"])
    return [row for dataset in datasets for row in _questions(dataset, data_dir, "validation")]


def _questions(dataset: Dataset, data_dir: Path, split: str) -> list[dict[str, Any]]:
    path = dataset.questions(data_dir, split)
    siblings = (dataset.questions(data_dir, other) for other in dataset.question_files)
    # The release's questions cannot be answered from a corpus that was built for other questions.
    if not path.exists() and any(map(_was_built_here, siblings)):
        if split == "validation":
            return []
        raise DataError(f"{path} is missing. Pull again with a --source that has training questions.")

    def fetch() -> None:
        fetch_release(QUESTIONS, path.parent, [path.name])

    require_data("hotpotqa", data_dir, [path], QUESTIONS_MEGABYTES, fetch, dataset.pull_options)
    return [row for _, row in read_rows(path, RAW_COLUMNS)]


def _was_built_here(path: Path) -> bool:
    return path.exists() and FORMAT_KEY in (pq.read_schema(path).metadata or {})
