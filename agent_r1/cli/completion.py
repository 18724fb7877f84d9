"""`agent-r1 completion`: print the shell's completion script, and answer its requests for completions."""

import argparse
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import argcomplete

from agent_r1 import cli
from agent_r1.errors import AgentR1Error


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agent-r1 completion",
        description="Print the shell code that completes verbs, options and settings.",
        epilog='Add this to ~/.bashrc: eval "$(agent-r1 completion bash)"',
    )
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])
    return parser


def main(argv: list[str]) -> int:
    print(argcomplete.shellcode(["agent-r1"], shell=build_parser().parse_args(argv).shell))
    return 0


def complete() -> None:
    """Print the completions that the shell asks for, and exit."""
    words = os.environ.get("COMP_LINE", "").split()

    def settings(prefix: str, action: argparse.Action, **more: Any) -> list[str]:
        return list(_settings(prefix, words)) if "key=value" in str(action.metavar) else []

    parser = cli.build_parser(with_arguments_of="".join(words[1:2]))
    # Where nothing is offered, the shell completes file names.
    argcomplete.CompletionFinder()(parser, always_complete_options=False, default_completer=settings)  # type: ignore[arg-type]


def _settings(prefix: str, words: list[str]) -> Iterator[str]:
    """The completions of `key=value`: all keys, long and short, or after `=` the values of a key with choices."""
    from agent_r1.config.keys import SHORT_NAMES, flatten
    from agent_r1.config.load import group_names
    from agent_r1.config.recipe import installed_recipes, read_recipe
    from agent_r1.config.schema import Config

    recipe = read_recipe(None)
    with suppress(AgentR1Error):
        recipe = read_recipe(dict(word.split("=", 1) for word in words if "=" in word).get("recipe"))
    choices = {"recipe": list(installed_recipes()), **{name: group_names(name) for name in ("algorithm", "profile")}}
    if "=" in prefix:
        key = prefix.partition("=")[0]
        yield from (f"{key}={value}" for value in (choices | recipe.choices).get(key, []))
        return
    for key in [*choices, *recipe.own_keys, *flatten(Config().model_dump())]:
        yield f"{key}="
        yield from (f"{short}{key[len(full) :]}=" for short, full in SHORT_NAMES.items() if key.startswith(f"{full}."))
