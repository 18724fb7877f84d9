"""`agent-r1 agent list`: list the registered agent flows and evaluators."""

import argparse

from agent_r1.config.recipe import installed_recipes, read_recipe
from agent_r1.errors import ConfigError, reporting_errors
from agent_r1.flow.base import FLOWS
from agent_r1.flow.evaluators import EVALUATORS
from agent_r1.registry import load_module


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agent-r1 agent", description="The agents and evaluators that have names.")
    parser.add_argument("action", choices=["list"])
    return parser


def main(argv: list[str]) -> int:
    build_parser().parse_args(argv)
    return reporting_errors(_list)


def _list() -> None:
    registries = {"Agents": FLOWS, "Evaluators": EVALUATORS}
    origins = {(kind, name): "" for kind, registry in registries.items() for name in registry.names()}
    for recipe in sorted(installed_recipes()):
        try:
            for module in read_recipe(recipe).settings.get("imports", []):
                load_module(module)
        except ConfigError as error:
            print(f"Left out the recipe {recipe}: {error}")
        for kind, registry in registries.items():
            for name in registry.names():
                origins.setdefault((kind, name), f"with recipe={recipe}")
    for kind, registry in registries.items():
        print(kind, *(f"  {name:28}{origins[kind, name]}".rstrip() for name in registry.names()), sep="\n")
