"""ALFWorld on TextWorld. Only workers import this file: the engine is not thread-safe, and it leaks."""

import json
from copy import copy, deepcopy
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import fast_downward
from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
from alfworld.info import ALFRED_TWL2_PATH
from textworld import EnvInfos
from textworld.envs import PddlEnv
from textworld.envs.pddl import textgen
from textworld.envs.pddl.logic import GameLogic
from textworld.logic import Proposition, Rule

from recipes.alfworld.env.scene import NOTHING_HAPPENS, Scene


def spare_repeated_work() -> None:
    """Patch TextWorld to cache work that it repeats.

    It translates a game four times to start it, and parses and copies much for every admissible command.
    """
    translate = lru_cache(maxsize=1)(fast_downward.pddl2sas)
    # The optimised translation is for the planner, which is never asked.
    fast_downward.pddl2sas = lambda domain, problem, **options: translate(domain, problem)
    parse_template = cache(textgen._parse_and_convert)
    # A copy, as the caller writes its context into the symbols.
    textgen._parse_and_convert = lambda *args, **kwargs: deepcopy(parse_template(*args, **kwargs))
    textgen.copy_context = _copy_context
    textgen.Symbol.__deepcopy__ = _copy_symbol
    Rule.parse_conjunctive_query = cache(Rule.parse_conjunctive_query)
    # Each game is loaded in a fork, which inherits the parses of the templates that all grammars share.
    GameLogic("", Path(ALFRED_TWL2_PATH).read_text(encoding="utf-8"))


def _copy_context(context: dict[str, Any]) -> dict[str, Any]:
    """A cheap copy of a grammar's context. A derivation adds to `variables` and `mapping`, but changes no entry."""
    return context | {"variables": dict(context["variables"]), "mapping": dict(context["mapping"])}


def _copy_symbol(symbol: textgen.Symbol, memo: Any = None) -> textgen.Symbol:
    """A copy of a symbol that shares the syntax trees of its expressions, which are only read."""
    other = copy(symbol)
    vars(other).update(
        {name: _copy_symbol(part) for name, part in vars(symbol).items() if isinstance(part, textgen.Symbol)}
    )
    return other


class Engine:
    def __init__(self) -> None:
        game = PddlEnv(EnvInfos(won=True, admissible_commands=True))
        game.downward_lib.load_sas_replan = lambda task: None
        self._env = AlfredDemangler(game)

    def load(self, game_text: str) -> Scene:
        self._env.load(json.loads(game_text))
        state = self._env.reset()
        self._first_facts = _true_facts(state)
        return self._show(state)

    def step(self, command: str) -> Scene:
        if command.strip() not in self._scene.commands:
            return replace(self._scene, text=NOTHING_HAPPENS)
        return self._show(self._env.step(command)[0])

    def _show(self, state: Any) -> Scene:
        def spelled(facts: set[Proposition]) -> list[str]:
            names = state["_entity_infos"]
            return sorted(
                f"{fact.name}({', '.join((names[name].name or name).strip() for name in fact.names)})" for fact in facts
            )

        facts = _true_facts(state)
        changes = [*spelled(facts - self._first_facts), *(f"not {fact}" for fact in spelled(self._first_facts - facts))]
        commands = tuple(state.admissible_commands)
        self._scene = Scene(state.feedback, commands, bool(state.won), "; ".join(changes) or "start")
        return self._scene


def _true_facts(state: Any) -> set[Proposition]:
    """The facts that hold in a state, without the planner's bookkeeping, which depends on the route taken."""
    return {fact for fact in state["_facts"] if not fact.name.startswith(("not_", "new-axiom@"))}
