"""What the verl back end does that needs no verl. The rest is in tests/on_verl."""

import random

import numpy as np
import pytest
import torch

from agent_r1 import train
from agent_r1.backends import versions
from agent_r1.backends.merging import merge
from agent_r1.backends.verl import checks
from agent_r1.backends.verl.rows import TREE_FILLER, deal, trees
from agent_r1.config.keys import ignored_keys
from agent_r1.engine.request import Request
from agent_r1.errors import ConfigError
from agent_r1.runs.naming import run_directory
from agent_r1.trainer.main_agent_ppo import main
from tests.helpers import tiny
from tests.helpers.support import configure, expand, make_row, read_metrics
from tests.helpers.tiny import branching_pairs
from tests.helpers.updates import Harness, assert_close, batch, gradient, train_on


@pytest.mark.parametrize("seed", range(20))
def test_any_steps_on_any_ranks_are_each_there_once(seed):
    rng = random.Random(seed)
    pairs = rng.choices(branching_pairs(seed), k=rng.randrange(30))
    rows, ranks = [make_row(*pair) for pair in pairs], rng.randint(1, 9)
    shares = deal(merge(rows, with_last_target=True), ranks)
    assert len(shares) == ranks and len({len(share) for share in shares}) == 1 and shares[0]
    found = [(index, merged) for share in shares for merged in share for index in merged.steps]
    assert sorted(index for index, _ in found) == list(range(len(rows)))
    for index, merged in found:
        assert merged.tokens[: len(rows[index].tokens)].tolist() == rows[index].tokens.tolist()
    loads = [sum(len(merged.tokens) for merged in share) for share in shares]
    assert max(loads) - min(loads) <= max((len(row.tokens) for row in rows), default=0)


@pytest.mark.parametrize("seed", range(10))
def test_trees_keep_within_their_limit_and_give_every_rank_work(seed):
    rows, ranks = [make_row(*pair) for pair in branching_pairs(seed)], 1 + seed % 3
    budget = max(len(row.tokens) for row in rows) + 20 * seed
    shares = deal(trees(rows, ranks, budget), ranks, TREE_FILLER)
    found = [(index, step, row.tree) for share in shares for row in share for index, step in row.steps.items()]
    assert sorted(index for index, _, _ in found) == list(range(len(rows))) and all(share[0].steps for share in shares)
    for index, step, tree in found:
        assert len(tree.tokens) <= budget
        assert tree.labels[step.targets].tolist() == rows[index].tokens[rows[index].targets].tolist()
        last, nodes = tree.predictors[step.targets[-1]], np.arange(len(tree.tokens))
        assert tree.tokens[(nodes <= last) & (last < tree.subtree_ends)].tolist() == rows[index].tokens[:-1].tolist()
    assert len(trees(rows, 1, budget, max_leaves=1)) == len(merge(rows, with_last_target=False))


def test_steps_merge_only_when_they_extend_each_other_token_for_token():
    turns = [make_row([1, 2], [3]), make_row([1, 2, 3, 4], [5, 6]), make_row([1, 2, 3, 4, 5, 6, 7], [8])]
    merged = merge([*turns, make_row([1, 2, 9, 4], [5]), turns[1]], with_last_target=True)
    assert [(each.tokens.tolist(), sorted(each.steps)) for each in merged] == [
        ([1, 2, 3, 4, 5, 6, 7, 8], [0, 1, 2, 4]),
        ([1, 2, 9, 4, 5], [3]),
    ]
    (values,) = merge([make_row([1, 2], [3]), make_row([1, 2], [4])], with_last_target=False)
    assert values.tokens.tolist() == [1, 2]


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_importance_weights_are_truncated_and_carry_no_gradient(tiny_model, chat, level):
    correction = f"algorithm.rollout_correction={{rollout_is:{level},rollout_is_threshold:1.2}}"
    harness = Harness(tiny_model, chat, correction, "actor.use_kl_loss=false")
    plain, episodes, without_signal = tiny.make_model(vocab_size=len(chat.tokenizer)), batch()[:3], batch()[3:]
    steps = [step for episode in episodes for step in episode.steps]
    exact = [tiny.plain_logprobs(plain, step.prompt_ids, step.response_ids) for step in steps]
    torch.manual_seed(0)
    gaps = [0.2 * torch.randn(len(each)) for each in exact]
    for step, logprobs, gap in zip(steps, exact, gaps, strict=True):
        step.logprobs = (logprobs - gap).tolist()
    metrics = train_on(harness.updater, [*episodes, *without_signal], 1)
    weights = [(gap if level == "token" else gap.sum().expand(len(gap))).exp().clamp(max=1.2) for gap in gaps]
    terms = [-step.advantage * weight * each for step, weight, each in zip(steps, weights, exact, strict=True)]
    (torch.cat(terms).sum() / sum(len(step.logprobs) for each in batch() for step in each.steps)).backward()
    assert_close(harness.gradients[0], gradient(plain))
    assert 0 < metrics["actor/rollout_is_truncated"] < 1
    assert metrics["actor/rollout_is_weight"] == pytest.approx(torch.cat(weights).mean().item(), rel=1e-4)


