import pytest

from agent_r1 import cli
from agent_r1.data import catalog
from agent_r1.data import release as release_module
from agent_r1.data.release import fetch_release, require_data
from agent_r1.errors import DataError
from tests.helpers.modelscope import ROUTE, serve_release

FILES = {"quiz/train.parquet": b"rows", "quiz/deep/big.bin": b"0123456789" * 300_000, "quiz_corpus/other": b"no"}
SCRIPT = '''"""A quiz."""
import pathlib, sys
from agent_r1.data.release import fetch_release
fetch_release("quiz", pathlib.Path(sys.argv[-1]), ["train.parquet"])
'''


@pytest.fixture
def release(tmp_path):
    with serve_release(FILES, tmp_path / "sdk") as served:
        yield served


@pytest.fixture
def quiz(tmp_path, monkeypatch):
    (tmp_path / "data_preprocess").mkdir()
    (tmp_path / "data_preprocess/process_quiz.py").write_text(SCRIPT)
    (tmp_path / "base.yaml").write_text("recipe: {data_dir: data/quiz}")
    for module in (catalog, release_module):
        monkeypatch.setattr(module, "installed_recipes", lambda: {"quiz": tmp_path / "base.yaml"})
    monkeypatch.chdir(tmp_path)
    return tmp_path / "data/quiz"


def visible(folder):
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in names if not name.startswith("."))


def test_only_that_folder_is_fetched_with_progress_and_no_telemetry(release, tmp_path, capsys):
    fetch_release("quiz", tmp_path / "out")
    assert visible(tmp_path / "out") == ["deep/big.bin", "train.parquet"]
    assert (tmp_path / "out/deep/big.bin").read_bytes() == FILES["quiz/deep/big.bin"]
    assert "big.bin:   0%" in capsys.readouterr().err
    assert {path for path, _ in release.requests} == {ROUTE, f"{ROUTE}/tree"}
    assert all("0" * 32 in headers["User-Agent"] for _, headers in release.requests)
    assert not visible(tmp_path / "sdk/home")


def test_a_broken_download_leaves_nothing_whole_and_resumes(release, tmp_path):
    release.cut_off.add("quiz/deep/big.bin")
    with pytest.raises(DataError, match="Run the command again to resume"):
        fetch_release("quiz", tmp_path / "out")
    assert visible(tmp_path / "out") == ["train.parquet"]
    release.cut_off.clear()
    fetch_release("quiz", tmp_path / "out")
    assert (tmp_path / "out/deep/big.bin").read_bytes() == FILES["quiz/deep/big.bin"]
    assert "Range" in release.requests[-1][1] and release.downloads.count("quiz/train.parquet") == 1


def test_placed_and_linked_files_are_left_alone(release, tmp_path):
    (tmp_path / "mine").write_text("my rows")
    (tmp_path / "train.parquet").symlink_to("mine")
    fetch_release("quiz", tmp_path, ["train.parquet"])
    assert not release.requests
    fetch_release("quiz", tmp_path)
    assert release.downloads == ["quiz/deep/big.bin"] and (tmp_path / "train.parquet").read_text() == "my rows"
    (tmp_path / "mine").unlink()
    with pytest.raises(DataError, match="is a link to mine, which does not exist"):
        fetch_release("quiz", tmp_path)


@pytest.mark.parametrize(("folder", "files"), [("qui", None), ("quiz", ["test.parquet"])])
def test_what_the_release_lacks_is_named(release, tmp_path, folder, files):
    with pytest.raises(DataError, match=f"has no {folder}/"):
        fetch_release(folder, tmp_path, files)


def test_small_data_is_fetched_and_large_data_gets_a_command(release, quiz, tmp_path):
    def require(folder, megabytes):
        require_data("quiz", folder, [folder / "train.parquet"], megabytes, lambda: fetch_release("quiz", folder))

    with pytest.raises(DataError, match=r"\(4.2 GB\):\n.*agent-r1 dataset pull quiz\n"):
        require(quiz, 4200)
    with pytest.raises(DataError, match=f"pull quiz --local_save_dir '{tmp_path}/my data'"):
        require(tmp_path / "my data", 4200)
    assert not release.requests
    require(quiz, 29)
    assert (quiz / "train.parquet").read_bytes() == b"rows"


def test_pull_puts_the_data_where_the_recipe_looks(release, quiz, tmp_path, capsys):
    def dataset(*arguments):
        assert cli.main(["dataset", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    assert "quiz: not pulled" in dataset("list")
    assert dataset("pull", "quiz").splitlines()[-1] == "recipe=quiz" and visible(quiz) == ["train.parquet"]
    assert f"quiz: pulled to {quiz} (train.parquet)" in dataset("list")
    assert dataset("pull", "quiz", "--local_save_dir", "b").endswith(f"recipe=quiz recipe.data_dir={tmp_path}/b\n")
