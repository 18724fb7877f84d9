"""Finding the recipe folders, and making each recipe importable as `recipes.<name>`."""

import os
import sys
from importlib import import_module
from pathlib import Path

BUILT_IN_RECIPES = Path(__file__).resolve().parent.parent / "recipes"


def recipe_folders() -> list[Path]:
    """The folders that may hold <name>/base.yaml. Of two recipes with one name, the earlier is used."""
    named = filter(None, os.environ.get("AGENT_R1_RECIPES", "").split(os.pathsep))
    folders = [str(BUILT_IN_RECIPES), *named, *(os.path.join(place, "recipes") for place in [*sys.path, ""])]
    return list(dict.fromkeys(Path(folder).resolve() for folder in folders if os.path.isdir(folder)))


def extend_recipes_package() -> None:
    """Make the package `recipes` span every recipe folder, whether Python imported ours or the user's."""
    package, folders = import_module("recipes"), recipe_folders()
    package.__path__ = list(map(str, folders))
    for folder in folders:
        # A user's recipe may import the rest of their repository.
        if folder != BUILT_IN_RECIPES and str(folder.parent) not in sys.path and any(folder.glob("*/base.yaml")):
            sys.path.append(str(folder.parent))
