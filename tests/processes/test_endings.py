"""However a run ends, it leaves no process, and when it is asked to, it saves."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from agent_r1 import train
from agent_r1.runs.folder import RunFolder
from tests.helpers.processes import PATIENCE_SECONDS, is_running, started, wait_for
from tests.helpers.support import ROOT, configure, expand

# The first batch's programs ask the model and end. Those of the next hang, each with an orphan in another session.
PROGRAM = """
if [ -e "$1/hang" ]; then
    (setsid sleep 600 &)
    echo >> "$1/hanging"
    exec sleep 600
fi
port=${OPENAI_BASE_URL#http://127.0.0.1:}
body='{"model": "x", "messages": [{"role": "user", "content": "hi"}]}'
exec 3<> "/dev/tcp/127.0.0.1/${port%%/*}"
printf 'POST /%s/chat/completions HTTP/1.0\\r\\nHost: 127.0.0.1\\r\\n' "${port#*/}" >&3
printf 'Content-Type: application/json\\r\\nContent-Length: %s\\r\\n\\r\\n%s' ${#body} "$body" >&3
cat <&3
"""
TRAIN = """
import pathlib, sys
from agent_r1 import load_config, train
from agent_r1.errors import exit_on_error

with exit_on_error():
    train(load_config(sys.argv[2:]), on_iteration=lambda metrics: pathlib.Path(sys.argv[1], "hang").touch())
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to a subreaper")


@pytest.fixture
def programs(tiny_run, tmp_path):
    (tmp_path / "agent.sh").write_text(PROGRAM)
    flow = ["agent={default_agent_flow:command,isolation:auto}"]
    flow.append(f"agent.flow_args.command=[bash,{tmp_path}/agent.sh,{tmp_path}]")
    return expand([*tiny_run, *flow, "trainer={val_before_train:false,test_freq:-1,save_freq:100}"])


def family_once_hanging(run, folder, count):
    hanging = folder / "hanging"
    wait_for(lambda: (hanging.exists() and len(hanging.read_text()) == count) or run.poll() is not None)
    assert run.poll() is None, (folder / "log").read_text()
    family = run.children(recursive=True)
    assert len(family) > 2 * count
    return family


@pytest.mark.parametrize(("name", "count"), [("SIGINT", 128), ("SIGTERM", 4), ("SIGHUP", 4)])
def test_a_signal_to_the_group_saves_and_leaves_no_program(programs, tmp_path, name, count):
    number, sizes = signal.Signals[name], [f"data.train_batch_size={count // 4}", "rollout.n=4"]
    reader, writer = os.pipe()
    # As in `timeout 1h agent-r1 train | tee log`, whose tee ends too.
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(["cat"], stdin=reader, stdout=log, process_group=0) as tee,
    ):
        command = [sys.executable, "-c", TRAIN, tmp_path, *programs, *sizes]
        run = psutil.Popen(command, cwd=ROOT, stdout=writer, stderr=writer, process_group=tee.pid)
        os.close(reader)
        os.close(writer)
        try:
            family = family_once_hanging(run, tmp_path, count)
            run.send_signal(number)
            os.killpg(tee.pid, number)
            status = tmp_path / "run/status.json"
            while name != "SIGINT" and json.loads(status.read_text())["state"] == "running" and run.poll() is None:
                run.send_signal(number)
            # The last of those may come after the run.
            assert run.wait(PATIENCE_SECONDS) in (128 + number, -number * (name != "SIGINT"))
        finally:
            if run.poll() is None:
                run.kill()
    assert not any(map(is_running, family))
    assert json.loads(status.read_text())["state"] == "stopped"
    assert RunFolder(tmp_path / "run").checkpoint_steps() == [1]


@pytest.mark.parametrize(("verb", "name", "count"), [("eval", "SIGTERM", 4), ("debug", "SIGHUP", 1)])
def test_eval_and_debug_stop_on_a_signal_and_leave_no_program(programs, tmp_path, verb, name, count):
    (tmp_path / "hang").touch()
    more = ["countdown", "--output", tmp_path / "eval"] if verb == "eval" else []
    with started([sys.executable, "-m", "agent_r1.cli", verb, *more, *programs], tmp_path / "log") as run:
        family = family_once_hanging(run, tmp_path, count)
        os.killpg(run.pid, signal.Signals[name])
        assert run.wait(PATIENCE_SECONDS) == 128 + signal.Signals[name]
    assert not any(map(is_running, family)) and "Traceback" not in (tmp_path / "log").read_text()


def test_a_signal_that_comes_too_late_to_stop_a_run_still_reaches_its_caller(tiny_run, tmp_path):
    config = configure(*tiny_run, "trainer.total_training_steps=1")
    with pytest.raises(KeyboardInterrupt):
        train(config, on_iteration=lambda metrics: signal.raise_signal(signal.SIGTERM))
    assert json.loads((tmp_path / "run/status.json").read_text())["state"] == "finished"


def test_runs_in_one_process_leave_no_worker_and_restore_its_handlers(tiny_run):
    def descendants():
        return set(psutil.Process().children(recursive=True))

    before, handler, during = descendants(), signal.getsignal(signal.SIGTERM), []
    for steps in (1, 2):
        config = configure(*tiny_run, "agent.isolation=auto", f"trainer.total_training_steps={steps}")
        train(config, on_iteration=lambda metrics: during.append(descendants() - before))
        assert len(during[-1]) >= 2 and descendants() <= before
    assert signal.getsignal(signal.SIGTERM) == handler
