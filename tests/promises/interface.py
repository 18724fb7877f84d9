"""Describing the public interface. record.py asks the released code, and the tests ask today's."""

import argparse
import enum
import inspect
import io
import json
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin
from unittest.mock import patch

import yaml
from pydantic import BaseModel

import agent_r1
from agent_r1 import AgentR1Error, algorithms, load_config
from agent_r1.cli import main
from agent_r1.config.keys import flatten, nest

SNAPSHOT = Path(__file__).with_name("interface.json")
ROOT = Path(agent_r1.__file__).parent.parent
REGISTER = {
    "flow": agent_r1.register_flow,
    "env": agent_r1.register_env,
    "tool": agent_r1.register_tool,
    "evaluator": lambda name: agent_r1.evaluator(register=name),
    "estimator": algorithms.register_estimator,
    "loss": algorithms.register_policy_loss,
}


def import_statement(name):
    return "from {} import {}".format(*name.split(":"))


def imported(name):
    scope = {}
    exec(f"{import_statement(name)} as found", scope)  # noqa: S102
    return scope["found"]


def describe(thing, module_members):
    """Functions become their signatures; classes and modules become their members."""
    if inspect.ismodule(thing):
        return {name: _member(getattr(thing, name)) for name in module_members if hasattr(thing, name)}
    if isinstance(thing, enum.EnumMeta):
        return {member.name: member.value for member in thing}
    if not inspect.isclass(thing) or get_origin(thing):
        return _member(thing)
    own = [base for base in thing.__mro__ if base.__module__.startswith("agent_r1")]
    names = {name for base in own for name in [*vars(base), *inspect.get_annotations(base)]}
    wanted = sorted(name for name in names if not name.startswith("_") or name in ("__getitem__", "__len__"))
    members = {name: _member(getattr(thing, name, None)) for name in wanted}
    if any("__init__" in vars(base) for base in own):
        members["__init__"] = _member(thing.__init__)
    if issubclass(thing, Exception):
        members |= {f"is a {base.__name__}": True for base in thing.__mro__[1:-2]}
    return members | {"must define": " ".join(sorted(getattr(thing, "__abstractmethods__", ())))}


def _member(thing):
    if not (inspect.isfunction(thing) or inspect.ismethod(thing)):
        return "attribute"
    parameters = [
        each.replace(annotation=each.empty, default=_literal(each.default))
        for each in inspect.signature(thing).parameters.values()
    ]
    text = str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")
    return f"{'async ' if inspect.iscoroutinefunction(thing) else ''}def {text}"


def _literal(value):
    value = value.value if isinstance(value, enum.Enum) else value
    plain = value is inspect.Parameter.empty or isinstance(value, str | int | float | tuple | None)
    return value if plain else ...


def command(words):
    """The arguments of `agent-r1 VERB`, of a module or of a script, from the parser that answers --help."""
    program, *rest = words.split()
    with (
        patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        patch.object(sys, "argv", [program, *rest, "--help"]),
        suppress(SystemExit),
    ):
        if program == "agent-r1":
            main(sys.argv[1:])
        else:
            runpy.run_path(str(ROOT / program), run_name="__main__")
    actions = [action for action in print_help.call_args.args[0]._actions if action.dest != "help"]
    positional = [action for action in actions if not action.option_strings]
    options = {flag: _argument(action) for action in actions for flag in action.option_strings}
    return {f"#{number}": _argument(action) for number, action in enumerate(positional, 1)} | options


def _argument(action):
    facts = {
        "required": action.required and action.nargs != "*" or None,
        "nargs": action.nargs,
        "default": json.loads(json.dumps(action.default, default=str)),
        "choices": action.choices and list(action.choices),
    }
    return {name: fact for name, fact in facts.items() if fact is not None}


def settings(*overrides):
    return _flatten(load_config(["profile=cpu", *overrides]).model_dump(mode="json"))


def _flatten(tree, prefix=""):
    flat = {}
    for key, value in tree.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {prefix + key: value}
    return flat


def choices(section, prefix=""):
    found = {}
    for key, field in type(section).model_fields.items():
        if isinstance(value := getattr(section, key), BaseModel):
            found |= choices(value, f"{prefix}{key}.")
        elif values := _literals(field.annotation):
            found[prefix + key] = values
    return found


def _literals(annotation):
    parts = get_args(annotation)
    return list(parts) if get_origin(annotation) is Literal else [each for part in parts for each in _literals(part)]


def released_style(name):
    """The cpu profile's default has since become the compact style, on purpose."""
    return [f"recipe.prompt_style={'full' if name == 'gsm8k' else 'short'}"]


def recipe(name):
    declared = yaml.safe_load((ROOT / "recipes" / name / "base.yaml").read_text())
    return load_config(["profile=cpu", f"recipe={name}", *released_style(name)]).recipe, declared.get("choices", {})


def import_recipes(names):
    for name in names:
        for module in load_config(["profile=cpu", f"recipe={name}"]).imports:
            import_module(module)


def is_registered(kind, name):
    try:
        REGISTER[kind](name)(lambda task, episode: None)
    except AgentR1Error as error:
        return "already" in str(error)
    return False


def run_folders(scripts, scratch, released_keys=None):
    """Where each example script trains, with `released_keys` beside a run of the release in the folder given for it.

    They run with a launch.sh that only prints what it was given.
    """
    shutil.copytree(ROOT / "examples", scratch / "examples")
    (scratch / "recipes").symlink_to(ROOT / "recipes")
    (scratch / "examples/launch.sh").write_text('printf "%s\\n" "recipe=$1" "algorithm=$2" "${@:3}"')
    folders = {}
    for script in scripts:
        arguments = subprocess.check_output(["bash", scratch / script, "profile=cpu"], text=True).splitlines()
        arguments += [] if "--conf" in arguments else released_style(Path(script).parent.name)
        if released_keys:
            stored = scratch / scripts[script] / "config.yaml"
            stored.parent.mkdir(parents=True, exist_ok=True)
            stored.with_name("run.json").write_text('{"format_version": 1}')
            today = flatten(yaml.safe_load(dry_run(arguments)))
            stored.write_text(
                yaml.safe_dump(
                    nest(
                        {
                            key: today[key]
                            for key in today
                            if key in released_keys or re.search(r"^recipe\.|\.flow_args\.", key)
                        }
                    )
                )
            )
        folders[script] = str(Path(re.search("Run folder: (.*)", dry_run(arguments))[1]).relative_to(Path.cwd()))
    return folders


def dry_run(arguments):
    with redirect_stdout(io.StringIO()) as output:
        main(["train", *arguments, "--dry-run"])
    return output.getvalue()


def routes(service):
    """Read from the source, since a service's app cannot be built without its data or model."""
    found = re.findall(r'@\w+\.(get|post)\("([^"]+)"', (ROOT / service).read_text())
    return [f"{method.upper()} {re.sub('<[^>]+>', '<>', path)}" for method, path in found]
