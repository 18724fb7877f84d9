"""The built-in recipes, and beside them the user's own: `python -m recipes.<name>...` finds either."""

from agent_r1.recipe_path import extend_recipes_package

extend_recipes_package()
