"""The agent-r1 command."""

import argparse
import importlib
import io
import os
import sys

from agent_r1.processes.garbage import collect_seldom

VERBS = {
    "train": "train a model, or resume its run",
    "check": "try a run on a small sample: can it learn, and what will it cost?",
    "eval": "measure a model, a checkpoint or an endpoint on a data set",
    "compare": "set runs, evaluations and sweeps side by side, with their intervals",
    "serve": "serve a trained policy through OpenAI's and Anthropic's APIs",
    "view": "show runs in a browser: curves, episodes and tokens",
    "recipe": "write a new recipe, or check one without training",
    "debug": "run a few episodes without training, and print their tokens",
    "agent": "list the agents and evaluators",
    "dataset": "list, pull or inspect data sets",
    "export": "write a checkpoint as a plain transformers model, with any LoRA adapter merged in",
    "completion": "print the shell code that completes this command",
}


def build_parser(with_arguments_of: str = "") -> argparse.ArgumentParser:
    """Build the top-level parser. Only the verb `with_arguments_of` gets its arguments, and has its module imported."""
    parser = argparse.ArgumentParser(prog="agent-r1", description="Reinforcement learning for LLM agents.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    verbs = parser.add_subparsers(dest="verb", required=True)
    for verb, summary in VERBS.items():
        own = [importlib.import_module(f"{__name__}.{verb}").build_parser()] if verb == with_arguments_of else []
        verbs.add_parser(verb, help=summary, add_help=False, parents=own)
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"agent-r1 {version('agent_r1')}")
        parser.exit()


def main(argv: list[str] | None = None) -> int:
    if "_ARGCOMPLETE" in os.environ:
        importlib.import_module(f"{__name__}.completion").complete()
    collect_seldom()
    args, rest = build_parser().parse_known_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tasks hold any character, and a terminal's encoding may not.
        sys.stdout.reconfigure(errors="backslashreplace")
    return importlib.import_module(f"agent_r1.cli.{args.verb}").main(rest)
