"""A `tiktoken.model` as Kimi publishes it, against tiktoken itself."""

import base64
import json
import random

import pytest
import tiktoken
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from text_gen.checkpoint.find import locate
from text_gen.checkpoint.kimi_tokenizer import SPLIT
from text_gen.checkpoint.tokenizer import clean_tokenizer
from text_gen.errors import Failure

PIECES = [
    "It's",
    " they'RE",
    "camelCase",
    "HTTPServer",
    " 12345",
    "你好世界",
    "abc漢字def",
    "é",
    "🙂",
    "\r\n",
    "   ",
    "\t",
    "?!",
]


def texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randint(1, 12))) for _ in range(count)]


@pytest.fixture(scope="module")
def ranks():
    trained = Tokenizer(models.BPE())
    # Merges across words show whether the text is split where tiktoken splits it.
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trained.train_from_iterator(texts(0, 300), trainers.BpeTrainer(vocab_size=420, initial_alphabet=alphabet))
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    return {bytes(map(byte_of.get, token)): rank for token, rank in trained.get_vocab().items()}


def read(tmp_path, ranks, module="tokenization_kimi", change=lambda lines: lines):
    (folder := tmp_path / "model").mkdir()
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(change(lines)))
    added = {0: {"content": "[BOS]", "special": True}, 9: {"content": "<think>", "special": False}}
    settings = {
        "added_tokens_decoder": {len(ranks) + index: token | {"normalized": False} for index, token in added.items()},
        "bos_token": "[BOS]",
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": [f"{module}.TikTokenTokenizer", None]},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k2"}))
    found = locate(str(folder))
    return Tokenizer.from_file(str(clean_tokenizer(found, tmp_path, trust_remote_code=False)))


def test_ids_are_those_of_tiktoken(tmp_path, ranks):
    ours, size = read(tmp_path, ranks), len(ranks)
    special = {"[BOS]": size, f"<|reserved_token_{size + 1}|>": size + 1, "<think>": size + 9}
    reference = tiktoken.Encoding("kimi", pat_str=SPLIT, mergeable_ranks=ranks, special_tokens=special)
    for text in [*texts(1, 300), *(f"one {token}two" for token in special)]:
        ids = ours.encode(text).ids
        assert ids == reference.encode(text, allowed_special="all"), text
        assert ours.decode(ids, skip_special_tokens=False) == text
    assert ours.decode(list(special.values())) == "<think>"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module": "tokenization_other"}, "knows that only for Kimi's"),
        ({"change": lambda lines: lines[:100]}, "tokens are missing"),
        ({"change": lambda lines: [*lines, "<html>"]}, "not each a token in base64"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, ranks, options, message):
    with pytest.raises(Failure, match=message):
        read(tmp_path, ranks, **options)
