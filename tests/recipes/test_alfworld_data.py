"""ALFWorld's data, from raw trials and from the release."""

import io
import json
import shutil
from importlib.util import find_spec
from zipfile import ZipFile

import pytest

from agent_r1 import cli
from agent_r1.data.identity import task_key
from agent_r1.data.task_split import load_tasks
from agent_r1.errors import DataError
from recipes.alfworld.data_preprocess.process_alfworld import build, fetch
from recipes.alfworld.data_preprocess.rows import prepare_row
from recipes.alfworld.env.games import find_game
from tests.helpers.modelscope import serve_release
from tests.helpers.support import configure

SPLITS = ("train", "valid_seen", "valid_unseen")
# Not importorskip: the SDK reads its settings when it is imported, which must be inside serve_release.
needs_sdk = pytest.mark.skipif(not find_spec("modelscope_hub"), reason="needs the extra alfworld")


def write_trial(root, split, name, task_type="pick_and_place_simple", **changes):
    folder = root / split / name / "trial_1"
    folder.mkdir(parents=True)
    game = {"pddl_domain": "", "pddl_problem": "", "grammar": f'"Your task is to: {name}."', "solvable": True}
    (folder / "game.tw-pddl").write_text(json.dumps(game | changes))
    (folder / "traj_data.json").write_text(json.dumps({"task_type": task_type}))
    return folder


def tasks_in(*overrides):
    return load_tasks(configure("recipe=alfworld", "data.val_max_samples=-1", *overrides), print)


def release_files(tmp_path, prefix="games/"):
    for split in SPLITS:
        write_trial(tmp_path / "raw", split, f"tidy {split}")
    build(tmp_path / "raw", tmp_path / "built")
    with ZipFile(packed := io.BytesIO(), "w") as archive:
        for path in (tmp_path / "raw").rglob("*.tw-pddl"):
            archive.write(path, f"{prefix}{path.relative_to(tmp_path / 'raw')}")
    tables = {f"alfworld/{path.name}": path.read_bytes() for path in (tmp_path / "built").glob("*.parquet")}
    return tables | {"alfworld/games.zip": packed.getvalue(), "hotpotqa/train.parquet": b"another task's"}


def test_the_real_sample_gives_its_30_solvable_games(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["dataset", "pull", "alfworld", "--source", str(real_data / "alfworld")]) == 0
    train, val = tasks_in()
    assert (len(train), len(val)) == (12, 18)
    assert len({(task.data_source, task.metadata["extra_info"]["task_family"]) for task in val}) == 12
    assert val[0].instruction == "look at alarmclock under the desklamp."


def test_games_that_share_a_goal_are_different_tasks(tmp_path):
    for split in SPLITS:
        write_trial(tmp_path / "raw", split, "tidy up")
    build(tmp_path / "raw", tmp_path / "built")
    train, val = tasks_in(f"recipe.data_dir={tmp_path / 'built'}")
    assert len({task_key(task) for task in train + val}) == 3


def test_unsolvable_games_and_other_task_types_are_left_out(tmp_path):
    write_trial(tmp_path, "train", "kept", "pick_heat_then_place_in_recep")
    write_trial(tmp_path, "train", "unsolvable", solvable=False)
    write_trial(tmp_path, "train", "other", "pick_and_place_with_movable_recep")
    write_trial(tmp_path, "valid_seen", "seen")
    build(tmp_path, tmp_path / "out")
    (task,), _ = tasks_in(f"recipe.data_dir={tmp_path / 'out'}")
    assert (task.instruction, task.metadata["extra_info"]["task_family"]) == ("kept.", "pick_heat_then_place")


@pytest.mark.parametrize("content", ["{", "[]", '{"pddl_domain": "", "pddl_problem": ""}'])
def test_a_broken_trial_is_named_and_leaves_no_task_file(tmp_path, content):
    write_trial(tmp_path, "train", "good")
    (write_trial(tmp_path, "valid_seen", "bad") / "game.tw-pddl").write_text(content)
    with pytest.raises(DataError, match="bad/trial_1/game.tw-pddl"):
        build(tmp_path, tmp_path / "out")
    assert not list(tmp_path.glob("out/*.parquet"))


@needs_sdk
@pytest.mark.parametrize("prefix", ["games/", ""])
def test_pull_fetches_only_alfworld_and_the_games_are_read_from_the_archive(tmp_path, monkeypatch, prefix):
    monkeypatch.chdir(tmp_path)
    with serve_release(release_files(tmp_path, prefix), tmp_path) as release:
        assert cli.main(["dataset", "pull", "alfworld"]) == 0
    assert len(release.downloads) == 4 and all(name.startswith("alfworld/") for name in release.downloads)
    (task,), val = tasks_in()
    game = find_game(tmp_path / "data/alfworld", task.metadata["extra_info"]["game_relative_path"])
    assert "tidy train" in game.read() and len(val) == 2


@needs_sdk
def test_after_a_broken_download_a_run_names_the_command_and_its_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serve_release(release_files(tmp_path), tmp_path) as release, pytest.raises(DataError, match="resume"):
        release.cut_off.add("alfworld/games.zip")
        fetch(tmp_path / "data/alfworld")
    assert not list(tmp_path.glob("data/alfworld/[!.]*"))
    with pytest.raises(DataError, match=r"(?s)1\.3 GB.*agent-r1 dataset pull alfworld\n"):
        tasks_in()


def test_linked_files_work_as_they_are_and_a_missing_game_names_its_row(tmp_path):
    release_files(tmp_path)
    (linked := tmp_path / "linked").mkdir()
    for path in (tmp_path / "built").iterdir():
        (linked / path.name).symlink_to(path)
    fetch(linked)
    assert [len(tasks) for tasks in tasks_in(f"recipe.data_dir={linked}")] == [1, 2]
    shutil.rmtree(tmp_path / "built/games/train")
    with pytest.raises(DataError, match="row 1: the game train/tidy train.*recipe.data_dir"):
        tasks_in(f"recipe.data_dir={linked}")


@pytest.mark.parametrize("path", [None, "../outside", "/outside"])
def test_a_row_must_name_a_game_inside_the_folder(tmp_path, path):
    with pytest.raises(ValueError, match="game_relative_path"):
        prepare_row({"extra_info": {"game_relative_path": path}}, {"data_dir": tmp_path})
