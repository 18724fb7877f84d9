"""Whole runs with a tiny model."""

import json

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from agent_r1 import AgentR1Error, cli, train
from agent_r1.algorithms import register_policy_loss
from tests.helpers import tiny
from tests.helpers.agents import CHATTER
from tests.helpers.support import WITH_VARIANTS, configure, read_metrics, read_rollouts, write_jsonl
from tests.helpers.tiny import assert_sampled_by

CONTRACT_METRICS = {
    *("step", "reward/mean", "timing_s/step", "timing_s/gen", "timing_s/update", "actor/grad_norm", "actor/entropy"),
    *("rollout/no_signal_groups", "rollout/errors"),
}
CONTRACT_COLUMNS = {
    *("task_id", "episode_id", "trajectory_id", "trajectory_name", "step_index", "prompt_ids", "response_ids"),
    *("logprobs", "prompt_text", "response_text", "reward", "advantage", "value", "anchor", "termination"),
}


def test_the_run_folder_keeps_the_contract(tiny_run, device, capsys):
    tiny_run.append("data.max_response_length=24")  # long enough for the sampler to make packed copies of the weights
    folder = train(configure(*tiny_run, "trainer.save_freq=1", "rollout.temperature=0.6", f"trainer.device={device}"))
    history = read_metrics(folder)
    assert [line["step"] for line in history] == [0, 1, 2]
    assert ["val-core/countdown/acc/mean@1" in line for line in history] == [True, False, True]
    assert history[1].keys() >= CONTRACT_METRICS and history[1]["actor/grad_norm"] > 0
    assert json.loads((folder / "run.json").read_text())["format_version"] == 2
    assert "temperature: 0.6" in (folder / "config.yaml").read_text()

    rows = read_rollouts(folder, "train_000002")
    assert len(rows) == 12 and rows[0].keys() >= CONTRACT_COLUMNS and len(read_rollouts(folder, "val_000000")) == 4
    assert history[2]["reward/mean"] == pytest.approx(np.mean([row["reward"] for row in rows]))
    # Also shows that no cache from the weights of step 0 outlived the update.
    policy = folder / "checkpoints/step_1/huggingface"
    assert_sampled_by(AutoModelForCausalLM.from_pretrained(policy), rows, 0.6)
    hello = [{"role": "user", "content": "hi"}]
    rendered = AutoTokenizer.from_pretrained(policy).apply_chat_template(hello, tokenize=False)
    assert rendered == "<|im_start|>user\nhi<|im_end|>\n"
    assert "agent_r1" not in (policy / "config.json").read_text()
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("profile=cpu", " left", "entropy", "% before", "step_2/huggingface"))


@pytest.mark.parametrize("mode", ["single", "stepwise"])
@pytest.mark.parametrize("algorithm", WITH_VARIANTS)
def test_every_algorithm_runs_countdown_in_both_modes(tiny_run, algorithm, mode):
    folder = train(configure(*tiny_run, f"algorithm={algorithm}", f"recipe.mode={mode}", "trainer.critic_warmup=0"))
    assert np.isfinite(list(read_metrics(folder)[-1].values())).all()
    for row in read_rollouts(folder, "train_000002"):
        assert row["advantage"] is not None and (row["value"] is not None) == (algorithm in ("ppo", "steppo", "capo"))


@pytest.mark.parametrize("extra", [["algorithm=steppo"], ["model.lora_rank=4"]])
def test_the_gpu_profiles_settings_train_and_resume(tiny_run, device, extra):
    settings = [*tiny_run, *extra, f"trainer.device={device}", "trainer.save_freq=1", "model.dtype=bfloat16"]
    settings.append("model.enable_gradient_checkpointing=true")
    train(configure(*settings))
    folder = train(configure(*settings, "trainer.total_training_steps=3"))
    assert [line["actor/grad_norm"] > 0 for line in read_metrics(folder)[1:]] == [True] * 3
    policy = AutoModelForCausalLM.from_pretrained(folder / "checkpoints/step_2/huggingface")
    assert_sampled_by(policy, read_rollouts(folder, "train_000003"), tolerance=0.15)


