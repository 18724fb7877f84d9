"""`agent-r1 recipe`, and finding recipes outside the checkout. scripts/test_wheel.sh tries an installed copy."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agent_r1 import AgentR1Error, cli
from agent_r1.cli.scaffold.new import KINDS, MAX_NAME_LENGTH
from agent_r1.config.recipe import installed_recipes, read_recipe
from agent_r1.flow.base import FLOWS
from agent_r1.services.managed import running_services
from tests.helpers.support import ROOT, expand, read_metrics

BIN = Path(sys.executable).parent


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    """A user's empty folder. What a test imports from it is forgotten afterwards."""
    folder = tmp_path / "my repository"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    yield folder
    FLOWS._entries.pop("mine_agent", None)
    for name in [name for name in sys.modules if name.startswith("recipes.mine")]:
        del sys.modules[name]


@pytest.fixture
def small(tiny_model):
    return expand([f"model.path={tiny_model}", "data={train_batch_size:2,max_response_length:6,val_max_samples:2}"])


def new(name="mine", kind="single-turn"):
    return cli.main(["recipe", "new", name, "--kind", kind])


def run(*command, cwd="."):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def edit(file, old, replacement):
    path = Path("recipes/mine", file)
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, replacement))


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("kind", "algorithm"), [("single-turn", "grpo"), ("tool", "steppo"), ("environment", "gigpo"), ("code", "grpo")]
)
def test_a_new_recipe_is_checked_pulled_trained_and_evaluated(kind, algorithm, small, capsys, request):
    if kind == "code":
        request.getfixturevalue("has_sandbox")
    assert new(kind=kind) == 0
    before = set(Path().iterdir())
    assert cli.main(["recipe", "check", "mine", *small]) == 0
    assert "an empty reply earns 0" + ", and the bare ground truth 1" * (kind != "code") in capsys.readouterr().out
    assert set(Path().iterdir()) == before
    assert cli.main(["dataset", "pull", "mine", "--local_save_dir", "data"]) == 0
    one_step = ["data.train_files=data/train.parquet", "trainer={total_training_steps:1,default_local_dir:run}"]
    assert cli.main(["train", "recipe=mine", f"algorithm={algorithm}", *small, *one_step]) == 0
    assert read_metrics(Path("run"))[1]["rollout/errors"] == 0
    assert cli.main(["eval", "mine", *small, "--output", "eval"]) == 0
    assert "val-core/mine/acc/mean@1" in read_metrics(Path("eval"))[0]


def test_the_generated_tests_pass_and_a_script_works_from_any_folder(tmp_path, has_sandbox):
    for number, kind in enumerate(KINDS):
        new(f"task{number}", kind)
    assert "10 passed" in run("pytest", "-q")
    assert len(list(Path("examples/task0").iterdir())) == 13
    shown = run("my repository/examples/task0/run_rloo.sh", "profile=cpu", "--dry-run", cwd=tmp_path)
    assert "name: task0" in shown and "adv_estimator: rloo" in shown


def test_in_the_checkout_scripts_use_the_launcher_and_the_code_is_clean(capsys):
    shutil.copytree(ROOT / "agent_r1", "agent_r1", ignore=shutil.ignore_patterns("__pycache__"))
    Path("examples").mkdir()
    for name in ("pyproject.toml", "examples/launch.sh"):
        shutil.copy(ROOT / name, name)
    for number, kind in enumerate(KINDS):
        assert new("aemz"[number], kind) == new("aemz"[number] * MAX_NAME_LENGTH, kind) == 0
    model = (ROOT / "examples/countdown/run_ppo.sh").read_text()
    assert Path("examples/a/run_ppo.sh").read_text() == model.replace("countdown", "a")
    run("ruff", "check", "recipes", "tests")
    run("ruff", "format", "--diff", "recipes", "tests")
    assert new("dev") == 1 and "an extra 'dev'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["", "My", "my-task", "../up", "1st", "naïve", "a\n", "a" * 31, "class", "null", "gsm8k", "single_step"]
)
def test_a_bad_or_taken_name_is_refused(name, capsys):
    assert new(name) == 1 and not snapshot()
    assert "name" in capsys.readouterr().err


@pytest.mark.parametrize("file", ["recipes/mine/notes", "examples/mine/run_ppo.sh", "tests/test_mine.py", "tests"])
def test_nothing_is_overwritten_or_left_half_written(file, capsys):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("precious")
    before = snapshot()
    assert new() == 1 and snapshot() == before
    assert "exists" in capsys.readouterr().err


