"""Whole runs, from the example scripts."""

import json

import pytest
from transformers import AutoModelForCausalLM

from agent_r1 import cli
from tests.helpers import tiny
from tests.helpers.doors import doors_task
from tests.helpers.processes import (
    PATIENCE_SECONDS,
    is_running,
    listening_addresses,
    run_to_end,
    script,
    started,
    wait_for,
)
from tests.helpers.support import ROOT, read_metrics, read_rollouts, write_jsonl

CALL = f"<tool_call>{json.dumps({'name': 'ring', 'arguments': {}}, separators=(',', ':'))}</tool_call>"


def assert_agreement(folder, route):
    for line in read_metrics(folder)[1:]:
        assert line["rollout/logprob_gap_max"] < route.tolerance and line["rollout/errors"] == 0


def test_a_model_learns_across_the_death_of_its_sampler(route, tmp_path):
    folder, log, hold = tmp_path / "run", tmp_path / "log", tmp_path / "hold"
    settings = [*doors_task(tmp_path, head_dim=64), *route.overrides(), f"trainer.default_local_dir={folder}"]
    settings.append(f"agent.flow_args.env_type={ROOT}/tests/helpers/agents.py:HeldDoors")
    command = script("grpo", "recipe=null", *settings, "rollout.n=16", "trainer={total_training_steps:40,test_freq:40}")
    with started(command, log, HOLD=str(hold)) as run:
        wait_for(lambda: (folder / "rollouts/train_000003.parquet").exists() or run.poll() is not None)
        hold.touch()
        wait_for(lambda: hold.read_text() or run.poll() is not None)
        assert run.poll() is None, log.read_text()
        family = run.children(recursive=True)
        if "trainer.device=cuda" not in settings:
            assert listening_addresses(family) == {"127.0.0.1"}
        next(member for member in family if "EngineCor" in member.name()).kill()
        hold.unlink()
        assert run.wait(PATIENCE_SECONDS) == 1
    assert "Stopped and saved at step" in log.read_text() and "Error: " in log.read_text(), log.read_text()
    wait_for(lambda: not any(map(is_running, family)))

    status, shown = run_to_end(command, log)
    assert status == 0 and "Resuming from step" in shown, shown
    history = read_metrics(folder)
    assert [line["step"] for line in history] == list(range(41))
    before, after = (line["val-core/default/acc/mean@50"] for line in (history[0], history[-1]))
    assert before < 0.1 and after > 0.9
    assert_agreement(folder, route)


def test_lora_on_tool_episodes_with_top_p(route, tmp_path):
    """One of the model's few words is a whole call, so that random weights use the tool."""
    tiny.save_model(
        tmp_path, tokenizer=tiny.word_tokenizer([CALL, "rang", "one", "three"]), head_dim=64, initializer_range=0.05
    )
    tasks = write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": "one"}, {"prompt": "three"}])
    (tmp_path / "bell.py").write_text("def ring() -> str:\n    return 'rang'\n")
    folder = tmp_path / "run"
    settings = [
        *(f"model={{path:{tmp_path},lora_rank:4}}", "actor.optim.lr=1e-2", "rollout={n:16,top_p:0.9}"),
        f"data={{train_files:{tasks},val_files:{tasks},max_response_length:8,max_prompt_length:200}}",
        f"agent={{default_agent_flow:agent_env_loop,max_steps:3,flow_args:{{env_type:tool,tools:['{tmp_path}/bell.py:ring']}}}}",
        f"custom_reward_function={{path:{ROOT / 'tests/helpers/agents.py'},name:length_score}}",
        f"trainer={{default_local_dir:{folder},total_training_steps:2,save_freq:1}}",
        "algorithm.rollout_correction.rollout_is=sequence",
    ]
    status, shown = run_to_end(script("grpo", "recipe=null", *route.overrides(), *settings), tmp_path / "log")
    assert status == 0, shown
    assert_agreement(folder, route)
    last = read_metrics(folder)[-1]
    assert last["actor/rollout_is_weight"] == pytest.approx(1, abs=10 * route.tolerance) and last["actor/kl_loss"] > 0
    rows = read_rollouts(folder, "train_000002")
    assert any(row["step_index"] > 0 and "rang" in row["prompt_text"] for row in rows)
    assert cli.main(["export", str(folder / "checkpoints/step_1"), str(tmp_path / "merged")]) == 0
    tiny.assert_sampled_by(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), rows, 1.0, route.tolerance)


def test_a_model_learns_while_the_server_samples_ahead(route, tmp_path):
    folder = tmp_path / "run"
    settings = [*doors_task(tmp_path, head_dim=64), *route.overrides(), f"trainer.default_local_dir={folder}"]
    settings += ["rollout.server=start"]
    settings += ["rollout.n=16", "trainer={total_training_steps:40,test_freq:40,max_staleness:1}"]
    status, shown = run_to_end(script("grpo", "recipe=null", *settings), tmp_path / "log")
    assert status == 0, shown
    history = read_metrics(folder)
    assert history[-1]["val-core/default/acc/mean@50"] > 0.9
    # Which iterations are stale depends on whether their episodes began before the update ended.
    assert max(line["rollout/staleness_max"] for line in history[1:]) >= 1
