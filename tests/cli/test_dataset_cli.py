import shlex
import subprocess
import sys

import pytest

from agent_r1 import cli
from agent_r1.data import catalog
from agent_r1.data.task_split import load_tasks
from tests.helpers.hub import parquet_bytes, serve_dataset
from tests.helpers.support import configure, write_jsonl

PUZZLES = [{"target": target, "nums": [1, 2, target]} for target in range(3, 13)]


@pytest.fixture
def dataset(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))

    def run(*arguments, status=0):
        assert cli.main(["dataset", *map(str, arguments)]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_pull_prints_overrides_that_work_and_list_knows_it(dataset, tmp_path):
    assert "countdown: not pulled\n    Jiayi-Pan" in dataset("list")
    printed = dataset("pull", "countdown", "--source", write_jsonl(tmp_path / "a.jsonl", PUZZLES), "--test_size", 3)
    train, val = load_tasks(configure(*shlex.split(printed.splitlines()[-1])), print)
    assert [task.ground_truth["target"] for task in val] == [10, 11, 12] and len(train) == 7
    assert "countdown: pulled to" in dataset("list") and "gsm8k: not pulled" in dataset("list")


def test_pull_downloads(dataset, tmp_path):
    rows = parquet_bytes([{"question": "1+1?", "answer": "#### 2"}])
    files = {f"main/{split}-00000-of-00001.parquet": rows for split in ("train", "test")}
    with serve_dataset("openai/gsm8k", files, tmp_path / "hub") as python:
        pulled = python("-c", "from agent_r1.cli import main; main(['dataset', 'pull', 'gsm8k'])")
    assert "ground_truth: 2" in dataset("inspect", *shlex.split(pulled.stdout.splitlines()[-1])), pulled.stderr


def test_a_new_recipe_needs_only_its_script(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "installed_recipes", lambda: {"quiz": tmp_path / "base.yaml"})
    assert "nothing to pull" in dataset("pull", "quiz", status=1)
    (tmp_path / "data_preprocess").mkdir()
    script = '"""A quiz."""\nimport sys\nopen(sys.argv[-1] + "/dev.jsonl", "w").close()\nsys.exit(0)'
    (tmp_path / "data_preprocess/process_quiz.py").write_text(script)
    assert f"data.val_files=[{tmp_path}/dev.jsonl]" in dataset("pull", "quiz", "--local_save_dir", tmp_path)
    assert dataset("list") == "quiz: not pulled\n    A quiz.\n"


def test_inspect_shows_tasks_as_the_trainer_reads_them(dataset, tmp_path):
    path = write_jsonl(tmp_path / "train.jsonl", PUZZLES)
    shown = dataset("inspect", path, "-n", 2, "recipe=countdown")
    assert shown.startswith("10 training tasks") and "user: 4 from 4 2 1" in shown and "train.jsonl:3" not in shown
    assert dataset("inspect", tmp_path, "recipe=countdown", "--split", "val").startswith("1 validation tasks")
    (tmp_path / "a.yaml").write_text(
        f"recipe: countdown\ntask_reader: {{type: dataset_file, dataset_file.training.file_path: {path}}}"
    )
    assert dataset("inspect", "--conf", tmp_path / "a.yaml", "-n", 2) == shown
    odd = dataset("inspect", write_jsonl(tmp_path / "b.jsonl", [{"question": "\x1b[2J" + "a" * 9000}]))
    assert r"\x1b[2J" in odd and "(9004 characters)" in odd and len(odd) < 3000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pull gsm8", "Did you mean 'gsm8k'"),
        ("inspect absent.csv", "'absent.csv' is no file"),
        ("inspect", "Name one data set"),
        ("inspect countdown gsm8k", "Name one data set"),
    ],
)
def test_a_mistake_gets_a_message(dataset, arguments, message):
    assert message in dataset(*arguments.split(), status=1)


def test_none_of_it_loads_torch(dataset):
    program = (
        "import sys\nfrom agent_r1.cli import main\n"
        "main(['dataset', 'list']); main(['dataset', 'inspect', 'countdown', '--split', 'val'])\n"
        "print('torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert "500 validation tasks" in output and output.endswith("False\n")
