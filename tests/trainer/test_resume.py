import errno
import os
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from agent_r1 import AgentR1Error, train
from agent_r1.runs.folder import RunFolder
from agent_r1.trainer.main_agent_ppo import main
from agent_r1.trainer.update import Updater
from tests.helpers.agents import CHATTER
from tests.helpers.support import ROOT, configure, expand, read_metrics

SIGNALLING = ["custom_reward_function.name=signalling_score", "trainer.total_training_steps=4"]

# Dies as kill -9 would, at the n-th moment at which the run makes a change to its folder permanent.
KILLED_RUN = """
import gc, os, signal, sys
from agent_r1.trainer.main_agent_ppo import main
import agent_r1.trainer.launch, agent_r1.backends.local.sampling, agent_r1.backends.vllm.server
import transformers.models.llama.modeling_llama, torch._dynamo, pandas, pyarrow.dataset, tests.helpers.agents
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
gc.freeze()

def die_at(moment):
    count = [0]
    def hook(event, args):
        if event in ("os.rename", "shutil.rmtree", "os.rmdir") or (event == "open" and "metrics.jsonl" in str(args[0])):
            count[0] += 1
            if count[0] == moment:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

for moment in range(1, 200):
    if (child := os.fork()) == 0:
        die_at(moment)
        os._exit(main([*sys.argv[2:], f"trainer.default_local_dir={sys.argv[1]}/{moment}"]))
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
        break
"""


def assert_same_run(first, second, step):
    paths = sorted((first / f"checkpoints/step_{step}").rglob("*.safetensors"))
    assert len(paths) >= 2
    for path in paths:
        torch.testing.assert_close(load_file(second / path.relative_to(first)), load_file(path), atol=0, rtol=0)
    rewards = [[(line["step"], line.get("reward/mean")) for line in read_metrics(run)] for run in (first, second)]
    assert rewards[0] == rewards[1]


@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm=grpo", "actor.entropy_coeff=0.1", "actor.entropy_target=4"],
        ["algorithm=ppo", "actor.ppo_mini_batch_size=2", "actor.ppo_epochs=2", "actor.use_kl_loss=true", *CHATTER],
        ["algorithm=steppo", "model.lora_rank=4", "actor.use_kl_loss=true"],
    ],
    ids=["grpo", "ppo on an environment", "steppo with lora"],
)
def test_a_resumed_run_ends_with_the_same_weights(tiny_run, tmp_path, settings):
    common = [*tiny_run, *settings, "trainer.critic_warmup=1", "trainer.save_freq=2", "trainer.total_training_steps=5"]
    common += ["trainer.max_actor_ckpt_to_keep=-1", "actor.optim.lr_scheduler_type=cosine"]
    unbroken = train(configure(*common, f"trainer.default_local_dir={tmp_path / 'unbroken'}"))
    broken = train(configure(*common))
    for step in (4, 5):
        (broken / f"checkpoints/step_{step}").rename(tmp_path / f"lost_{step}")
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "rew')
    assert_same_run(unbroken, train(configure(*common)), 5)
    # Whether other drafts round differently depends on the CPU. A blocking environment's timing can change them too.
    computed = [[line.get("tokens/sampler") for line in read_metrics(run)] for run in (unbroken, broken)]
    counts = [(run / "checkpoints/step_5/drafter.json").read_text() for run in (unbroken, broken)]
    if CHATTER[0] not in settings:
        assert computed[0] == computed[1] and counts[0] == counts[1]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_and_stops(tiny_run, tmp_path, monkeypatch, name):
    common = [*tiny_run, *SIGNALLING]
    unbroken = train(configure(*common, f"trainer.default_local_dir={tmp_path / 'unbroken'}"))
    environment = {**os.environ, "TEST_SIGNAL": name, "TEST_SIGNAL_AT": str(4 + 2 * 12 + 1)}
    command = ["bash", ROOT / "examples/countdown/run_grpo.sh", *expand(common)]
    stopped = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert stopped.returncode == 128 + signal.Signals[name] and "Traceback" not in stopped.stderr
    assert RunFolder(tmp_path / "run").checkpoint_steps() == [2] and "saved at step 2" in stopped.stdout
    assert_same_run(unbroken, train(configure(*common)), 4)