@pytest.mark.parametrize("epochs", [1, 2])
def test_a_sampler_that_disagrees_is_measured_and_named(epochs, tiny_run, monkeypatch, capsys):
    append = Request.append
    monkeypatch.setattr(Request, "append", lambda request, token, logprob: append(request, token, logprob - 0.25))
    history = read_metrics(train(configure(*tiny_run, f"actor.ppo_epochs={epochs}")))
    assert [line["rollout/logprob_gap"] for line in history[1:]] == pytest.approx([0.25, 0.25], abs=1e-4)
    assert "disagree by 0.25 nats" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.n_gpus_per_node=0", "1 or more"),
        ("trainer.n_gpus_per_node=3 rollout.tensor_model_parallel_size=2", "a divisor of trainer.n_gpus_per_node"),
        ("trainer={nnodes:2,n_gpus_per_node:3} rollout.tensor_model_parallel_size=2", "does not fit evenly on 2 x 3"),
        ("trainer.device=cuda rollout.temperature=2.5", "from 0.01 to 2"),
        ("trainer.device=cuda rollout={temperature:0.7,top_p:0.9}", "cannot give the log-probs"),
        ("trainer.device=cuda model={lora_rank:8,dtype:float32}", "take no float32"),
        ("trainer.device=cuda model={lora_rank:513,dtype:bfloat16}", "up to rank 512"),
        ("backend=tinker rollout.server=start", "samplers of its own"),
        ("rollout.server=start trainer.ray_address=127.0.0.1:1", "GPUs that the Ray cluster counts as free"),
        ("backend=local rollout={server:start,temperature:0.7,top_k:5}", "cannot give the log-probs"),
        ("backend=local rollout.server=localhost:8000", "or a URL like"),
        ("trainer.device=cuda rollout.name=sglang", "Choose from: vllm, transformers"),
    ],
)
def test_a_dry_run_names_what_the_cluster_would_refuse(overrides, message, capsys):
    assert main(expand(["recipe=countdown", "backend=verl", *overrides.split(), "--dry-run"])) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("device", "changes", "message"),
    [
        ("cpu", {"verl": None}, r"needs verl==0.9.1, but none is installed.*\[verl\]"),
        ("cpu", {"transformers": "5.27.1"}, "needs transformers>=5.9,<5.11, but 5.27.1"),
        ("cpu", {"trl": "1.20.0"}, "pip uninstall trl"),
        ("cuda", {"vllm": "0.33.0"}, r"needs vllm==0.24.*\[cluster\]"),
    ],
)
def test_a_wrong_version_gets_its_install_command(device, changes, message, monkeypatch):
    installed = {"verl": "0.9.1", "transformers": "5.9.0", "ray": "2.61.0", "fastapi": "1", "cachetools": "1"}
    monkeypatch.setattr(versions, "installed", (installed | changes).get)
    with pytest.raises(ConfigError, match=message):
        checks.check_machine(configure("backend=verl", f"trainer.device={device}"), pytest.fail)


def test_keys_without_effect_on_verl_are_named():
    idle = ["verl.trainer.total_epochs", "verl.actor_rollout_ref.actor.optim.lr", "actor_rollout_ref.rollout.cache_gb"]
    used = ["verl.actor_rollout_ref.rollout.max_num_seqs", "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu"]
    assert set(ignored_keys(configure("backend=verl", *(f"{key}=2" for key in idle + used)))) == set(idle)


def test_a_rehearsal_gets_a_folder_of_its_own_and_local_runs_keep_theirs():
    assert run_directory(configure("recipe=countdown")).name.startswith("countdown-single-grpo-SmolLM2-135M-Instruct-")
    assert "-verl-" not in run_directory(configure("recipe=countdown")).name
    assert "-verl-" in run_directory(configure("recipe=countdown", "backend=verl")).name
