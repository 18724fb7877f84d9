"""The built-in recipes, and beside them the user's own: `python -m recipes.<name>...` finds either.

agent_r1.registry does the same for a process that has imported agent_r1, which is too slow to do here.
"""

import os

_own_folders = [*os.environ.get("AGENT_R1_RECIPES", "").split(os.pathsep), "recipes"]
__path__ += [os.path.abspath(folder) for folder in _own_folders if os.path.isdir(folder)]
