"""Run by scripts/test_wheel.sh, outside the checkout, by a Python in which agent_r1 is installed and not editable."""

import json
import os
import subprocess
import sys
import sysconfig
from importlib.metadata import metadata
from pathlib import Path

import pytest
import tiny

import agent_r1
import recipes
from agent_r1.config.recipe import installed_recipes

SITE = Path(sysconfig.get_path("purelib")).resolve()
TRACKED = [Path(line) for line in Path(__file__).with_name("tracked.txt").read_text().splitlines()]
RECIPES = sorted(path.parent.name for path in TRACKED if path.match("recipes/*/base.yaml"))


def run(*command, cwd):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="session")
def one_step(tmp_path_factory):
    model = tiny.save_model(tmp_path_factory.mktemp("tiny"))
    small = ["data={train_batch_size:2,max_response_length:4,val_max_samples:2}", "trainer.total_training_steps=1"]
    return ["profile=cpu", f"actor_rollout_ref.model.path={model}", "trainer.default_local_dir=run", *small]


def assert_trained(folder):
    last = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["rollout/errors"]) == (1, 0)
    assert (folder / "run/checkpoints/step_1/huggingface/config.json").is_file()


def test_the_code_comes_from_this_installation():
    assert Path(agent_r1.__file__).resolve() == SITE / "agent_r1/__init__.py"
    assert Path(recipes.__file__).resolve() == SITE / "recipes/__init__.py"
    assert installed_recipes() == {name: SITE / "recipes" / name / "base.yaml" for name in RECIPES}
    assert not [name for name in sys.modules if name.startswith("__editable__")]


def test_every_file_that_a_run_needs_is_installed():
    assert {".py", ".yaml", ".tmpl", ".html", ".js", ".css"} <= {path.suffix for path in TRACKED}
    # Shell scripts are launchers for the checkout.
    needed = [path for path in TRACKED if path.name != "README.md" and path.suffix != ".sh"]
    assert [str(path) for path in needed if not (SITE / path).is_file()] == []
    assert set(RECIPES) <= {extra.replace("-", "_") for extra in metadata("agent_r1").get_all("Provides-Extra")}


@pytest.mark.parametrize("profile", ["cpu", "gpu", "cluster"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_composes(recipe, profile):
    assert agent_r1.load_config([f"recipe={recipe}", f"profile={profile}"]).recipe["name"] == recipe


def test_countdown_trains(one_step, tmp_path):
    run("agent-r1", "train", "recipe=countdown", *one_step, cwd=tmp_path)
    assert_trained(tmp_path)


def test_a_users_recipe_works_beside_the_built_in_ones(one_step, tmp_path):
    repository = tmp_path / "my repository"
    repository.mkdir()
    run("agent-r1", "recipe", "new", "mine", "--kind", "environment", cwd=repository)
    run("python", "-m", "pytest", cwd=repository)
    run("python", "-m", "recipes.mine.data_preprocess.process_mine", "--local_save_dir", "data", cwd=repository)
    run(repository / "examples/mine/run_gigpo.sh", *one_step, cwd=tmp_path)
    assert_trained(tmp_path)
    (repository / "recipes/__init__.py").touch()
    for recipe in ("mine", "countdown"):
        assert "validation tasks" in run(
            "python", "-m", "agent_r1.cli", "dataset", "inspect", recipe, "--split", "val", cwd=repository
        )
