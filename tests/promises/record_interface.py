"""Finds what a release makes public. It may use that release's internals; see record.py."""

import json
import re

import agent_r1
from agent_r1 import algorithms, load_config
from tests.promises import interface, stored_runs
from tests.promises.interface import ROOT

MANUAL = ["README.md", "docs/*.md"]
PROGRAMS = ["examples/**/*.py", "recipes/*/README.md", "agent_r1/scaffold/templates/**/*.tmpl", *MANUAL]
GATEWAY_ROUTES = ["GET /models", "POST /chat/completions"]
ALGORITHM_KEYS = ["algorithm.adv_estimator", "actor_rollout_ref.actor.policy_loss.loss_mode"]


def record(scratch):
    from agent_r1.config.keys import ALIASES

    recipes = {path.parent.name: interface.recipe(path.parent.name) for path in _paths("recipes/*/base.yaml")}
    scripts = _files("recipes/**/*.py", "examples/**/*.py", holding='"__main__"')
    scripts.remove("recipes/alfworld/env/worker.py")
    assert not stored_runs.gateway_failures(GATEWAY_ROUTES, stored_runs.STORED, scratch)
    snapshot = {
        "names": _names(),
        "commands": _verbs("agent-r1")
        | {script: interface.command(script) for script in ["agent_r1/trainer/main_agent_ppo.py", *scripts]},
        "defaults": interface.settings(),
        "choices": interface.choices(load_config(["profile=cpu"])),
        "aliases": ALIASES,
        "groups": _group("algorithm", ALGORITHM_KEYS) | _group("profile", ["backend", "trainer.device"]),
        "recipes": {name: defaults for name, (defaults, _) in recipes.items()},
        "recipe choices": {name: choices for name, (_, choices) in recipes.items()},
        "registered": _registered(recipes),
        "run folders": interface.run_folders(_files("examples/*/run_*.sh"), scratch),
        "service routes": {script: routes for script in scripts if (routes := interface.routes(script))},
        "gateway routes": GATEWAY_ROUTES,
    }
    interface.SNAPSHOT.write_text(_to_json(snapshot) + "\n")


def _paths(*patterns):
    return sorted(path for pattern in patterns for path in ROOT.glob(pattern))


def _files(*patterns, holding=""):
    return [str(path.relative_to(ROOT)) for path in _paths(*patterns) if re.search(holding, path.read_text())]


def _imports(text):
    found = re.findall(r"from (agent_r1[\w.]*) import (\([^)]+\)|[\w, ]+)", text)
    return {f"{module}:{name}" for module, names in found for name in re.findall(r"\w+", names)}


def _names():
    """Of what only the examples and the scaffold import, just the members that they mention count."""
    manual, programs = ("\n".join(path.read_text() for path in _paths(*each)) for each in (MANUAL, PROGRAMS))
    public = {f"{module.__name__}:{name}" for module in (agent_r1, algorithms) for name in module.__all__}
    public |= _imports(manual)
    mentioned = {*re.findall(r"(?:\.|def )(\w+)", programs), "must define"}
    names = {}
    for name in sorted(public | _imports(programs)):
        # The release's `rollout` is a package that can be called, and hands the call to this function.
        thing = interface.imported("agent_r1.flow.rollouts:rollout" if name == "agent_r1:rollout" else name)
        used = re.findall(rf"\b{name.partition(':')[2]}\.(\w+)", programs)
        names[name] = found = interface.describe(thing, sorted(used))
        if isinstance(found, dict) and name not in public:
            names[name] = {key: value for key, value in found.items() if key in mentioned or key.startswith("is a")}
    return names


def _verbs(words):
    found = {words: interface.command(words)}
    first = found[words].get("#1", {})
    for verb in first["choices"] if first.get("nargs") == "A..." else ():
        found |= _verbs(f"{words} {verb}")
    return found


def _group(group, keys):
    overrides = [f"{group}={path.stem}" for path in _paths(f"agent_r1/config/{group}/*.yaml")]
    return {override: {key: interface.settings(override)[key] for key in keys} for override in overrides}


def _registered(recipes):
    from agent_r1.env.base import ENVS
    from agent_r1.env.tools import TOOLS

    from agent_r1.algorithms.advantages import ESTIMATORS
    from agent_r1.algorithms.losses import POLICY_LOSSES
    from agent_r1.flow.base import FLOWS
    from agent_r1.flow.evaluators import EVALUATORS

    interface.import_recipes(recipes)
    registries = [FLOWS, ENVS, TOOLS, EVALUATORS, ESTIMATORS, POLICY_LOSSES]
    return {kind: registry.names() for kind, registry in zip(interface.REGISTER, registries, strict=True)}


def _to_json(value, indent=""):
    """A line for each entry, unless all fit on one."""
    text = json.dumps(value)
    if not isinstance(value, dict) or len(text) < 80:
        return text
    lines = [f"{indent} {json.dumps(key)}: {_to_json(each, indent + ' ')}" for key, each in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