SCORE = "return float(last_number(solution_str) == float(ground_truth))"
PLAY = "return AgentFlowOutput([step])"


@pytest.mark.parametrize(
    ("file", "old", "replacement", "message"),
    [
        ("reward_fn.py", SCORE, "return float('nan')", "must be a finite number"),
        ("reward_fn.py", SCORE, "return float(solution_str.split()[-1] == '1')", "with an empty reply"),
        ("reward_fn.py", SCORE, "return float(solution_str in str(ground_truth))", "An empty reply earns 1"),
        ("reward_fn.py", SCORE, "return {'score': 0, 'acc': 1}", "counts as correct"),
        ("reward_fn.py", SCORE, "return ground_truth.strip() if solution_str else 0", "ground truth as the reply"),
        ("mine_agent_flow.py", PLAY, f"assert not row['is_validation'], 'boom'\n        {PLAY}", "Error: boom"),
        ("prompts.py", '"Add the numbers."', '"long " * 500', "Raise data.max_prompt_length"),
        ("base.yaml", "data:\n", "data:\n  train_files: gone.csv\n", "gone.csv does not exist"),
        ("data_preprocess/rows.py", '"answer": a + b', '"answer": "many"', "train, row 1"),
    ],
)
def test_check_names_a_fault(file, old, replacement, message, small, capsys):
    new()
    edit(file, old, replacement)
    assert cli.main(["recipe", "check", "mine", *small]) == 1
    assert message in capsys.readouterr().err


def test_check_warns_of_doubts_and_passes(small, capsys):
    new()
    edit("data_preprocess/rows.py", "rows[VALIDATION_TASKS:]", "rows")
    edit("reward_fn.py", SCORE, "return 0")
    assert cli.main(["recipe", "check", "mine", *small]) == 0
    said = capsys.readouterr().out
    assert all(doubt in said for doubt in ("validation tasks too", "no signal", "cut off"))


@pytest.mark.parametrize("mode", ["single", "stepwise", "solver_judge"])
def test_check_passes_countdown(fewer_puzzles, mode, small):
    assert cli.main(["recipe", "check", "countdown", f"recipe.mode={mode}", *small, "data.max_prompt_length=999"]) == 0


def test_check_starts_and_stops_the_manuals_service(small):
    new(kind="tool")
    Path("served.py").write_text((ROOT / "docs/new-recipe.md").read_text().split("```python")[1].split("```")[0])
    assert cli.main(["recipe", "check", "mine", *small, *expand(["agent.default_agent_flow=served.py:Flow"])]) == 0
    assert not running_services()


@pytest.mark.parametrize("marker", ["__init__.py", "notes.txt"])
def test_a_folder_named_recipes_hides_no_built_in_one(marker):
    new()
    Path("recipes", marker).touch()
    Path("recipes/countdown").mkdir()
    for name in ("base.yaml", "__init__.py"):
        Path("recipes/countdown", name).write_text("this is neither")
    listed = run("python", "-m", "agent_r1.cli", "agent", "list")
    assert "with recipe=countdown" in listed and "with recipe=mine" in listed and "Left out" not in listed


def test_a_recipe_that_is_passed_over_is_named(capsys):
    shutil.copytree(ROOT / "recipes/gsm8k", "recipes/gsm8k")
    assert read_recipe("gsm8k") and installed_recipes()["gsm8k"] == ROOT / "recipes/gsm8k/base.yaml"
    assert "my repository/recipes/gsm8k is not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("- a", "must hold settings"),
        ("variants: [{data.shuffle: false}]", "- when:"),
        ("variants: [{when: {profil: cpu}}]", "Did you mean 'profile'"),
        ("choices: {recipe.mode: a}", "must give a list"),
        ("recipe: {mode: a}\nchoices: {recipe.mood: [a]}", "Did you mean 'recipe.mode'"),
        ("resources: recipe.workers", "must be a list"),
    ],
)
def test_a_malformed_base_yaml_is_named(content, message):
    Path("recipes/mine").mkdir(parents=True)
    Path("recipes/mine/base.yaml").write_text(content)
    with pytest.raises(AgentR1Error, match=f"mine/base.yaml.*{message}"):
        read_recipe("mine")
