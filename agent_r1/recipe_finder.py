"""Makes `recipes.<name>` importable wherever it lies. recipes/__init__.py runs this file without the package."""

import os
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

BUILT_IN_RECIPES = Path(__file__).resolve().parent.parent / "recipes"


def recipe_folders() -> list[Path]:
    """The folders that may hold <name>/base.yaml. Of two recipes with one name, the earlier is used."""
    named = filter(None, os.environ.get("AGENT_R1_RECIPES", "").split(os.pathsep))
    folders = [str(BUILT_IN_RECIPES), *named, *(os.path.join(place, "recipes") for place in [*sys.path, ""])]
    return list(dict.fromkeys(Path(folder).resolve() for folder in folders if os.path.isdir(folder)))


class _RecipeFinder:
    """Imports `recipes.<name>` from the folder that has its base.yaml, whichever package Python took for `recipes`."""

    def find_spec(self, fullname: str, path: Iterable[str] | None = None, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.rpartition(".")
        if package != "recipes":
            return None
        for folder in (folders := recipe_folders()):
            if os.path.isfile(folder / name / "base.yaml"):
                # A user's recipe may import the rest of their repository.
                if folder != BUILT_IN_RECIPES and str(folder.parent) not in sys.path:
                    sys.path.append(str(folder.parent))
                return PathFinder.find_spec(fullname, [str(folder)])
        # A module that several of a user's recipes share.
        return PathFinder.find_spec(fullname, [*(path or ()), *map(str, folders)])


sys.meta_path.insert(0, _RecipeFinder())