def test_only_the_runs_settings_decide_sampling_and_either_eos_stops(tiny_run, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    eos_ids = list(range(0, 300, 4))
    hostile = {"eos_token_id": eos_ids, "do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "temperature": 0.1}
    (model / "generation_config.json").write_text(json.dumps(hostile))
    folder = train(configure(*tiny_run, f"model.path={model}", "rollout.n=16"))
    rows = read_rollouts(folder, "train_000001")
    assert_sampled_by(AutoModelForCausalLM.from_pretrained(model), rows)
    assert len({row["response_ids"][-1] for row in rows if row["termination"] == "stop"}) > 5
    for row in rows:
        assert (row["termination"] == "stop") == (row["response_ids"][-1] in eos_ids)
        assert not set(row["response_ids"][:-1]) & set(eos_ids)


first_ratios = []


@register_policy_loss("watch_ratios")
def watch_ratios(tokens, config):
    first_ratios.append((tokens.logprobs.detach(), tokens.old_logprobs))
    return -tokens.advantages * tokens.logprobs, {"own_metric": torch.ones_like(tokens.logprobs)}


@pytest.mark.parametrize("history", ["append", "window", "rewrite", "qwen3 thinking"])
def test_the_learner_sees_each_step_as_the_sampler_did(tiny_run, tmp_path, history, request):
    """With a custom loss, at temperature 0.6, and with a pad token that is the EOS."""
    flow_args = [f"agent.flow_args.history={history}"] if " " not in history else ["agent.flow_args.think=true"]
    if history == "qwen3 thinking":
        tokenizer = tiny.byte_tokenizer()
        tokenizer.chat_template = request.getfixturevalue("stock_template")("qwen3")
        tiny_run = [*tiny_run, f"model.path={tiny.save_model(tmp_path / 'qwen3', 'qwen3', tokenizer)}"]
    first_ratios.clear()
    settings = [
        "actor.policy_loss.loss_mode=watch_ratios",
        "algorithm.use_kl_in_reward=true",
        "rollout.temperature=0.6",
    ]
    folder = train(configure(*tiny_run, *CHATTER, *flow_args, *settings, "trainer.total_training_steps=1"))
    rows = read_rollouts(folder, "train_000001")
    assert len(rows) == 3 * 4 * 3 and read_metrics(folder)[1]["actor/own_metric"] == pytest.approx(1)
    current, old = (torch.cat(column) for column in zip(*first_ratios, strict=True))
    np.testing.assert_allclose((current - old).exp(), 1, atol=1e-4)
    np.testing.assert_allclose(sorted(current), sorted(value for row in rows for value in row["logprobs"]), atol=2e-4)


def test_an_append_only_episode_costs_about_its_final_length(tiny_run):
    settings = ["agent.flow_args.turns=10", "data.max_response_length=20", "data.max_prompt_length=1000"]
    settings += ["algorithm=ppo", "rollout.n=1", "data.train_batch_size=1", "actor.ppo_max_token_len_per_gpu=64"]
    folder = train(configure(*tiny_run, *CHATTER, *settings, "actor.use_kl_loss=true", "trainer.critic_warmup=0"))
    *_, last = rows = read_rollouts(folder, "train_000001")
    final_length = len(last["prompt_ids"]) + len(last["response_ids"])
    metrics = read_metrics(folder)[1]
    assert len(rows) == 10 and metrics["tokens/flat"] > 5 * final_length
    for name, passes in {"sampler": 1, "policy": 1, "reference": 1, "critic": 2}.items():
        assert 0.95 * final_length < metrics[f"tokens/{name}"] / passes <= 1.05 * final_length


def test_histories_that_outgrow_the_cache_are_not_computed_over_and_over(tiny_run):
    settings = ["agent.flow_args.turns=10", "data.train_batch_size=10", "rollout.cache_gb=0.0008"]
    folder = train(configure(*tiny_run, *CHATTER, *settings, "trainer.total_training_steps=1"))
    last_steps = [row for row in read_rollouts(folder, "train_000001") if row["step_index"] == 9]
    final_lengths = sum(len(row["prompt_ids"]) + len(row["response_ids"]) for row in last_steps)
    assert final_lengths > 4 * 2083  # the cache's tokens
    assert read_metrics(folder)[1]["tokens/sampler"] < 1.3 * final_lengths


def test_a_hybrid_model_trains_on_plain_rows_and_says_so(tiny_run, tmp_path, capsys):
    model = tiny.save_model(tmp_path / "model", "lfm2", layer_types=["conv", "full_attention"])
    folder = train(configure(*tiny_run, f"model.path={model}"))
    assert "separate sequences" in capsys.readouterr().out
    assert_sampled_by(AutoModelForCausalLM.from_pretrained(model), read_rollouts(folder, "train_000001"))


def test_a_lora_checkpoint_loads_in_peft_and_exports_merged(tiny_run, tiny_model, tmp_path):
    folder = train(configure(*tiny_run, "model.lora_rank=4", "actor.use_kl_loss=true", "actor.optim.lr=0.05"))
    rows = read_rollouts(folder, "val_000002")
    assert_sampled_by(AutoPeftModelForCausalLM.from_pretrained(folder / "checkpoints/step_2/huggingface"), rows)
    assert cli.main(["export", str(folder), str(tmp_path / "merged")]) == 0
    assert not (tmp_path / "merged/adapter_config.json").exists()
    assert_sampled_by(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), rows)
    with pytest.raises(AssertionError):
        assert_sampled_by(AutoModelForCausalLM.from_pretrained(tiny_model), rows)


def test_train_only_leaves_the_other_weights(tiny_run, tiny_model):
    folder = train(configure(*tiny_run, "model.train_only=[self_attn]"))
    before = AutoModelForCausalLM.from_pretrained(tiny_model).state_dict()
    after = AutoModelForCausalLM.from_pretrained(folder / "checkpoints/step_2/huggingface").state_dict()
    assert all(torch.equal(before[name], after[name]) != ("self_attn" in name) for name in before)


def faulty_score(data_source, solution_str, ground_truth, extra_info=None):
    if ground_truth["target"] == 13:
        return float("nan")
    if ground_truth["target"] == 66:
        raise ConnectionError("the judge is down")
    return 0.5


@pytest.fixture
def faulty_run(tiny_run, tmp_path):
    def overrides(targets):
        tasks = write_jsonl(tmp_path / "tasks.jsonl", [{"target": target, "nums": [1, 2, 3]} for target in targets])
        reward = [f"custom_reward_function.path={__name__}", "custom_reward_function.name=faulty_score"]
        quiet = ["trainer.val_before_train=false", "trainer.test_freq=-1", "data.shuffle=false"]
        return [*tiny_run, *reward, *quiet, f"data.train_files={tasks}", "data.train_batch_size=4"]

    return overrides


def test_failed_episodes_are_left_out_counted_and_shown(faulty_run, capsys):
    folder = train(configure(*faulty_run([10, 13, 11, 12])))
    metrics = read_metrics(folder)[1]
    assert (metrics["rollout/errors"], metrics["reward/mean"], metrics["rollout/no_signal_groups"]) == (4, 0.5, 1)
    assert "tasks.jsonl:2" not in {row["task_id"] for row in read_rollouts(folder, "train_000001")}
    shown = capsys.readouterr().out
    assert "(task tasks.jsonl:2)" in shown and "reward nan" in shown and "100% of the groups carry no signal" in shown


def test_too_many_failures_stop_the_run_with_their_cause_and_it_resumes(faulty_run, tmp_path):
    with pytest.raises(AgentR1Error, match=r"(?s)8 of 16 episodes failed.*the judge is down"):
        train(configure(*faulty_run([1, 2, 3, 4, 66, 66, 5, 6])))
    assert "faulty_score" in (tmp_path / "run/errors.jsonl").read_text()
    assert (tmp_path / "run/checkpoints/step_1").is_dir()
    folder = train(configure(*faulty_run([1, 2, 3, 4, 7, 8, 5, 6]), "trainer.resume_mode=accept_changes"))
    assert [line["step"] for line in read_metrics(folder)] == [0, 1, 2]


def test_val_only_measures_the_checkpoint_and_changes_no_history(tiny_run):
    folder = train(configure(*tiny_run))
    history = read_metrics(folder)
    evaluation = train(configure(*tiny_run, "trainer.val_only=true"))
    assert read_metrics(folder) == history and evaluation == folder / "evaluations/1"
    train(configure(*tiny_run, "trainer.val_only=true", "trainer.resume_mode=disable"))
    with pytest.raises(AgentR1Error, match="its figures are not those of this command"):
        train(configure(*tiny_run, "actor.optim.lr=0.5"))
    assert read_metrics(folder) == history and "lr: 0.5" not in (folder / "config.yaml").read_text()
    assert read_rollouts(evaluation, "val_000002") == read_rollouts(folder, "val_000002")
