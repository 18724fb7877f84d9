"""The built-in recipes, and beside them the user's own: `python -m recipes.<name>...` finds either."""

import runpy
import sys
from pathlib import Path

if "agent_r1.recipe_finder" not in sys.modules:
    # By its path, as importing agent_r1 would slow the start of each of a recipe's worker processes.
    runpy.run_path(str(Path(__file__).resolve().parent.parent / "agent_r1/recipe_finder.py"))
