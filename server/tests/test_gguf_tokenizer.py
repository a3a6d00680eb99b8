"""The tokenizer that is rebuilt from a GGUF. `gguf_check.py` compares published ones with their sources."""

import io
import json
import random

import pytest
import sentencepiece
from gguf_files import TOKENIZER, llama_tensors, refusal_of, write
from tokenizers import Tokenizer, pre_tokenizers

from text_gen.check.memory import Machine
from text_gen.check.run import check
from text_gen.checkpoint.find import locate
from text_gen.checkpoint.gguf.container import LocalFile, read_set
from text_gen.checkpoint.gguf.folder import unpacked
from text_gen.checkpoint.gguf.pre_tokenizers import RULES
from text_gen.checkpoint.gguf.tokenizer import tokenizer_files
from text_gen.checkpoint.gguf.vocabulary import CONTROL, NORMAL, UNUSED, USER_DEFINED, Vocabulary
from text_gen.options import CheckOptions

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())


def vocabulary_of(tmp_path, keys, architecture="llama", **others):
    path = write(tmp_path / "m.gguf", {}, {}, architecture, tokenizer=keys, others=others)
    return Vocabulary(read_set([LocalFile(path)]))


def rebuilt(tmp_path, keys, architecture="llama"):
    return Tokenizer.from_str(tokenizer_files(vocabulary_of(tmp_path, keys, architecture))["tokenizer.json"].decode())


def byte_level(added, **keys):
    """`added` has the type of each token after the bytes and "12", which is token 256."""
    tokens, types = [*BYTES, "12", *added], [NORMAL] * 257 + list(added.values())
    return {"model": "gpt2", "pre": "llama-bpe", "tokens": tokens, "token_type": types, "merges": ["1 2"]} | keys


@pytest.mark.parametrize("pre", RULES)
def test_every_pre_tokenizer_loses_no_text(tmp_path, pre):
    tokenizer, text = rebuilt(tmp_path, byte_level({}, pre=pre)), "It's 12345 km.\r\n\n\t你好, ZÜRICH!  🙂"
    assert tokenizer.decode(tokenizer.encode(text).ids) == text


@pytest.mark.parametrize(("pre", "count"), [("gpt-2", 4), ("llama-bpe", 5), ("qwen2", 6), ("smollm", 6)])
def test_the_pre_tokenizer_decides_which_digits_can_merge(tmp_path, pre, count):
    assert len(rebuilt(tmp_path, byte_level({}, pre=pre)).encode("121200").ids) == count


def test_added_tokens_stay_whole_and_fillers_are_no_tokens(tmp_path):
    keys = byte_level({"<s>": CONTROL, "<think>": USER_DEFINED, "[PAD259]": UNUSED, "<e>": CONTROL}, bos_token_id=257)
    tokenizer = rebuilt(tmp_path, keys)
    assert tokenizer.encode("<think>12<e>").ids == [257, 258, 256, 260]
    assert tokenizer.decode([257, 258, 259, 256, 260]) == "<think>12"
    assert rebuilt(tmp_path, keys | {"add_bos_token": False}).encode("12").ids == [256]
    assert rebuilt(tmp_path, keys | {"pre": "qwen2", "eos_token_id": 260, "add_eos_token": True}).encode("").ids == [
        260
    ]


