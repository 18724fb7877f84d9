"""Each tracker's library, in its offline mode, holds what metrics.jsonl holds."""

import json
import socket
import struct
import sys

import pytest

from agent_r1 import train
from agent_r1.runs import trackers
from tests.helpers.support import configure, read_metrics

ACCURACY = "val-core/countdown/acc/mean@1"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    settings = {
        "HOME": tmp_path,
        "WANDB_MODE": "offline",
        "SWANLAB_MODE": "offline",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))


def records(path):
    """wandb and SwanLab both write LevelDB's log format, after a header of 7 bytes."""
    content, position, record = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        position += left if (left := -position % 2**15) < 7 else 0
        length, kind = struct.unpack_from("<HB", content, position + 4)
        record += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield record
            record = b""


def from_tensorboard(run, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [
        (each.step, each.value) for each in EventAccumulator(str(run / "trackers/tensorboard")).Reload().Scalars(name)
    ]


def from_wandb(run, name):
    from wandb.proto.wandb_internal_pb2 import Record

    files = sorted(run.glob("trackers/wandb/wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1
    histories = [Record.FromString(record).history.item for path in files for record in records(path)]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in histories]
    return [(row["step"], row[name]) for row in rows if name in row]


def from_swanlab(run, name):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record

    files = sorted(run.glob("trackers/swanlab/*/*.swanlab"))
    assert len({path.name for path in files}) == 1
    scalars = [Record.FromString(record).scalar for path in files for record in records(path)]
    return [(scalar.step, scalar.value.number) for scalar in scalars if scalar.key == name]


def from_mlflow(run, name):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{run.parent}/mlflow.db")
    (found,) = client.search_runs([client.get_experiment_by_name("agent_r1").experiment_id])
    assert found.data.params["actor_rollout_ref.rollout.n"] == "4" and found.info.status == "FINISHED"
    history = client.get_metric_history(found.info.run_id, name.replace("@", "_at_"))
    return sorted((each.step, each.value) for each in history)


def test_every_tracker_gets_each_metric_once_across_a_resume(tiny_run, capsys):
    everywhere = [*tiny_run, "trainer.logger=[console,tensorboard,wandb,swanlab,mlflow]", "verl.my.api_key=hush-hush"]
    # The first iteration is not tracked, and the trackers catch up with it.
    train(configure(*tiny_run, "trainer.total_training_steps=1"))
    train(configure(*everywhere))
    run = train(configure(*everywhere, "trainer.total_training_steps=3"))
    assert "The tracker" not in capsys.readouterr().out
    stored = [path for path in [*run.glob("trackers/**/*"), run.parent / "mlflow.db"] if path.is_file()]
    assert not [path for path in stored if b"hush-hush" in path.read_bytes()]
    for name, steps in (("reward/mean", [1, 2, 3]), (ACCURACY, [0, 1, 2, 3])):
        expected = [(step, pytest.approx(read_metrics(run)[step][name])) for step in steps]
        for read in (from_tensorboard, from_wandb, from_swanlab, from_mlflow):
            assert read(run, name) == expected, read.__name__


def test_what_a_resume_drops_leaves_tensorboard_too(tiny_run):
    settings = [*tiny_run, "trainer.logger=tensorboard", "trainer.save_freq=1"]
    run = train(configure(*settings))
    (run / "checkpoints/step_2").rename(run / "lost")
    train(configure(*settings, "rollout.temperature=3"))
    expected = [(line["step"], pytest.approx(line["actor/entropy"])) for line in read_metrics(run)[1:]]
    assert from_tensorboard(run, "actor/entropy") == expected


def test_a_tracker_that_is_missing_fails_or_hangs_ends_no_run(tiny_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "swanlab", None)
    monkeypatch.setenv("WANDB_MODE", "no-such-mode")
    run = train(configure(*tiny_run, "trainer.logger=[swanlab,wandb]"))
    shown = capsys.readouterr().out
    assert "swanlab, which is not installed" in shown and "[swanlab]" in shown
    assert "The tracker wandb failed" in shown and "no-such-mode" in (run / "trackers/wandb.log").read_text()

    monkeypatch.setattr(trackers, "FINISH_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        train(configure(*tiny_run, "trainer.logger=mlflow", "trainer.total_training_steps=3"))
    assert "The tracker mlflow did not finish" in capsys.readouterr().out
    assert read_metrics(run)[-1]["step"] == 3
