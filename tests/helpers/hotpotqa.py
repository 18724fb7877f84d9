"""Invented HotpotQA records, and encoders that are built without a download."""

import json
import math
import re
from collections import Counter

import numpy as np
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from agent_r1 import cli


def record(number):
    """The question names a book, whose paragraph names the author, whose paragraph holds the answer."""
    book, author, town = f"Book{number}", f"Author{number}", f"Town{number}"
    return {
        "_id": f"id{number}",
        "question": f"Where did the writer of {book} grow up?",
        "answer": town,
        "supporting_facts": [[book, 1], [author, 0]],
        "context": [
            [book, ["It is a novel.", f"Its writer is {author}."]],
            [author, [f"Born in {town}."]],
            ["Novel", ["A long story, told in a café."]],
        ],
        "type": "bridge",
        "level": "easy",
    }


RECORDS = [record(number) for number in range(24)]


def save_encoder(folder, records=RECORDS, dimension=256, seed=0):
    """A random vector per word, the longer the rarer the word is: texts that share rare words are close."""
    texts = {f"{title} {' '.join(sentences)}" for each in records for title, sentences in each["context"]}
    counts = Counter(word for text in sorted(texts) for word in sorted(set(re.findall(r"\w+", text.lower()))))
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["?", *counts])}, unk_token="?"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    rarity = np.array([0.01, *(math.log(len(texts) / count) ** 2 for count in counts.values())])
    weights = np.random.default_rng(seed).normal(size=(len(rarity), dimension)) * rarity[:, None]
    module = StaticEmbedding(tokenizer, embedding_weights=weights.astype(np.float32))
    SentenceTransformer(modules=[module], device="cpu").save(str(folder), create_model_card=False)
    return str(folder)


def write_raw(folder, train=RECORDS[:20], dev=RECORDS[20:]):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "hotpot_train_v1.1.json").write_text(json.dumps(train))
    (folder / "hotpot_dev_distractor_v1.json").write_text(json.dumps(dev))
    return folder


def pull(*options):
    assert cli.main(["dataset", "pull", "hotpotqa", *map(str, options)]) == 0


def build(source, data_dir, encoder, *options):
    pull("--source", source, "--local_save_dir", data_dir, "--embedding_model_name", encoder, *options)
    return data_dir
