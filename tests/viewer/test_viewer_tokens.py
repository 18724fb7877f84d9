import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from agent_r1.runs.rollouts import TokenTexts
from tests.helpers.support import read_rollouts
from tests.helpers.viewer import one_step, write_run


def texts_of(tokenizer):
    return TokenTexts(lambda text: tokenizer.encode(text).ids, tokenizer.decode)


def test_a_split_character_is_stored_on_its_last_token(chat, tmp_path):
    write_run(tmp_path, chat, train_1=[one_step(chat, "t:0", "é中🙂!<|im_end|>", 0)])
    (row,) = read_rollouts(tmp_path, "train_000001")
    assert row["response_tokens"] == ["", "é", "", "", "中", "", "", "", "🙂", "!", "<|im_end|>"]


def test_any_ids_spell_what_the_tokenizer_decodes(chat):
    texts = TokenTexts(chat.encode, lambda ids: chat.decode(ids, keep_special=True))
    rng = random.Random(0)
    for _ in range(300):
        ids = rng.choices(range(len(chat.tokenizer)), k=rng.randrange(40))
        assert len(texts(ids)) == len(ids) and "".join(texts(ids)) == chat.decode(ids, keep_special=True)


def test_a_token_may_end_one_character_and_begin_the_next():
    ((letters, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str("a中文")
    pieces = [letters[:1], letters[1:3], letters[3:5], letters[5:]]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    assert texts_of(tokenizer)([0, 1, 2, 3]) == ["a", "", "中", "文"]


@pytest.mark.parametrize(("ids", "expected"), [([0, 1], [" a", " cat"]), ([1, 2, 3, 1], [" cat", "", "é", " cat"])])
def test_sentencepiece_tokens_keep_their_spaces_and_bytes(ids, expected):
    tokenizer = Tokenizer(models.WordLevel({"▁a": 0, "▁cat": 1, "<0xC3>": 2, "<0xA9>": 3}, unk_token="▁a"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert tokenizer.decode([1]) == "cat" and texts_of(tokenizer)(ids) == expected
