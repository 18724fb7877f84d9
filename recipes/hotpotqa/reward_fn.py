"""The HotpotQA score: exact match is the reward, and F1 a metric."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Mapping
from typing import Any

from agent_r1 import read_reply
from agent_r1.flow.answers import marked_answer, stated_answer, without_latex

WORD = re.compile(r"\S{1,256}")
"""A word, cut at 256 characters. Unicode normalization costs the square of the length of a run of combining marks."""
ARTICLES = re.compile(r"\b(a|an|the)\b")
NO_PUNCTUATION = str.maketrans("", "", string.punctuation + "‘’“”„«»‐‑–—…。")
VERDICTS = {"yes", "no", "noanswer"}


def normalize(text: str) -> str:
    """The text in lower case, without punctuation and articles.

    A name such as "The The" would be left empty, and match an empty reply, so it only loses its case.
    """
    text = WORD.sub(lambda word: unicodedata.normalize("NFC", word[0]), text).lower()
    return " ".join(ARTICLES.sub(" ", text.translate(NO_PUNCTUATION)).split() or text.split())


def f1_score(answer: str, label: str) -> float:
    if answer != label and VERDICTS & {answer, label}:
        return 0.0
    ours, theirs = Counter(answer.split()), Counter(label.split())
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any] | None = None
) -> dict[str, float]:
    given = [*_listed(ground_truth), *_listed((extra_info or {}).get("answers"))]
    labels = [label for each in given if (label := normalize(str(each)))]
    if not labels:
        raise ValueError("The question has no label. Give it a reward_model.ground_truth, or an answer.")
    # A reply that calls a tool is not an answer, whichever flow asks for its score.
    reply = read_reply(solution_str)
    answer = "" if reply.calls else _answer(reply.content, labels)
    match = float(answer in labels)
    return {"score": match, "acc": match, "f1": max(f1_score(answer, label) for label in labels)}


def _answer(reply: str, labels: list[str]) -> str:
    marked = marked_answer(reply)
    said = reply if marked is None else marked
    if (whole := normalize(said)) in labels:  # A title may itself read "The Answer Is Yes".
        return whole
    return normalize(without_latex(stated_answer(said) or said))


def _listed(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, str | int | float) else list(value)
