"""The agent-r1 command."""

import argparse
import importlib
import io
import sys

VERBS = {
    "train": "train a model, or resume its run",
    "eval": "measure a model, a checkpoint or an endpoint on a data set",
    "serve": "serve a trained policy through OpenAI's and Anthropic's APIs",
    "view": "show runs in a browser: curves, episodes and tokens",
    "recipe": "write a new recipe, or check one without training",
    "debug": "play a few episodes without training, and print their tokens",
    "agent": "list the agents and evaluators",
    "dataset": "list, pull or inspect data sets",
    "export": "write a checkpoint as a plain transformers model, with any LoRA adapter merged in",
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="agent-r1", description="Reinforcement learning for LLM agents.")
    verbs = parser.add_subparsers(dest="verb", required=True)
    for verb, summary in VERBS.items():
        verbs.add_parser(verb, help=summary, add_help=False)
    args, rest = parser.parse_known_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tasks hold any character, and a terminal's encoding may not.
        sys.stdout.reconfigure(errors="backslashreplace")
    return importlib.import_module(f"agent_r1.cli.{args.verb}").main(rest)
