"""Precision, recall and F1 of an inference folder, at each k and threshold. A query without a result counts as zero."""

import argparse
import json
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from agent_r1.errors import DataError, reporting_errors
from agent_r1.files import write_text
from recipes.paper_search.inference.results import PLAN_FILE, Plan, Sample, load, sample_path
from recipes.paper_search.reward_fn import retrieval_figures

FORMAT_VERSION = 1
REPORT_FILE = "evaluation.json"
THRESHOLDS = [tenths / 10 for tenths in range(10)]
CUTS = {"25": 25, "50": 50, "100": 100, "all": None}
FIGURES = ("precision", "recall", "f1")


def evaluate(folder: Path) -> dict[str, Any]:
    """Score an inference folder, and write the report to it. Queries without answers are only counted."""
    if not (folder / PLAN_FILE).is_file():
        raise DataError(f"{folder} has no {PLAN_FILE}. Give the --output of recipes.paper_search.inference.run.")
    queries = load(folder / PLAN_FILE, Plan).queries
    labelled = {sample_path(folder, index): query.answers for index, query in enumerate(queries) if query.answers}
    if not labelled:
        raise DataError(f"No query in {folder} has answers. Run the inference on a file with answer_arxiv_id.")
    samples = {path: load(path, Sample) for path in labelled if path.exists()}
    figures = {}
    for threshold in THRESHOLDS:
        kept = [(_at_least(samples.get(path), threshold), answers) for path, answers in labelled.items()]
        figures[str(threshold)] = {name: _means(kept, k) for name, k in CUTS.items()}
    counts = {"queries": len(labelled), "missing": len(labelled) - len(samples)}
    report = {"format": FORMAT_VERSION, **counts, "without_answers": len(queries) - len(labelled), "figures": figures}
    write_text(folder / REPORT_FILE, json.dumps(report, indent=1))
    return report


def _at_least(sample: Sample | None, threshold: float) -> list[str]:
    """The ids of a sample's papers that reach the threshold, best first. Without a selector's scores, all do."""
    if sample is None:
        return []
    scores = {paper_id: details.score for paper_id, details in sample.details.items()}
    return [paper_id for paper_id in sample.sorted_ids if (score := scores.get(paper_id)) is None or score >= threshold]


def _means(kept: list[tuple[list[str], list[str]]], k: int | None) -> dict[str, float]:
    each = [retrieval_figures(found[:k], answers) for found, answers in kept]
    return {name: fmean(figures[name] for figures in each) for name in FIGURES}


def show(report: dict[str, Any]) -> None:
    print(f"{report['queries']} queries, of which {report['missing']} have no result and count as zero.")
    if report["without_answers"]:
        print(f"{report['without_answers']} more have no answers, and are left out.")
    print("Precision / recall / F1 of the best k papers that reach a threshold:")
    print("threshold", *(f"k = {name}".rjust(23) for name in CUTS))
    for threshold, by_k in report["figures"].items():
        print(threshold.rjust(9), *(" / ".join(f"{by_k[k][name]:.3f}" for name in FIGURES).rjust(23) for k in CUTS))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the --output of recipes.paper_search.inference.run")
    folder = parser.parse_args(argv).folder.expanduser()
    return reporting_errors(lambda: show(evaluate(folder)))


if __name__ == "__main__":
    sys.exit(main())