@pytest.mark.parametrize(
    ("added", "keys", "ends"),
    [
        ({"<|end_of_text|>": CONTROL, "<|eom_id|>": CONTROL, "<|x|>": CONTROL}, {}, ["<|end_of_text|>", "<|eom_id|>"]),
        ({"</s>": NORMAL, "<|im_end|>": CONTROL}, {}, ["<|im_end|>"]),
        ({"</s>": USER_DEFINED, "<end_of_turn>": USER_DEFINED}, {}, ["<end_of_turn>"]),
        ({"<|end|>": CONTROL, "<|return|>": CONTROL, "<|call|>": CONTROL}, {}, ["<|return|>", "<|call|>"]),
        ({"<|end|>": CONTROL, "<|return|>": CONTROL}, {"eom_token_id": 257}, ["<|return|>"]),
        ({"<|end|>": CONTROL}, {"eos_token_id": 2**32 - 1}, ["<|end|>"]),
        ({"<a>": NORMAL, "<b>": CONTROL}, {"eot_token_id": 258, "eom_token_id": 257}, ["<b>", "<a>"]),
    ],
)
def test_stop_tokens_are_the_stated_ones_and_those_known_by_their_text(tmp_path, added, keys, ends):
    vocabulary = vocabulary_of(tmp_path, byte_level(added, **keys))
    assert [vocabulary.tokens[id_] for id_ in vocabulary.end_ids] == ends


def test_sentencepiece_gives_the_ids_of_its_own_library(tmp_path):
    rng, saved = random.Random(0), io.BytesIO()
    words = ["".join(rng.choices("abcde", k=rng.randint(1, 7))) for _ in range(200)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(rng.choices(words, k=12)) for _ in range(300)),
        model_writer=saved,
        model_type="bpe",
        vocab_size=450,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        num_threads=1,
    )
    theirs, ids = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue()), list(range(450))
    keys = {"model": "llama", "tokens": theirs.id_to_piece(ids), "scores": theirs.get_score(ids)}
    keys["token_type"] = [2, 3, 3] + [6] * 256 + [1] * 191
    ours, unspaced = rebuilt(tmp_path, keys), rebuilt(tmp_path, keys, "gemma3")
    for _ in range(200):
        text = "".join(rng.choices([*words, *" " * 60, *"\nü🙂" * 9], k=12))
        assert ours.encode(text).ids == theirs.encode(text, add_bos=True), text
        assert unspaced.encode(f" {text}").ids == theirs.encode(text, add_bos=True), text
        assert ours.decode(ours.encode(text).ids) == text


@pytest.mark.parametrize("odd", ["", "\0", "a\0" * 5, "ü" * 300, "x" * 70_000], ids=range(5))
def test_any_token_is_read_back(tmp_path, odd):
    tokens = ["a", odd, "", "b"]
    assert vocabulary_of(tmp_path, {"tokens": tokens}).tokens == tokens


def test_templates_and_their_tokens_are_laid_out_for_the_router(tmp_path):
    templates = {"tokenizer.chat_template": "plain ü", "tokenizer.chat_template.tool_use": "tools"}
    vocabulary = vocabulary_of(tmp_path, TOKENIZER, **templates)
    contents = {name: content.decode() for name, content in tokenizer_files(vocabulary).items()}
    assert contents["chat_template.jinja"] == "plain ü"
    assert contents["additional_chat_templates/tool_use.jinja"] == "tools"
    assert json.loads(contents["tokenizer_config.json"])["eos_token"] == "<|endoftext|>"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"pre": "novel"}, "its pre-tokenizer is 'novel'"),
        ({"pre": None}, "names no pre-tokenizer"),
        ({"model": "t5"}, "of the kind 't5'"),
        ({"normalizer.lowercase": True}, "`tokenizer.ggml.normalizer.lowercase` is true"),
        ({"merges": ["no such"]}, "out of vocabulary"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused_unless_another_is_given(tmp_path, keys, words):
    path = write(tmp_path / "m.gguf", llama_tensors("F16"), tokenizer=TOKENIZER | keys)
    message = refusal_of(path, tmp_path)
    assert f"Cannot use the tokenizer in {path}" in message and words in message and "--tokenizer-id" in message
    other = unpacked(locate(str(write(tmp_path / "other.gguf", {}))), tmp_path / "other", only_tokenizer=True)
    found = unpacked(locate(str(path)), tmp_path / "own")
    assert check(found, CheckOptions(model=str(path)), Machine(1 << 34), tmp_path, other).tokenizer == other.tokenizer
