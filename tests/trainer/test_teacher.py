"""Distillation, fresh groups in place of those without signal, and the best checkpoint."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from agent_r1 import AgentR1Error, train
from agent_r1.chat.loading import load_chat_format
from agent_r1.trainer.teacher import opened_teacher
from tests.helpers import tiny
from tests.helpers.support import configure, make_row, read_metrics, read_rollouts, write_jsonl


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), seed=5, hidden_size=48)


@pytest.mark.parametrize("estimator", ["none", "grpo"])
def test_the_gradient_is_the_reverse_kls_with_any_reward_added(tiny_run, tiny_model, teacher, estimator):
    settings = [f"teacher={{model:{{path:{teacher}}},coef:0.5}}", f"algorithm.adv_estimator={estimator}"]
    folder = train(
        configure(*tiny_run, "algorithm=distill", *settings, "actor.entropy_coeff=0", "trainer.total_training_steps=1")
    )
    student, master = (AutoModelForCausalLM.from_pretrained(each) for each in (tiny_model, teacher))
    rows, terms, gaps = read_rollouts(folder, "train_000001"), [], []
    for row in rows:
        ours, theirs = (tiny.plain_logprobs(each, row["prompt_ids"], row["response_ids"]) for each in (student, master))
        rewards = torch.tensor([other["reward"] for other in rows if other["task_id"] == row["task_id"]])
        credit = (row["reward"] - rewards.mean()) / (rewards.std() + 1e-6) * (estimator == "grpo")
        gaps.append((ours - theirs).detach())
        terms.append((0.5 * gaps[-1] - credit) * ours)
    torch.cat(terms).mean().backward()
    norm = torch.cat([weight.grad.flatten() for weight in student.parameters()]).norm()
    line = read_metrics(folder)[1]
    assert (line["teacher/kl"], line["actor/grad_norm"]) == pytest.approx(
        (torch.cat(gaps).mean().item(), norm.item()), rel=1e-3
    )


def test_a_student_nears_its_teacher_without_any_reward(tmp_path):
    words = tiny.word_tokenizer("abcd")
    student, master = (tiny.save_model(tmp_path / str(seed), tokenizer=words, seed=seed) for seed in (0, 1))
    tasks = write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": word} for word in "abcd"])
    settings = [
        f"model.path={student}",
        f"teacher.model.path={master}",
        f"trainer.default_local_dir={tmp_path / 'run'}",
    ]
    settings += [
        f"data={{train_files:{tasks},val_files:{tasks},max_response_length:1}}",
        "rollout={n:16,val_kwargs:{n:32,temperature:1}}",
    ]
    history = read_metrics(
        train(configure("algorithm=distill", *settings, "actor.optim.lr=2e-3", "trainer.total_training_steps=25"))
    )
    assert history[-1]["val-aux/teacher_kl"] < 0.3 * history[0]["val-aux/teacher_kl"]
    assert not any("val-core" in key for key in history[0])


def test_another_tokenizer_is_refused_before_any_model_loads(tiny_run, tmp_path, monkeypatch):
    other = tiny.save_model(tmp_path / "other", tokenizer=tiny.word_tokenizer([str(n) for n in range(400)]))
    monkeypatch.setattr("agent_r1.backends.choice.opened", None)
    with pytest.raises(AgentR1Error, match="has another tokenizer"):
        train(configure(*tiny_run, "algorithm=distill", f"teacher.model.path={other}"))


def test_the_teacher_of_a_remote_policy_takes_the_cpu_where_there_is_no_gpu(tiny_run, teacher, monkeypatch):
    config, notices = configure(*tiny_run, "backend=verl", "trainer.device=cuda", "model.dtype=bfloat16"), []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with opened_teacher(str(teacher), load_chat_format(str(teacher)), config, notices.append) as opened:
        (scores,) = opened.score([make_row([5, 6], [7, 8])])
    expected = tiny.plain_logprobs(AutoModelForCausalLM.from_pretrained(teacher), [5, 6], [7, 8])
    assert scores == pytest.approx(expected.tolist(), abs=1e-5)
    assert "the teacher runs on its CPU" in notices[0] and config.trainer.device == "cuda"


def varies_on_odd_tasks(data_source, solution_str, ground_truth, extra_info=None):
    return sum(solution_str.encode()) / 1000 if ground_truth % 2 else 1.0


@pytest.fixture
def numbered(tiny_model, tmp_path):
    tasks = write_jsonl(tmp_path / "tasks.jsonl", [{"question": "a", "answer": number} for number in range(1, 13)])
    return [
        *(
            f"model.path={tiny_model}",
            "rollout.n=3",
            f"data={{train_files:{tasks},shuffle:false,max_response_length:3}}",
        ),
        f"trainer={{default_local_dir:{tmp_path / 'run'},val_before_train:false,test_freq:-1}}",
        f"custom_reward_function={{path:{__name__},name:varies_on_odd_tasks}}",
    ]


def tasks_of(folder, step, trained=False):
    rows = read_rollouts(folder, f"train_{step:06d}")
    return sorted({int(row["ground_truth"]) for row in rows if not trained or row["advantage"] is not None})


def test_groups_without_signal_are_replaced_up_to_the_limit(numbered):
    settings = [*numbered, "data.train_batch_size=4", "algorithm.filter_groups={enable:true,max_num_gen_batches:2}"]
    train(configure(*settings, "trainer.total_training_steps=1"))
    folder = train(configure(*settings, "trainer.total_training_steps=2"))
    assert [tasks_of(folder, step) for step in (1, 2)] == [[1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 11, 12]]
    assert tasks_of(folder, 1, trained=True) == [1, 3, 5]
    assert read_metrics(folder)[1]["rollout/no_signal_groups"] == 0.5


def test_a_resume_with_another_batch_size_takes_each_task_once(numbered):
    train(configure(*numbered, "data.train_batch_size=2", "trainer.total_training_steps=2"))
    folder = train(configure(*numbered, "data.train_batch_size=5"))
    assert [tasks_of(folder, line["step"]) for line in read_metrics(folder)[1:]] == [
        [1, 2],
        [3, 4],
        [5, 6, 7, 8, 9],
        [10, 11, 12],
    ]


class BestAtTheSecond:
    validations = 0

    def __call__(self, data_source, solution_str, ground_truth, extra_info=None):
        self.validations += ground_truth == "held out"
        return float(self.validations == 2)


best_at_the_second = BestAtTheSecond()


def test_the_best_checkpoint_is_kept_beside_the_newest(numbered, tmp_path):
    val = write_jsonl(tmp_path / "val.jsonl", [{"question": "b", "answer": "held out"}])
    settings = [f"data.val_files={val}", "custom_reward_function.name=best_at_the_second", "data.train_batch_size=1"]
    folder = train(
        configure(
            *numbered, *settings, "trainer={total_training_steps:4,test_freq:1,save_freq:3,max_actor_ckpt_to_keep:1}"
        )
    )
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step_2", "step_4"]
    assert (folder / "best").resolve().name == "step_2"
