"""Where things are usually kept, counted in training games only."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from agent_r1.data.layouts import VERL_COLUMNS
from agent_r1.data.tables import read_rows
from recipes.alfworld.env.games import find_game

MOST_GAMES = 1000
FACT = re.compile(r"\((objectType|receptacleType|inReceptacle|openable) (\w+) ?(\w*)\)")


@dataclass
class Priors:
    finds: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many places held a thing, by kind of thing and kind of place."""
    commands: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many commands it takes to look into all such places, in rooms with such a thing. A closed one takes two."""

    def finds_per_command(self, thing: str, place: str) -> float:
        return self.finds[thing, place] / (self.commands[thing, place] + 1)

    def count(self, game_text: str) -> None:
        facts = FACT.findall(game_text)
        kinds = {name: kind.removesuffix("Type").lower() for fact, name, kind in facts if fact.endswith("Type")}
        closed = {name for fact, name, _ in facts if fact == "openable"}
        places = {name for fact, name, _ in facts if fact == "receptacleType"}
        kept = {(kinds[name], place) for fact, name, place in facts if name in kinds and place in places}
        self.finds.update((thing, kinds[place]) for thing, place in kept)
        for thing in {thing for thing, _ in kept}:
            for place in places:
                self.commands[thing, kinds[place]] += 1 + (place in closed)


@lru_cache(maxsize=1)
def training_priors(data_dir: Path) -> Priors:
    rows, priors = read_rows(data_dir / "train.parquet", VERL_COLUMNS), Priors()
    for _, row in rows[:: -(-len(rows) // MOST_GAMES)]:
        priors.count(find_game(data_dir, row["extra_info"]["game_relative_path"]).read())
    return priors
