"""What makes long episodes cheap changes no prompt, no id and no stored column."""

import asyncio
import copy
import dataclasses
import json
import pickle
import random
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from agent_r1 import AgentFlowBase, AgentFlowOutput, Episode, Step, Trajectory
from agent_r1.chat import encoder
from agent_r1.chat.format import ChatFormat
from agent_r1.flow.base import FLOWS
from agent_r1.model_input import ModelInput
from agent_r1.runs import rollouts
from agent_r1.trainer.advantages import training_steps
from tests.helpers import tiny
from tests.helpers.formats import FAMILIES, family_format
from tests.helpers.support import make_task, play, registered

PARTS = [*"ab 1.'\n\t\r", " ", "  ", "'s", "23", "é", "e\u0301", "语", "\xa0", "\x1c", "\x85", "\u180e", "<|im_end|>"]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
SPLITS = {
    "gpt2": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]),
    "qwen": pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(encoder.KNOWN_SPLITS[0]), "isolated"), BYTES]),
    "llama": pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(encoder.KNOWN_SPLITS[1]), "isolated"), BYTES]),
    "across words": BYTES,
    "sentencepiece": pre_tokenizers.Metaspace(split=False),
}


def noise(rng, parts):
    return "".join(rng.choices(PARTS, k=parts))


def trained_tokenizer(kind):
    backend, rng = Tokenizer(models.BPE()), random.Random(0)
    backend.pre_tokenizer, backend.normalizer = SPLITS[kind], normalizers.NFC()
    backend.decoder = decoders.Metaspace() if kind == "sentencepiece" else decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=["<|im_end|>"], show_progress=False)
    backend.train_from_iterator([noise(rng, 40) for _ in range(200)], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=tiny.CHATML)


@pytest.mark.parametrize("kind", SPLITS)
def test_ids_are_the_tokenizers_own(kind, monkeypatch):
    monkeypatch.setattr(encoder, "CACHE_BYTES", 20_000)
    tokenizer, rng = trained_tokenizer(kind), random.Random(1)
    texts = [noise(rng, size) for size in [*range(40), *range(40), 3000, 3000, 3000]]
    ours = encoder.Encoder(tokenizer)

    async def encode_all():
        return [ids.tolist() for ids in await asyncio.gather(*map(ours.encode, texts))]

    assert asyncio.run(encode_all()) == [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    assert ours._by_words == (kind not in ("across words", "sentencepiece"))


def test_long_texts_share_a_batch_off_the_loop_and_fail_alone(monkeypatch):
    ours, batches = encoder.Encoder(trained_tokenizer("across words")), []
    tokenize = ours._tokenize
    monkeypatch.setattr(ours, "_tokenize", lambda new: batches.append(threading.current_thread()) or tokenize(new))

    async def encode_all():
        return await asyncio.gather(*(ours.encode(each * 3000) for each in "ab\ud800"), return_exceptions=True)

    assert [type(each) for each in asyncio.run(encode_all())] == [np.ndarray, np.ndarray, UnicodeEncodeError]
    assert len(batches) == 1 and batches[0] is not threading.current_thread()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_conversation_renders_as_in_transformers(stock_template, family):
    chat, messages = family_format(stock_template, family), [{"role": "user", "content": "hello"}]
    parameters = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": parameters}}]
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": '{"a": 2}'}}
    messages += [{"role": "assistant", "content": "", "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "2", "tool_call_id": "abcdefghi"}]
    for turn in range(3):
        messages += [{"role": "assistant", "content": f"<think>\nhm\n</think>\n\n{turn}"}]
        messages += [{"role": "user", "content": "more"}]
        plain = chat._adapted(copy.deepcopy(messages))
        expected = chat.tokenizer.apply_chat_template(plain, tools=tools, tokenize=False, add_generation_prompt=True)
        assert chat.render(messages, tools) == expected


def test_packed_ids_keep_their_value_whatever_is_appended():
    rng, pairs = random.Random(0), [(ModelInput.of([]), [])]
    for _ in range(300):
        (packed, ids), more = rng.choice(pairs[-5:]), rng.choices([1, 2], k=rng.randrange(4))
        pairs.append((packed.extended(more), ids + more))
    for (packed, ids), (other, others) in zip(pairs, pairs[1:], strict=False):
        assert packed.array.tolist() == ids and (packed == other) == (ids == others)
        assert other.starts_with(packed) == (others[: len(ids)] == ids)


class Growing(AgentFlowBase):
    async def run(self, sampling_params, **row):
        messages, steps = row["raw_prompt"], []
        for turn in range(40):
            steps.append(step := await self.generate(messages))
            step.reward_score = 1.0
            messages += [{"role": "assistant", "content": step.text}, {"role": "user", "content": f"turn {turn}"}]
        assert type(steps[0].prompt_ids) is list
        return AgentFlowOutput(steps)


def test_steps_share_their_prompts_and_users_get_lists(chat):
    flow = f"agent.default_agent_flow={registered(FLOWS, Growing)}"
    (episode,), prompts = play(chat, lambda prompt: "yes", [make_task()], flow, "data.max_prompt_length=9999")
    assert episode.error is None
    rows = [item.row for item in training_steps([episode])]
    assert all(np.shares_memory(row.tokens, rows[-1].tokens) for row in rows[:-1])
    for step, row, prompt in zip(pickle.loads(pickle.dumps(episode)).steps, rows, prompts, strict=True):
        assert json.loads(json.dumps(dataclasses.asdict(copy.copy(step))))["prompt_ids"] == chat.encode(prompt)
        assert type(step.prompt_ids) is list and step.prompt_ids + step.response_ids == row.tokens.tolist()
    first, second = episode.steps[:2]
    first.prompt_ids = [7, *first.prompt_ids[1:]]
    assert first.prompt_ids[0] == 7 and second.prompt_ids == chat.encode(prompts[1])


@pytest.mark.parametrize("kind", ["gpt2", "sentencepiece"])
def test_every_stored_row_holds_its_whole_prompt(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(rollouts, "TOKENS_PER_GROUP", 500)
    chat, rng = ChatFormat(trained_tokenizer(kind), [0]), random.Random(0)
    ids = chat.encode(noise(rng, 400)) + rng.choices(range(chat.vocab_size), k=100)
    prompts = [ids[:end] for end in range(1, len(ids), 3)] + [ids[5:], ids]
    steps = [Step(prompt_ids=prompt, response_ids=[1], logprobs=[0.0]) for prompt in prompts]
    rollouts.write_rollouts(tmp_path / "r.parquet", [Episode(trajectories=[Trajectory(steps=steps)])], chat)
    table = pq.read_table(tmp_path / "r.parquet")
    assert table["prompt_ids"].to_pylist() == prompts
    texts = chat.tokenizer.batch_decode(prompts, clean_up_tokenization_spaces=False)
    assert table["prompt_text"].to_pylist() == texts
