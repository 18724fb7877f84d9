"""Goals from instructions. The same files always give the same goals, in the same order."""

import random
from collections.abc import Iterator
from itertools import product as combinations
from typing import Any

from recipes.webshop.data_preprocess.raw import Listing
from recipes.webshop.env.fields import text
from recipes.webshop.env.goals import Goal, read_goal
from recipes.webshop.env.products import Product

SHUFFLE_SEED = 233
TEST_GOALS = 500
PRICE_CAPS = range(10, 1000, 10)
NO_CAP = 1_000_000


def human_goals(listing: Listing) -> Iterator[Goal]:
    """A product's goals from human instructions: one per instruction that names attributes."""
    for number, entry in enumerate(listing.human_instructions):
        if not isinstance(entry, dict) or not {"instruction_attributes", "instruction_options"} <= entry.keys():
            raise ValueError("each entry needs instruction, instruction_attributes and instruction_options.")
        if entry["instruction_attributes"]:
            wish = _instruction(entry).strip(".")
            yield _goal(listing.product, wish, entry, entry["instruction_options"], number)


def synthetic_goals(listing: Listing) -> Iterator[Goal]:
    """A product's synthetic goals: one per combination of options, if the product has an instruction."""
    entry, options = listing.synthetic_instruction, listing.product.options
    if entry.get("instruction") is None:
        return
    names = sorted(options)
    for values in combinations(*(options[name] for name in names)):
        details = ", and ".join(f"{name}: {value}" for name, value in zip(names, values, strict=True))
        wish = " with ".join(filter(None, [_instruction(entry), details]))
        # Values alone, as in a person's goal. By name, as the original has them, the right purchase can score below 1.
        yield _goal(listing.product, wish, entry, list(values), 0)


def shuffle_and_split(goals: list[Goal]) -> dict[str, range]:
    """Shuffle the goals in place, and return each split's indices. A small shop holds out a fifth of its goals."""
    # A generator of its own, as in the original: had it also drawn the caps, other goals would come first.
    random.Random(SHUFFLE_SEED).shuffle(goals)
    held_out = min(TEST_GOALS, max(1, len(goals) // 5))
    return {"test": range(held_out), "train": range(held_out, len(goals))}


def _instruction(entry: dict[str, Any]) -> str:
    if not (wording := text(entry.get("instruction"), "instruction")).strip():
        raise ValueError("'instruction' is empty.")
    return wording


def _goal(product: Product, wish: str, entry: dict[str, Any], options: Any, number: int) -> Goal:
    caps = [cap for cap in PRICE_CAPS if cap > product.price][:4]
    cap = max(random.Random(f"{product.asin}/{number}").sample(caps, 2)) if len(caps) >= 2 else NO_CAP
    return read_goal(
        vars(product)
        | {
            "instruction_text": wish if cap == NO_CAP else f"{wish}, and price lower than {cap:.2f} dollars",
            "attributes": entry.get("instruction_attributes"),
            "goal_options": options,
            "price_upper": float(cap),
        }
    )
