"""A base model stops where its template ends a turn, and learns from a teacher whose tokens differ."""

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from agent_r1 import train
from agent_r1.chat.loading import load_chat_format
from agent_r1.chat.turn_end import find_turn_end
from agent_r1.engine.export import export_policy
from agent_r1.trainer.teacher import check_teacher, opened_teacher
from tests.helpers import tiny
from tests.helpers.formats import TAG
from tests.helpers.support import configure, make_row, read_metrics, read_rollouts, write_jsonl

WORDS = ["<|endoftext|>", "<|im_end|>", "<|im_start|>", "user", "assistant", "hi", "ok", "and", "on"]
PROMPT = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


def saying(folder, eos, text):
    """A model with ChatML's template, taught to go on from the prompt with this text."""
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, unk_token=WORDS[0]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(WORDS[:3])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos, chat_template=tiny.CHATML)
    model = tiny.make_model(vocab_size=len(WORDS), eos_token_id=WORDS.index(eos))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(60):
        optimizer.zero_grad()
        (-tiny.plain_logprobs(model, tokenizer.encode(PROMPT), tokenizer.encode(text)).sum()).backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def distilled(student, teacher, tmp_path, *overrides):
    tasks = write_jsonl(tmp_path / "tasks.jsonl", [{"prompt": "hi"}])
    settings = f"model.path={student}", f"teacher.model.path={teacher}", "actor.optim.lr=1e-6", "rollout={n:1,top_k:1}"
    trainer = (
        f"trainer={{default_local_dir:{tmp_path / 'run'},total_training_steps:1,val_before_train:false,test_freq:-1}}"
    )
    data = f"data={{train_files:{tasks},max_response_length:6,train_batch_size:1}}"
    return train(configure("algorithm=distill", *settings, trainer, data, *overrides))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_base_model_stops_at_the_end_of_its_turn_and_so_does_its_export(tmp_path, lora_rank):
    base = saying(tmp_path / "base", "<|endoftext|>", "ok <|im_end|> and on <|endoftext|>")
    run = distilled(base, base, tmp_path, f"model.lora_rank={lora_rank}")
    (row,) = read_rollouts(run, "train_000001")
    expected = [WORDS.index("ok"), WORDS.index("<|im_end|>")]
    assert (row["response_text"], row["response_ids"]) == ("ok", expected)
    assert read_metrics(run)[1]["teacher/kl"] == pytest.approx(0, abs=1e-5)
    shown = load_chat_format(str(base)).write_reply(
        [{"role": "user", "content": "hi"}], {"role": "assistant", "content": "ok"}, None
    )
    assert shown == expected
    checkpoint = run / "checkpoints/step_1/huggingface"
    export_policy(checkpoint, tmp_path / "export", None, None, False, print)
    for folder in [tmp_path / "export", *[checkpoint] * (not lora_rank)]:
        ids = AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([row["prompt_ids"]]), max_new_tokens=6)
        assert ids[0, len(row["prompt_ids"]) :].tolist() == expected


def test_stopping_is_not_punished_where_the_teacher_stops_with_its_own_token(tmp_path):
    base = saying(tmp_path / "base", "<|endoftext|>", "ok <|endoftext|>")
    twin = saying(tmp_path / "twin", "<|im_end|>", "ok <|im_end|>")
    (row,) = read_rollouts(distilled(base, twin, tmp_path), "train_000001")
    ours, theirs = (
        tiny.plain_log_softmax(AutoModelForCausalLM.from_pretrained(each), row["prompt_ids"], row["response_ids"])
        for each in (base, twin)
    )
    gaps = (
        theirs[0, WORDS.index("ok")] - ours[0, WORDS.index("ok")],
        theirs[1, :2].logsumexp(0) - ours[1, :2].logsumexp(0),
    )
    assert row["response_ids"] == [WORDS.index("ok"), 0] and theirs[1, 0] < -4
    assert row["advantage"] == pytest.approx(sum(gaps).item() / 2, abs=1e-5) and abs(row["advantage"]) < 0.1


def test_added_tokens_and_padding_may_differ(tmp_path):
    ours, theirs = tiny.byte_tokenizer(), tiny.byte_tokenizer()
    ours.add_tokens(["<think>", "<both>"])
    theirs.add_tokens(["<both>"])
    tiny.make_model(vocab_size=len(ours) + 20).save_pretrained(tmp_path / "student")
    ours.save_pretrained(tmp_path / "student")
    teacher, chat = (
        str(tiny.save_model(tmp_path / "teacher", tokenizer=theirs)),
        load_chat_format(str(tmp_path / "student")),
    )
    prompt, padding = "a<both><think>", len(ours) + 10
    rows = [make_row(ours.encode(prompt), reply) for reply in ([*ours.encode("<think><both>"), padding, 70], [padding])]
    check_teacher(teacher, chat, configure())
    with opened_teacher(teacher, chat, configure(), print) as opened:
        scores, without_text = opened.score(rows)
    plain = AutoModelForCausalLM.from_pretrained(teacher)
    *think, both, last = tiny.plain_logprobs(
        plain, theirs.encode(prompt), [*theirs.encode("<think><both>"), 70]
    ).tolist()
    nan = float("nan")
    assert [*scores, *without_text] == pytest.approx([sum(think), both, nan, last, nan], abs=1e-4, nan_ok=True)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen2_5_base", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("llama3_1", "<|eot_id|>"),
        ("gemma3", "<end_of_turn>"),
        ("gemma4", "<turn|>"),
        ("phi4_mini", "<|end|>"),
        ("gptoss", "<|return|>"),
        ("glm4moe", "<|user|>"),
    ],
)
def test_the_end_of_a_turn_in_published_templates(stock_template, template, expected):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template, tokenizer.bos_token = stock_template(template), "<|endoftext|>"
    tokenizer.add_tokens(sorted(set(TAG.findall(tokenizer.chat_template))), special_tokens=True)
    assert tokenizer.decode([find_turn_end(tokenizer)]) == expected
