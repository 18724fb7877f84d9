"""The manual runs as it is printed, with a tiny model.

A block after "`name`:" is saved under that name. The commands of a `bash` block are run. A `sh` block needs a download
or other hardware, so its training commands, like those of the READMEs, only have to compose.
"""

import ast
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from urllib.request import urlopen

import pytest

import agent_r1
from agent_r1 import algorithms, cli
from tests.helpers.support import ROOT, expand, read_metrics

MANUAL = sorted(ROOT.glob("docs/*.md"))
READMES = [ROOT / "README.md", *sorted(ROOT.glob("recipes/*/README.md"))]
PUBLIC = set(re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE))
VARYING = ["custom_reward_function={path:tests.helpers.agents,name:length_score}"]
NAMED_BLOCK = re.compile(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", re.DOTALL)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page, language):
    lines = "".join(blocks(page, language)).replace("\\\n", " ").splitlines()
    return [as_cli(words) for line in lines if (words := shlex.split(line, comments=True))]


def as_cli(words):
    """The launcher has tests of its own."""
    if words[0] == "bash" and words[1].startswith("examples/") and "/run_" in words[1]:
        script = ROOT / words[1]
        launched = script.read_text().rpartition('launch.sh"')[2].replace("$here", str(script.parent))
        recipe, algorithm, *overrides = shlex.split(launched)[:-1]
        return ["agent-r1", "train", f"recipe={recipe}", f"algorithm={algorithm}", *overrides, *words[2:]]
    if words[:3] == ["python", "-m", "agent_r1.trainer.main_agent_ppo"]:
        return ["agent-r1", "train", *words[3:]]
    return words


def settings_that_no_command_runs(page):
    words = {word for command in commands(page, "bash") for word in command}
    run = {content for name, content in NAMED_BLOCK.findall(page.read_text()) if name in words}
    return [block for block in blocks(page, "yaml") if block not in run]


def view(arguments):
    command = [sys.executable, "-m", "agent_r1.cli", "view", *arguments, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            assert b"<html" in urlopen(re.search(r"http://\S+", viewer.stdout.readline())[0]).read()
        finally:
            viewer.kill()


@pytest.mark.parametrize("page", [page for page in MANUAL if blocks(page, "bash")], ids=lambda page: page.name)
def test_the_commands_run(page, tiny_model, fewer_puzzles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    files = dict(NAMED_BLOCK.findall(page.read_text()))
    assert set(blocks(page, "python")) <= set(files.values())
    for name, content in files.items():
        Path(name).write_text(content)
    small = expand(["data={max_response_length:4,max_prompt_length:1500}"])
    tiny = expand([f"model.path={tiny_model}", "rollout.n=2", "data={val_max_samples:2,train_batch_size:2}"])
    sized = {
        "train": [*small, *tiny, "trainer.total_training_steps=1"],
        "debug": small + tiny,
        "check": [*small, *tiny, *VARYING],
        "eval": small,
    }
    for program, verb, *arguments in commands(page, "bash"):
        assert program == "agent-r1"
        if verb == "view":
            view(arguments)
        else:
            extra = small + tiny if [verb, arguments[0]] == ["recipe", "check"] else sized.get(verb, [])
            if "algorithm=sft" in arguments:
                extra = [*extra, "data.max_response_length=200"]
            assert cli.main([verb, *arguments, *extra]) == 0
    for run in tmp_path.glob("runs/*/metrics.jsonl"):
        assert read_metrics(run.parent)[1]["rollout/errors"] == 0


def test_the_other_training_commands_compose(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("agent_r1.trainer.preflight.check_files", lambda config: None)  # They are the reader's own.
    found = [command for page in MANUAL for command in commands(page, "sh")]
    found += [command for page in READMES for command in commands(page, "(?:ba)?sh")]
    training = [command[1:] for command in found if command[:2] == ["agent-r1", "train"]]
    training.remove(["train", "recipe=my_task"])  # It exists only where new-recipe.md's commands have run.
    for number, settings in enumerate(block for page in MANUAL for block in settings_that_no_command_runs(page)):
        (tmp_path / f"{number}.yaml").write_text(settings)
        training.append(["train", "recipe=countdown", "--conf", str(tmp_path / f"{number}.yaml")])
    assert len(training) > 15
    for arguments in training:
        assert cli.main([*arguments, "--dry-run"]) == 0, arguments


def test_the_site_builds_with_every_link_sound_and_every_export_described(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    entries = (tmp_path / "docs/api/index.html").read_text().split('<h3 id="')[1:]
    described = {entry.partition('"')[0] for entry in entries if "<p>" in entry.partition("<h4")[0]}
    exported = {f"{module.__name__}.{name}" for module in (agent_r1, algorithms) for name in module.__all__}
    assert described == PUBLIC >= exported


def core_names(source):
    """The full names of what it imports from the core, or takes from a module of the core."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("agent_r1")]
    for module, name in ((node.module, each.name) for node in imports for each in node.names):
        if isinstance(getattr(import_module(module), name, sys), ModuleType):
            taken = (node for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == name)
            yield from (f"{module}.{name}.{node.attr}" for node in taken)
        else:
            yield f"{module}.{name}"


def test_recipes_and_examples_import_only_public_names():
    files = {*ROOT.glob("recipes/*/**/*.py"), *ROOT.glob("examples/**/*.py")}
    used = {name for file in files for name in core_names(file.read_text())}
    assert "agent_r1.chat.hermes.write_call" in used
    assert used - PUBLIC == set()
