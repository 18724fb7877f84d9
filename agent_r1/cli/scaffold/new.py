"""Writing a recipe, its scripts and its test from the templates."""

import keyword
import re
from contextlib import ExitStack
from importlib.metadata import metadata
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from agent_r1.config.load import GROUPS_DIR
from agent_r1.config.recipe import installed_recipes
from agent_r1.errors import ConfigError
from agent_r1.flow.base import FLOWS

TEMPLATES = Path(__file__).with_name("templates")
KINDS = ("single-turn", "tool", "environment", "code")
MAX_NAME_LENGTH = 30
HYDRA_CONSTANTS = ("null", "true", "false")
NEED_MORE = ("sft", "distill")
"""Algorithms that need demonstrations or a teacher, which a new recipe lacks."""


def write_recipe(name: str, kind: str, root: Path) -> list[Path]:
    """Write a new recipe's files under `root`, and return their paths. After an error, none is left."""
    _check_name(name, root)
    contents = {root / path: text for path, text in _render(name, kind, _is_checkout(root)).items()}
    with ExitStack() as undo:
        for path, text in contents.items():
            for folder in reversed(path.parents):
                if not folder.is_dir():
                    folder.mkdir()
                    undo.callback(folder.rmdir)
            path.touch(0o777 if path.suffix == ".sh" else 0o666, exist_ok=False)
            undo.callback(path.unlink)
            path.write_text(text, encoding="utf-8", newline="\n")
        undo.pop_all()
    return list(contents)


def _is_checkout(root: Path) -> bool:
    return (root / "agent_r1/__init__.py").is_file() and (root / "examples/launch.sh").is_file()


def _check_name(name: str, root: Path) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or len(name) > MAX_NAME_LENGTH:
        raise ConfigError(
            f"{name!r} cannot name a recipe, which is a Python package. Use up to {MAX_NAME_LENGTH} lower-case letters "
            "and digits, with _ between words and a letter first, like my_task."
        )
    if keyword.iskeyword(name) or name in HYDRA_CONSTANTS:
        raise ConfigError(f"'{name}' is a reserved word in Python or Hydra. Choose another name.")
    if taken := installed_recipes().get(name):
        raise ConfigError(f"There already is a recipe '{name}', in {taken.parent}. Choose another name.")
    if f"{name}_agent" in FLOWS.names():
        raise ConfigError(f"There already is an agent flow '{name}_agent'. Choose another name.")
    # In the checkout, setup.py makes an extra of each recipe.
    if _is_checkout(root) and name in metadata("agent_r1").get_all("Provides-Extra", []):
        raise ConfigError(f"agent_r1 already has an extra '{name}'. Choose another name.")
    for place in (f"recipes/{name}", f"recipes/{name}.py", f"examples/{name}", f"tests/test_{name}.py"):
        if (root / place).exists():
            raise ConfigError(f"{root / place} already exists. Choose another name, or move it away.")


def _render(name: str, kind: str, in_checkout: bool) -> dict[Path, str]:
    templates = Environment(
        loader=FileSystemLoader(TEMPLATES), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    templates.globals.update(name=name, kind=kind, in_checkout=in_checkout)
    contents = {}
    # A kind's own file takes the place of the common one.
    for template in sorted(templates.list_templates(["tmpl"]), key=lambda path: not path.startswith("common/")):
        folder, _, path = template.removesuffix(".tmpl").partition("/")
        if folder in ("common", kind):
            target = Path("recipes", name, path.replace("NAME", name))
            contents[target.with_name("__init__.py")] = ""
            contents[target] = templates.get_template(template).render()
    for algorithm in sorted(path.stem for path in GROUPS_DIR.glob("algorithm/*.yaml") if path.stem not in NEED_MORE):
        script = templates.get_template("run.sh.tmpl").render(algorithm=algorithm)
        contents[Path("examples", name, f"run_{algorithm}.sh")] = script
    contents[Path("tests", f"test_{name}.py")] = templates.get_template("test.py.tmpl").render()
    return contents
