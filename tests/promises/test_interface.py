"""A program written against the release keeps working. The interface may grow, but nothing in it may change."""

import ast
import json
import subprocess
import sys

import pytest

from agent_r1 import load_config
from tests.promises import interface, stored_runs

RELEASED = json.loads(interface.SNAPSHOT.read_text())
IMPORT_BOTH_WAYS = """
import sys
for statements in (sys.argv[1:], sys.argv[:0:-1]):
    for name in [name for name in sys.modules if name.startswith("agent_r1")]:
        del sys.modules[name]
    for statement in statements:
        exec(statement)
        assert sys.modules["agent_r1"].rollout(name="solver")(len)("abc") == 3, statement
"""


def parameters(signature):
    """Each named parameter's (position, whether it can be given by name, default), and the starred ones."""
    found = ast.parse(signature.replace("def ", "def f", 1) + ": pass").body[0].args
    positional = [*found.posonlyargs, *found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    named = {}
    for index, (each, default) in enumerate(zip(positional + found.kwonlyargs, defaults, strict=True)):
        position = index if each in positional else None
        named[each.arg] = position, each not in found.posonlyargs, default and ast.unparse(default)
    return named, {stars for stars, present in (("*", found.vararg), ("**", found.kwarg)) if present}


def takes_the_same_calls(old, new):
    (before, old_stars), (now, new_stars) = parameters(old), parameters(new)
    at = {position: name for name, (position, _, _) in now.items()}
    for name, (position, by_name, default) in before.items():
        match = now.pop(name if by_name else at.get(position), None)
        if not match or position not in (None, match[0]) or by_name > match[1] or default not in (None, match[2]):
            return False
    added_are_optional = all(default for _, _, default in now.values())
    return added_are_optional and old_stars <= new_stars and old.startswith("async") == new.startswith("async")


def is_signature(value):
    return isinstance(value, str) and value.startswith(("def (", "async def ("))


def broken(old, new, where=""):
    """What `new` lacks or has changed. Lists hold alternatives, so they may grow."""
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{where}/{key} is gone" for key in old if key not in new]
        return gone + [each for key in old if key in new for each in broken(old[key], new[key], f"{where}/{key}")]
    if isinstance(old, list) and isinstance(new, list):
        return [f"{where} lacks {each}" for each in old if each not in new]
    kept = takes_the_same_calls(old, new) if is_signature(old) and is_signature(new) else old == new
    return [] if kept else [f"{where} was {old!r}, and is {new!r}"]


def only(keys, settings):
    """A section that was empty may have gained keys."""
    return {key: settings.get(key, {} if any(each.startswith(f"{key}.") for each in settings) else ...) for key in keys}


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        ("def (a, b=1, d=0, *, c=2, e=0, **more)", True),
        ("def (a=0, b=1, c=2, **rest)", True),
        ("def (a, d=0, b=1, *, c=2, **rest)", False),
        ("def (a, /, b=1, *, c=2, **rest)", False),
        ("def (x, b=1, *, c=2, **rest)", False),
        ("def (a, b=3, *, c=2, **rest)", False),
        ("def (a, *, b=1, c=2, **rest)", False),
        ("def (a, b=1, *, c=2, d, **rest)", False),
        ("def (a, b=1, *, c=2)", False),
        ("async def (a, b=1, *, c=2, **rest)", False),
    ],
)
def test_what_counts_as_a_compatible_signature(new, compatible):
    assert takes_the_same_calls("def (a, b=1, *, c=2, **rest)", new) == compatible


def test_names_keep_their_signatures_and_members():
    today = {name: interface.describe(interface.imported(name), old) for name, old in RELEASED["names"].items()}
    assert broken(RELEASED["names"], today) == []


def test_imports_work_in_a_fresh_interpreter_and_rollout_stays_the_decorator():
    command = [sys.executable, "-c", IMPORT_BOTH_WAYS, *sorted(map(interface.import_statement, RELEASED["names"]))]
    result = subprocess.run(command, cwd=interface.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("words", RELEASED["commands"])
def test_commands_keep_their_arguments(words):
    before, today = RELEASED["commands"][words], interface.command(words)
    for name, facts in today.items():
        old = before.get(name, {})
        assert old.get("required") or not facts.pop("required", False), f"{name} has become required"
        if name in before:
            assert "choices" in old or "choices" not in facts, f"{name} takes fewer values"
            assert facts.get("nargs") in (old.get("nargs"), None if "nargs" in old else "?")
            today[name] = {"required": True, "choices": old.get("choices")} | facts
    assert broken(before, today) == []


def test_keys_keep_their_defaults_and_choices():
    assert only(RELEASED["defaults"], interface.settings()) == RELEASED["defaults"]
    today = interface.choices(load_config(["profile=cpu"]))
    assert broken(RELEASED["choices"], RELEASED["choices"] | today) == []


@pytest.mark.parametrize(("alias", "key"), RELEASED["aliases"].items())
def test_aliases_set_their_keys(alias, key):
    assert interface.settings(f"{alias}=7")[key] in (7, "7")


@pytest.mark.parametrize(("override", "meaning"), RELEASED["groups"].items())
def test_algorithms_and_profiles_keep_their_meaning(override, meaning):
    assert only(meaning, interface.settings(override)) == meaning


@pytest.mark.parametrize(("name", "released"), RELEASED["recipes"].items())
def test_recipes_keep_their_keys(name, released):
    defaults, choices = interface.recipe(name)
    assert only(released, defaults) == released
    assert broken(RELEASED["recipe choices"][name], RELEASED["recipe choices"][name] | choices) == []


def test_registered_names_stay():
    interface.import_recipes(RELEASED["recipes"])
    pairs = [(kind, name) for kind, names in RELEASED["registered"].items() for name in names]
    assert [pair for pair in pairs if not interface.is_registered(*pair)] == []


def test_example_scripts_find_the_runs_that_they_began(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert interface.run_folders(RELEASED["run folders"], tmp_path, RELEASED["defaults"]) == RELEASED["run folders"]


def test_services_keep_their_routes():
    released = RELEASED["service routes"]
    assert broken(released, {service: interface.routes(service) for service in released}) == []


def test_the_gateway_keeps_its_routes(tmp_path):
    assert stored_runs.gateway_failures(RELEASED["gateway routes"], stored_runs.STORED, tmp_path) == ""
