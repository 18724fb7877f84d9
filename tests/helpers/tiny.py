"""Tiny random models and tokenizers, built without a download."""

import random

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": 0,
    "pad_token_id": None,
}


def byte_tokenizer():
    """Every byte is a token, and so are a few longer pieces: a text has more than one split."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|im_end|>", "<|im_start|>", "<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["user\nassistant\nsystem\n<answer> <tool_call> name arguments from"], trainer)
    return _wrap(tokenizer, CHATML)


def word_tokenizer(words):
    vocabulary = {word: index for index, word in enumerate(["<|im_end|>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<|im_end|>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return _wrap(tokenizer, "{% for m in messages %}{{ m.content }} {% endfor %}")


def _wrap(tokenizer, template):
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=template
    )


def make_model(family="llama", vocab_size=300, seed=0, **changes):
    torch.manual_seed(seed)
    attention = changes.pop("attn_implementation", None)
    config = AutoConfig.for_model(family, **{**SHAPE, "vocab_size": vocab_size, **changes})
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation=attention).eval()
    for name, weight in model.named_parameters():
        if name.endswith("proj.bias"):
            torch.nn.init.normal_(weight, std=0.2)
    return model


def save_model(folder, family="llama", tokenizer=None, **changes):
    tokenizer = tokenizer or byte_tokenizer()
    make_model(family, len(tokenizer), **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def at_reply(run, model, prompt, response):
    """What `run` gives for one plain row, where it predicts the response.

    A pass beyond LongRoPE's original context changes the earlier positions too, so those get a pass of their own.
    """
    ids = torch.tensor([[*prompt, *response]])
    outputs = run(ids)[:-1]
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and ids.shape[1] > (switch := rope["original_max_position_embeddings"]):
        outputs = torch.cat([run(ids[:, :switch]), outputs[switch:]])
    return outputs[len(prompt) - 1 :]


def plain_log_softmax(model, prompt, response, temperature=1.0):
    """The independent answer: unmodified transformers on one plain row."""
    logits = at_reply(lambda ids: model(ids, use_cache=False).logits[0], model, prompt, response)
    return (logits / temperature).log_softmax(-1)


def plain_logprobs(model, prompt, response, temperature=1.0):
    return plain_log_softmax(model, prompt, response, temperature)[range(len(response)), list(response)]


def branching_pairs(seed, count=14):
    """Prompts and replies that repeat, extend and branch off one another."""
    rng = random.Random(seed)
    sequences = [[rng.randrange(300) for _ in range(12)]]
    for _ in range(count):
        base = rng.choice(sequences)
        sequences.append(base[: rng.randint(0, len(base))] + [rng.randrange(300) for _ in range(rng.randint(2, 14))])
    cuts = [(tokens, rng.randint(1, len(tokens) - 1)) for tokens in [*sequences, sequences[1]]]
    return [(tokens[:cut], tokens[cut:]) for tokens, cut in [*cuts, cuts[2]]]


@torch.no_grad()
def assert_sampled_by(model, rows, temperature=1.0, tolerance=2e-4):
    assert rows
    for row in rows:
        expected = plain_logprobs(model, row["prompt_ids"], row["response_ids"], temperature)
        np.testing.assert_allclose(row["logprobs"], expected, atol=tolerance)
