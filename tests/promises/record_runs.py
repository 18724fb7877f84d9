"""Trains the stored runs, and notes what the release then makes of them; see record.py."""

import json
import shutil

import torch
from agent_r1.model import hermes

from agent_r1 import ToolEnv
from tests.helpers import tiny
from tests.promises import stored_runs
from tests.promises.stored.agent import add
from tests.promises.stored_runs import LAST_STEP, PLACEHOLDER, STORED, STORED_STEP, agent_r1, policy

CALL = ['<tool_call>{"name": "add", ', '"arguments": {"a": 1, "b": 2}}', "</tool_call>"]
SHAPE = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "tie_word_embeddings": True}
LEARNING_METRICS = ("reward/", "val-core/", "actor/", "critic/")


def record(scratch):
    home = scratch / "stored"
    home.mkdir()
    shutil.copy(STORED / "agent.py", home)
    _write_tasks(home)
    _save_model(home / "model")
    for name, overrides in _settings(home).items():
        agent_r1("train", *overrides, f"trainer.default_local_dir={home / name}")
    shutil.rmtree(STORED)
    stored_runs.copy(home, STORED, home, PLACEHOLDER)
    (STORED / "expected").mkdir()
    for name in stored_runs.RUNS:
        _record_outcome(home / name, scratch / f"{name}-exported")


def _write_tasks(home):
    sums = [{"question": f"What is {n} plus {n * n}?", "answer": str(n + n * n)} for n in range(8)]
    puzzles = [{"target": 3 * n + 3, "nums": [n, n + 1, n + 2]} for n in range(1, 9)]
    for name, rows in {"sums": sums, "puzzles": puzzles}.items():
        for split, part in {"train": rows[:6], "val": rows[6:]}.items():
            (home / f"{name}_{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


def _save_model(folder):
    """Taught just enough to call the tool and then answer."""
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(CALL)
    system = {"role": "system", "content": hermes.describe_tools(ToolEnv([add]).tool_schemas)}
    call = {"role": "assistant", "content": "".join(CALL)}
    result = {"role": "user", "content": hermes.format_results(["3"])}
    model = tiny.make_model(vocab_size=len(tokenizer), **SHAPE)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(300):
        n = step % 8
        first = [system, {"role": "user", "content": f"What is {n} plus {n * n}?"}]
        losses = []
        for messages, reply in [(first, call["content"]), ([*first, call, result], "3")]:
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            losses.append(-tiny.plain_logprobs(model, prompt, tokenizer.encode(reply + tokenizer.eos_token)).min())
        if max(losses) < 0.3:
            break
        optimizer.zero_grad()
        sum(losses).backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _settings(home):
    def common(tasks):
        return [
            "profile=cpu",
            f"actor_rollout_ref.model.path={home}/model",
            f"custom_reward_function.path={home}/agent.py",
            f"data={{train_files:{home}/{tasks}_train.jsonl,val_files:{home}/{tasks}_val.jsonl}}",
            "data={train_batch_size:3,max_prompt_length:1024,max_response_length:6}",
            # Greedy, so that neither rounding nor another way to draw random numbers changes an episode.
            "actor_rollout_ref.rollout={n:1,top_k:1}",
            "actor_rollout_ref.actor={optim:{lr:2e-3,lr_warmup_steps:0},entropy_coeff:0,entropy_target:null}",
            f"trainer={{total_training_steps:{STORED_STEP},test_freq:2,save_freq:2}}",
        ]

    return {
        "critic": [
            *common("sums"),
            *("algorithm=steppo", "critic.optim.lr=2e-3", "actor_rollout_ref.model.train_only=[self_attn]"),
            "actor_rollout_ref.rollout.agent={default_agent_flow:agent_env_loop,max_steps:3}",
            f"actor_rollout_ref.rollout.agent.flow_args={{env_type:tool,tools:['{home}/agent.py:add']}}",
        ],
        "lora": [
            *common("puzzles"),
            *("recipe=countdown", "algorithm=reinforce"),
            "actor_rollout_ref.model={lora_rank:2,lora_alpha:4,train_only:[]}",
        ],
    }


def _record_outcome(run, exported):
    agent_r1("export", run, exported)
    logprobs = stored_runs.logprobs(stored_runs.load(exported), stored_runs.rollouts(run, f"val_{STORED_STEP:06d}"))
    agent_r1("eval", run, "--output", exported / "eval")
    report = json.loads((exported / "eval/report.json").read_text())
    stored_runs.resume(run)
    (weights,) = policy(run, LAST_STEP).glob("*.safetensors")
    shutil.copy(weights, STORED / f"expected/{run.name}.safetensors")
    metrics = [
        {key: value for key, value in line.items() if key.startswith(LEARNING_METRICS)}
        for line in stored_runs.metrics(run)[STORED_STEP + 1 :]
    ]
    outcome = {"logprobs": logprobs, "pass_at": report["pass_at"], "resumed": metrics}
    (STORED / f"expected/{run.name}.json").write_text(json.dumps(outcome, indent=1) + "\n")
