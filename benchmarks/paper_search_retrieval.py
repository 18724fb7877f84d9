"""Recall of the local paper service, and how well the selector tells answers from other papers."""

import argparse
import asyncio
import random
import time
from datetime import date
from pathlib import Path
from statistics import fmean

import psutil

from agent_r1 import load_config
from agent_r1.config.load import quoted
from agent_r1.services.managed import running_services, services_stopped_afterwards
from benchmarks.common import print_table
from recipes.paper_search.data_preprocess.rows import Query, read_queries
from recipes.paper_search.papers import Paper
from recipes.paper_search.runtime import Runtime, current_runtime
from recipes.paper_search.settings import Settings

OTHERS = 2
"""Papers of each other kind per query."""


async def measure_recall(runtime: Runtime, settings: Settings, cases: list[tuple[Query, list[Paper]]]) -> list[str]:
    """Of the answers that the corpus holds from before the query's date: with that cut-off, and without."""
    cells = []
    for with_cutoff in (True, False):
        recalls, sizes = [], []
        for query, answers in cases:
            ways = await _search_and_expand(runtime, settings, query.text, query.cutoff if with_cutoff else None)
            recalls.append([len(set(found) & set(answers)) / len(answers) for found in ways])
            sizes.append(len(ways[1]))
        plain, expanded, as_many = (f"{fmean(column):.1%}" for column in zip(*recalls, strict=True))
        cells += [plain, f"{expanded} ({fmean(sizes):.1f} papers)", as_many]
    return cells


async def _search_and_expand(runtime: Runtime, settings: Settings, text: str, before: date | None) -> list[list[Paper]]:
    """One search; that with every hit expanded; and one search for as many papers as that gave."""
    hits = await runtime.papers.search(text, settings.search_top_k, before)
    expanded = dict.fromkeys(hits)
    for paper in hits:
        links = await runtime.papers.linked(paper, settings.citations_limit, settings.references_limit, before)
        expanded |= dict.fromkeys(links)
    return [hits, list(expanded), await runtime.papers.search(text, len(expanded), before)]


async def measure_selector(runtime: Runtime, settings: Settings, cases: list[tuple[Query, list[Paper]]]) -> list[str]:
    """The other papers are the search's best wrong hits, and answers to other queries."""
    assert runtime.selector
    rng, all_answers = random.Random(0), [paper for _, answers in cases for paper in answers]
    scored = []
    started = time.perf_counter()
    for query, answers in cases:
        hits = await runtime.papers.search(query.text, len(query.answers) + OTHERS, query.cutoff)
        near, far = ([paper for paper in papers if paper.id not in query.answers] for papers in (hits, all_answers))
        kinds = answers, near[:OTHERS], rng.sample(far, OTHERS)
        scored.append([await runtime.selector.scores(query.text, papers) for papers in kinds])
    by_kind = [[score for scores in kind for score in scores] for kind in zip(*scored, strict=True)]
    rate = sum(map(len, by_kind)) / (time.perf_counter() - started)
    areas = [fmean(_auc(kinds[0], kinds[other]) for kinds in scored if kinds[other]) for other in (2, 1)]
    shares = [
        " / ".join(f"{fmean(score >= threshold for score in scores):.0%}" for scores in by_kind)
        for threshold in (settings.pool_threshold, settings.score_threshold)
    ]
    return [*(f"{area:.2f}" for area in areas), *shares, f"{rate:.1f}"]


def _auc(answers: list[float], others: list[float]) -> float:
    return fmean((answer > other) + (answer == other) / 2 for answer in answers for other in others)


async def measure(files: list[Path], settings: Settings) -> None:
    runtime, rows = current_runtime(settings), []
    for path in files:
        cases = [(query, await runtime.papers.look_up(query.answers, query.cutoff)) for query in read_queries(path)]
        cases = [(query, answers) for query, answers in cases if answers]
        figures = await (measure_selector if runtime.selector else measure_recall)(runtime, settings, cases)
        rows.append([f"{path.parent.name}/{path.stem}", len(cases), *figures])
    columns = [f"Top {settings.search_top_k}", "With expansion", "Search for as many"]
    columns += [f"No cut-off: {name}" for name in columns]
    if runtime.selector:
        columns = [
            "AUC: unrelated",
            "AUC: wrong hits",
            "Answers / wrong hits / unrelated: pooled",
            "Relevant",
            "Pairs/s",
        ]
    print_table(["Queries", "Count", *columns], rows)
    for name, pid in running_services().items():
        print(f"The {name} service holds {psutil.Process(pid).memory_info().rss / 1e9:.2f} GB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["recall", "selector"])
    parser.add_argument("queries", type=Path, nargs="+", help="files of queries with answers")
    parser.add_argument("--data_dir", default="data/pasa")
    args = parser.parse_args()
    overrides = ["recipe=paper_search", "profile=gpu", "recipe.selector_device=cpu"]
    overrides += [f"recipe.data_dir={quoted(args.data_dir)}", *(["recipe.reward=labels"] * (args.what == "recall"))]
    settings = Settings.checked(load_config(overrides).actor_rollout_ref.rollout.agent.flow_args)
    with services_stopped_afterwards():
        asyncio.run(measure(args.queries, settings))


if __name__ == "__main__":
    main()