def test_a_signal_during_the_last_update_finishes_it_and_the_validation_follows(tiny_run, tmp_path, monkeypatch):
    update = Updater.update
    with monkeypatch.context() as patch:
        patch.setattr(Updater, "update", lambda *args: signal.raise_signal(signal.SIGTERM) or update(*args))
        assert main(expand([*tiny_run, "trainer.total_training_steps=1"])) == 143
    assert RunFolder(tmp_path / "run").checkpoint_steps() == [1]
    history = read_metrics(train(configure(*tiny_run, "trainer.total_training_steps=1")))
    assert len(history) == 2 and {"reward/mean", "val-core/countdown/acc/mean@1"} <= history[1].keys()


def test_after_kill_9_at_any_moment_the_run_resumes_to_the_same_end(tiny_run, tmp_path):
    tasks = tmp_path / "tasks.csv"
    tasks.write_text("target,nums\n" + "".join(f"{target},1 2 3\n" for target in range(20)))
    common = [*tiny_run, f"data.train_files={tasks}", "trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1"]
    subprocess.run([sys.executable, "-c", KILLED_RUN, tmp_path / "killed", *expand(common)], check=True, timeout=600)
    *killed, unbroken = sorted((tmp_path / "killed").iterdir(), key=lambda folder: int(folder.name))
    assert len(killed) > 12
    for folder in killed:
        assert_same_run(unbroken, train(configure(*common, f"trainer.default_local_dir={folder}")), 2)
        assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step_2"]


def test_a_full_disk_leaves_the_last_checkpoint_whole(tiny_run, tmp_path, monkeypatch):
    common = [*tiny_run, "trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1"]
    unbroken = train(configure(*common, f"trainer.default_local_dir={tmp_path / 'unbroken'}"))
    fsync = os.fsync

    def no_space(descriptor):
        if any(os.path.samestat(os.fstat(descriptor), path.stat()) for path in tmp_path.glob("run/*/.step_2*/*")):
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(AgentR1Error, match="step 2.*No space left"):
        patch.setattr(os, "fsync", no_space)
        train(configure(*common))
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step_1"]
    assert_same_run(unbroken, train(configure(*common)), 2)


def test_a_folder_in_use_is_refused(tiny_run, tmp_path):
    with RunFolder(tmp_path / "run").locked(), pytest.raises(AgentR1Error, match="Another run is using"):
        train(configure(*tiny_run))


def test_another_model_or_algorithm_is_refused_and_starting_over_loses_nothing(tiny_run, tiny_model, tmp_path):
    folder = train(configure(*tiny_run))
    history = read_metrics(folder)
    for change in ("algorithm=rloo", "model.lora_rank=2"):
        with pytest.raises(AgentR1Error, match="holds a run with .*resume_mode=disable"):
            train(configure(*tiny_run, change))
    assert read_metrics(train(configure(*tiny_run))) == history
    train(configure(*tiny_run, "algorithm=rloo", "trainer.resume_mode=disable", "trainer.total_training_steps=1"))
    assert len(read_metrics(folder)) == 2 and read_metrics(folder / "previous/1") == history
    assert RunFolder(folder / "previous/1").checkpoint_steps() == [2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("run.json", '{"format_version": 3}', "newer agent_r1"), ("config.yaml", "mine: 1", "not a run folder")],
)
def test_a_folder_that_is_not_ours_to_write_is_left_alone(tiny_run, tmp_path, name, content, message):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text(content)
    with pytest.raises(AgentR1Error, match=message):
        train(configure(*tiny_run))
    assert (tmp_path / "run" / name).read_text() == content
