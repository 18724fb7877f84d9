"""The episodes of one task in one iteration, step by step and token by token."""

from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from operator import itemgetter

import pyarrow as pa
import pyarrow.compute as pc

from agent_r1.chat.hermes import read_results
from agent_r1.chat.reply import describe_calls, read_reply
from agent_r1.errors import RunError
from agent_r1.runs.rollouts import rollouts_name
from agent_r1.viewer.files import read_rows
from agent_r1.viewer.run_registry import Run
from agent_r1.viewer.spelling import CheckpointSpeller
from agent_r1.viewer.trajectories import Row

MAX_EPISODES = 16
"""The most episodes shown at once. A larger group is shown by the part that holds the chosen episode."""
SHOWN_AS_STORED = ("reward", "value", "advantage", "anchor", "response_ids", "response_mask", "logprobs")
COLUMNS = [*SHOWN_AS_STORED, "prompt_ids", "prompt_text", "response_text"]
OPTIONAL_COLUMNS = ("response_tokens", "ground_truth", "calls", "results", "reasoning", "final_observation")

Speller = Callable[[list[int], str], list[str] | None]
"""A function from a reply's ids and text to the text of each token, or None if that cannot be known."""


def read_group(run: Run, split: str, iteration: int, task: str, chosen_row: int) -> Row:
    summary, name = run.trajectories.summary(split, iteration), rollouts_name(split, iteration)
    members = summary.filter(pc.equal(summary["task"], task)).to_pylist()
    if not members:
        raise RunError(f"{run.files.path / name} holds no episode of the task {task}. Choose another.")
    episodes = [list(own) for _, own in groupby(members, itemgetter("episode"))]
    chosen = next((n for n, own in enumerate(episodes) if any(each["row"] == chosen_row for each in own)), 0)
    first = chosen - chosen % MAX_EPISODES
    shown = episodes[first : first + MAX_EPISODES]
    rewards: dict[str, list[float]] = {}
    for trajectory in members:
        if trajectory["steps"]:
            rewards.setdefault(trajectory["role"], []).append(trajectory["reward"])
    truth = _fill_in([trajectory for own in shown for trajectory in own], run, name)
    facts = {"total": len(episodes), "rewards": rewards, "signal": members[0]["signal"]}
    return {"task": task, "truth": truth, "episodes": shown, **facts}


def _fill_in(trajectories: list[Row], run: Run, name: str) -> str | None:
    """Add to each trajectory its steps, or its failure, and return the task's ground truth."""
    spans = [range(each["row"], each["row"] + each["steps"]) for each in trajectories]
    rows, spell = {}, CheckpointSpeller(run.files)
    if numbers := [row for span in spans for row in span]:
        with run.files.parquet(name) as file:
            columns = [*COLUMNS, *(column for column in OPTIONAL_COLUMNS if column in file.schema_arrow.names)]
            rows = read_rows(file, numbers, columns)
    for trajectory, span in zip(trajectories, spans, strict=True):
        trajectory["failure"] = None if span else run.trajectories.failure(trajectory)
        trajectory["steps"] = steps = list(_steps([rows[row] for row in span], spell))
        for step, following in pairwise(steps):
            if step["calls"] and following["repeated"]:
                step["results"] = step["results"] or read_results(following["prompt"])
    return next((row["ground_truth"][0].as_py() for row in rows.values() if "ground_truth" in row.column_names), None)


def _steps(rows: list[pa.Table], spell: Speller) -> Iterator[Row]:
    histories = [""]
    for table in rows:
        row = table.drop_columns("prompt_ids").to_pylist()[0]
        prompt, reply = row["prompt_text"] or "", row["response_text"] or ""
        # Sent whole, the prompts of an episode would grow with the square of its turns.
        known = next(history for history in histories if prompt.startswith(history))
        histories = [prompt + reply, prompt, ""]
        yield (
            {name: row[name] for name in SHOWN_AS_STORED}
            | {
                "repeated": len(known.encode("utf-16-le")) // 2,  # JavaScript counts UTF-16 units.
                "prompt": prompt[len(known) :],
                "prompt_length": len(table["prompt_ids"][0]),
                "reply": reply,
                "reasoning": row["reasoning"] if "reasoning" in row else read_reply(reply).reasoning,
                "tokens": row.get("response_tokens") or spell(row["response_ids"], reply),
                "calls": _calls(row, reply),
                "results": row.get("results") or [],
                "final_observation": row.get("final_observation"),
            }
        )


def _calls(row: Row, reply: str) -> list[Row]:
    """A step's tool calls. Without the column `calls`, they are parsed from the reply in Hermes format."""
    if row.get("calls") is None:
        return describe_calls(read_reply(reply))
    return [{name: text for name, text in call.items() if text is not None} for call in row["calls"]]
