"""Playing while training. Events, and not the clock, decide what waits for what."""

import asyncio
import os
import signal
import threading
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from agent_r1 import AgentFlowBase, AgentFlowOutput, AgentR1Error, train
from agent_r1.backends.local.learner import LocalLearner
from agent_r1.trainer.main_agent_ppo import main
from agent_r1.trainer.update import Updater
from tests.helpers import tiny
from tests.helpers.support import configure, expand, read_metrics, read_rollouts, write_jsonl

HOOKS = {}


class Flow(AgentFlowBase):
    async def run(self, sampling_params, raw_prompt, question, **row):
        await HOOKS.get("before", lambda question: asyncio.sleep(0))(question)
        step = await self.generate(raw_prompt)
        step.reward_score = float(step.response_ids[0] % 2)
        HOOKS.get("after", lambda question: None)(question)
        return AgentFlowOutput([step])


@pytest.fixture
def settings(tiny_model, tmp_path):
    HOOKS.clear()
    rows = [{"question": f"q{number}", "answer": "1"} for number in range(12)]
    return [
        *(f"model.path={tiny_model}", f"data.train_files={write_jsonl(tmp_path / 'tasks.jsonl', rows)}"),
        *(f"trainer.default_local_dir={tmp_path / 'run'}", f"agent.default_agent_flow={__name__}:Flow"),
        *("data.train_batch_size=3", "data.shuffle=false", "data.max_response_length=3", "rollout.n=4"),
        *("actor.use_kl_loss=false", "actor.optim.lr=2e-2", "trainer.max_staleness=1", "trainer.test_freq=-1"),
        *("trainer.val_before_train=false", "trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=-1"),
    ]


def trained_tasks(run):
    steps = range(1, len(read_metrics(run)))
    return [Counter(row["task_id"].split(":")[1] for row in read_rollouts(run, f"train_{step:06d}")) for step in steps]


def test_the_next_batch_is_played_during_the_update_and_the_loss_knows_its_weights(settings, tiny_model, monkeypatch):
    played, changed, update, weights = Counter(), threading.Condition(), LocalLearner._update, []

    def after(question):
        with changed:
            played[question] += 1
            changed.notify_all()

    def only_once_the_next_batch_is_played(learner, *arguments):
        with changed:
            assert changed.wait_for(lambda: played.total() >= min(48, 12 * (len(weights) + 2)), 60)
        weights.append(1)
        return update(learner, *arguments)

    HOOKS["after"] = after
    monkeypatch.setattr(LocalLearner, "_update", only_once_the_next_batch_is_played)
    run = train(configure(*settings, "actor.policy_loss.loss_mode=vanilla"))
    folders = [tiny_model, *(run / f"checkpoints/step_{step}/huggingface" for step in (1, 2, 3))]
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in folders]
    for step, metrics in enumerate(read_metrics(run)[1:], 1):
        rows = read_rollouts(run, f"train_{step:06d}")
        assert {row["weights_version"] for row in rows} == {max(0, step - 2)}
        tiny.assert_sampled_by(models[max(0, step - 2)], rows)
        with torch.no_grad():
            ratios = [
                (
                    tiny.plain_logprobs(models[step - 1], row["prompt_ids"], row["response_ids"])
                    - torch.tensor(row["logprobs"])
                )
                .exp()
                .clamp(max=2)
                for row in rows
            ]
        expected = -sum(row["advantage"] * ratio.sum() for row, ratio in zip(rows, ratios, strict=True)) / sum(
            map(len, ratios)
        )
        assert metrics["actor/pg_loss"] == pytest.approx(float(expected), abs=1e-4)
        assert metrics["rollout/staleness_max"] == min(1, step - 1)


def test_a_straggler_holds_up_no_one_and_is_trained_later(settings, monkeypatch):
    update, updates = Updater.update, []

    async def before(question):
        while question == "q1" and len(updates) < 2:
            await asyncio.sleep(0.01)

    def counted(updater, batch):
        updates.append(batch.step)
        return update(updater, batch)

    HOOKS["before"] = before
    monkeypatch.setattr(Updater, "update", counted)
    batches = trained_tasks(train(configure(*settings)))
    assert "2" not in batches[0] | batches[1]
    assert sum(batches, Counter()) == {str(number): 4 for number in range(1, 13)}


@pytest.mark.parametrize("afterwards", [[], ["trainer.max_staleness=0", "data.train_batch_size=2"]])
def test_a_resume_loses_and_repeats_no_task(settings, tmp_path, monkeypatch, afterwards):
    update = Updater.update

    def stops(updater, batch):
        if batch.step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return update(updater, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Updater, "update", stops)
        assert main(expand([*settings, "trainer.max_staleness=2"])) == 128 + signal.SIGTERM
    assert len(trained_tasks(tmp_path / "run")) == 2
    batches = trained_tasks(train(configure(*settings, *afterwards)))
    assert sum(batches, Counter()) == {str(number): 4 for number in range(1, 13)}


def test_validation_has_the_newest_weights(settings):
    run = train(configure(*settings, "trainer.test_freq=1", "trainer.total_training_steps=2", "model.lora_rank=2"))
    assert [{row["weights_version"] for row in read_rollouts(run, f"val_{step:06d}")} for step in (1, 2)] == [{1}, {2}]


def test_what_cannot_overlap_is_refused(settings):
    with pytest.raises(AgentR1Error, match="max_staleness"):
        train(configure(*settings, "algorithm.filter_groups.enable=true"))
