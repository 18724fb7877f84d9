"""Tasks that a model writes from documents. They are stored, so that every later run gets the same ones."""

import hashlib
import json
import random
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from filelock import FileLock

from agent_r1.config.task_reader import DataGenerationConfig
from agent_r1.data.cache import cache_folder
from agent_r1.data.documents import read_passages
from agent_r1.data.duplicates import DuplicateFilter
from agent_r1.data.layouts import READER_COLUMNS, with_prompt
from agent_r1.data.tables import Record, Table, numbered, read_rows, rewrite_rows
from agent_r1.errors import DataError, Notify

EXAMPLES_PER_REQUEST = 3
TAKEN_PER_REQUEST = 10
MAX_MISSES_IN_A_ROW = 30
ROUNDS_PER_REPORT = 10


def generated_table(config: DataGenerationConfig, notify: Notify) -> Table:
    passages = read_passages(config.document_path, config.chunk_size)
    # Fewer tasks than passages should still come from all over the documents.
    random.Random(0).shuffle(passages)
    examples = _read_examples(Path(config.query_file).expanduser()) if config.query_file else []
    writer = config.model_dump(include={"llm_model", "base_url", "temperature", "similarity_threshold"})
    digest = hashlib.sha256(json.dumps([writer, passages, examples], sort_keys=True).encode()).hexdigest()
    path = cache_folder("generated") / f"{digest[:16]}.parquet"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            rows = [row for _, row in read_rows(path, ())] if path.exists() else []
            if len(rows) < config.task_num:
                _generate(rows, passages, examples, path, config, notify)
    except OSError as error:
        raise DataError(f"Cannot store the tasks in {path}: {error}. Set XDG_CACHE_HOME to another folder.") from error
    notify(f"The generated tasks are in {path}")
    return Table(str(path), "generated", list(numbered(rows[: config.task_num])))


def _generate(
    rows: list[Record],
    passages: list[str],
    examples: list[str],
    path: Path,
    config: DataGenerationConfig,
    notify: Notify,
) -> None:
    """Add generated tasks to `rows` until there are enough. They are stored each round, so a failure loses little."""
    # Imported here, as the openai SDK is slow to load.
    from agent_r1.data.task_writer import TaskWriter

    unseen = DuplicateFilter(config.similarity_threshold)
    taken = defaultdict(list)
    for row in rows:
        taken[row["passage"]].append(row["question"])
    for question in [*examples, *(row["question"] for row in rows)]:
        unseen.admit(question)
    misses: Counter[str] = Counter()
    requests, rounds = len(rows), 0

    def request(number: int) -> Record | None:
        passage = passages[number % len(passages)]
        shown = random.Random(number).sample(examples, min(EXAMPLES_PER_REQUEST, len(examples)))
        task = writer.write(passage, shown, taken[passage][-TAKEN_PER_REQUEST:])
        return task and task | {"passage": passage}

    with closing(TaskWriter(config)) as writer, ThreadPoolExecutor(config.num_workers) as pool:
        while len(rows) < config.task_num:
            if misses.total() >= MAX_MISSES_IN_A_ROW:
                raise DataError(
                    f"{config.llm_model} wrote {len(rows)} of {config.task_num} tasks, and then {misses['repeat']} "
                    f"near-duplicates and {misses['unusable']} replies without a task in a row. Under "
                    "task_reader.data_generation, lower task_num, or give more documents or another llm_model."
                )
            if rounds % ROUNDS_PER_REPORT == 0:
                notify(f"Generating tasks with {config.llm_model}: {len(rows)} of {config.task_num}.")
            count = min(config.num_workers, config.task_num - len(rows))
            for task in list(pool.map(request, range(requests, requests + count))):
                if task and unseen.admit(task["question"]):
                    rows.append(task)
                    taken[task["passage"]].append(task["question"])
                    misses.clear()
                else:
                    misses["repeat" if task else "unusable"] += 1
            requests, rounds = requests + count, rounds + 1
            if rows:
                rewrite_rows(rows, path)


def _read_examples(path: Path) -> list[str]:
    examples = []
    for place, row in read_rows(path, (*READER_COLUMNS, "prompt")):
        try:
            prompt = with_prompt(row, ())["prompt"]
            examples.append(prompt if isinstance(prompt, str) else str(prompt[-1]["content"]))
        except (ValueError, LookupError, TypeError) as error:
            raise DataError(f"{path}, {place}: no example question here: {error}") from error
    return examples
