"""`agent-r1 compare`: set runs, evaluations and sweeps side by side, and say whether they really differ."""

import argparse
from pathlib import Path

from agent_r1.errors import ConfigError, RunError, reporting_errors
from agent_r1.files import write_text
from agent_r1.runs.table_formats import FORMATS, SUFFIXES


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agent-r1 compare", description="Compare runs, evaluations and sweeps.")
    parser.add_argument("results", nargs="+", metavar="FOLDER", help="FOLDER@STEP takes an earlier validation")
    parser.add_argument("--format", choices=list(FORMATS), default="text", help="any other prints the table alone")
    parser.add_argument("--table", type=Path, metavar="FILE", help="also write the table as .md, .csv or .tex")
    parser.add_argument("--figure", type=Path, metavar="FILE", help="draw the curves as .pdf, .svg or .png")
    parser.add_argument("--metric", help="the figure's metric (default: validation's accuracy)")
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse_intermixed_args(argv)
    return reporting_errors(lambda: _run(args))


def _run(args: argparse.Namespace) -> None:
    from agent_r1.runs.comparison import compare
    from agent_r1.runs.terminal import Terminal

    if args.table and args.table.suffix.lower() not in SUFFIXES:
        raise ConfigError(f"--table must end in one of {', '.join(SUFFIXES)}, unlike {args.table}.")
    comparison = compare(*args.results)
    Terminal().say(str(comparison) if args.format == "text" else comparison.table(args.format))
    if args.table:
        write_text(args.table, comparison.table(SUFFIXES[args.table.suffix.lower()]) + "\n")
    if args.figure:
        comparison.save_figure(args.figure, args.metric)
    if comparison.unpaired:
        raise RunError("Results on different tasks cannot be paired. Measure all on one file, with `agent-r1 eval`.")
