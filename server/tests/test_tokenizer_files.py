"""The tokenizer that the router gets, against AutoTokenizer on the same folder."""

import io
import json

import pytest
import sentencepiece
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.models.auto import tokenization_auto
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from text_gen.checkpoint import tokenizer_class
from text_gen.checkpoint.find import locate
from text_gen.checkpoint.tokenizer import clean_tokenizer, clean_tokenizer_config
from text_gen.checkpoint.wrappers import WRAPPERS
from text_gen.errors import Failure
from text_gen.models import FAMILIES

SETTINGS, MAP, LISTED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TEXTS = [
    "one<|pad|>two",
    " one <a> two <b>three<c> <|endoftext|> four",
    "<s>one</s> two<s>  three",
    "one <old> two<unk>",
]


def byte_level(*, in_sequence=False):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not in_sequence)
    if in_sequence:
        split = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, tokenizer.pre_tokenizer])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.add_tokens([AddedToken("<old>", normalized=False)])
    return tokenizer


def like_llama_2(scheme=None):
    pieces = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 127))]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    if scheme:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def save(tmp_path, tokenizer, model_type, files, **config):
    (folder := tmp_path / "model").mkdir()
    if tokenizer:
        tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in ({"config.json": {"model_type": model_type, **config}} | files).items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def prepared(folder):
    return clean_tokenizer(locate(str(folder)), folder.parent, trust_remote_code=False)


def assert_as_in_transformers(folder):
    ours, theirs = Tokenizer.from_file(str(prepared(folder))), transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text).ids == ids, text
        assert ours.decode(ids) == theirs.backend_tokenizer.decode(ids), text


def flagged(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": False, "single_word": False} | flags


STORED = {"256": flagged("<|endoftext|>", special=True), "257": flagged("<old>", special=False)}
TOKENS = {
    "pad": {SETTINGS: {"pad_token": "<|pad|>"}},
    "pad with flags": {SETTINGS: {"pad_token": {"__type": "AddedToken", **flagged("<a>", lstrip=True)}}},
    "a word of the vocabulary": {SETTINGS: {"pad_token": "w"}},
    "additional": {SETTINGS: {"additional_special_tokens": ["<b>", "<a>", "<old>"], "pad_token": "<|pad|>"}},
    "extra": {SETTINGS: {"extra_special_tokens": ["<a>"], "additional_special_tokens": ["<b>"]}},
    "extra by name": {SETTINGS: {"extra_special_tokens": {"x_token": "<a>"}, "additional_special_tokens": ["<b>"]}},
    "no extra": {SETTINGS: {"extra_special_tokens": {}, "additional_special_tokens": ["<b>"]}},
    "its own name": {SETTINGS: {"image_token": "<c>", "mask_token": "<a>", "eos_token": "<b>", "unk_token": None}},
    "an ordinary token as the end": {SETTINGS: {"eos_token": "<old>"}},
    "decoder": {SETTINGS: {"added_tokens_decoder": STORED | {"258": flagged("<a>", rstrip=True)}, "eos_token": "<a>"}},
    "other flags": {SETTINGS: {"added_tokens_decoder": STORED | {"257": flagged("<old>", lstrip=True, special=True)}}},
    "map": {MAP: {"pad_token": flagged("<a>", rstrip=True), "additional_special_tokens": ["<b>"]}},
    "map over config": {SETTINGS: {"pad_token": "<a>"}, MAP: {"pad_token": "<b>"}},
    "both lists": {SETTINGS: {"additional_special_tokens": ["<a>"]}, MAP: {"additional_special_tokens": ["<b>"]}},
    "both extra": {SETTINGS: {"extra_special_tokens": ["<a>"]}, MAP: {"extra_special_tokens": ["<b>"]}},
    "decoder over map": {SETTINGS: {"added_tokens_decoder": STORED}, MAP: {"pad_token": "<b>"}, LISTED: {"<a>": 258}},
    "listed": {LISTED: {"<b>": 259, "<a>": 258, "<old>": 257}, MAP: {"pad_token": "<b>", "sep_token": "<c>"}},
    "prefix space": {SETTINGS: {"add_prefix_space": True}},
    "bos and eos": {SETTINGS: {"add_bos_token": True, "add_eos_token": True, "bos_token": "<a>", "eos_token": "<b>"}},
}


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_neox", "qwen2", "starcoder2"])
@pytest.mark.parametrize("files", TOKENS.values(), ids=TOKENS)
def test_the_other_files_add_what_they_add_in_transformers(tmp_path, model_type, files):
    assert_as_in_transformers(save(tmp_path, byte_level(in_sequence=model_type == "qwen2"), model_type, files))


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "granite"])
@pytest.mark.parametrize("named", ["Qwen2TokenizerFast", "PreTrainedTokenizerFast", "LlamaTokenizer"])
def test_a_prefix_space_counts_for_the_classes_that_take_it(tmp_path, model_type, named):
    files = {SETTINGS: {"tokenizer_class": named, "add_prefix_space": True}}
    assert_as_in_transformers(save(tmp_path, byte_level(in_sequence=True), model_type, files))


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("scheme", [None, "first", "always"])
@pytest.mark.parametrize(
    "settings",
    [
        {"legacy": False},
        {"legacy": True},
        {"legacy": False, "add_prefix_space": False},
        {"add_prefix_space": True},
        {"legacy": False, "add_prefix_space": None, "add_bos_token": False, "add_eos_token": True},
    ],
    ids=str,
)
def test_sentencepieces_leading_space_is_put_where_transformers_puts_it(tmp_path, model_type, scheme, settings):
    files = {SETTINGS: {"tokenizer_class": "LlamaTokenizer", **settings}}
    assert_as_in_transformers(save(tmp_path, like_llama_2(scheme), model_type, files))


def test_the_stored_rules_for_splitting_are_kept(tmp_path):
    stored = byte_level()
    stored.normalizer = normalizers.Lowercase()
    folder = save(tmp_path, stored, "gpt2", {SETTINGS: {"pad_token": "<|pad|>"}})
    assert Tokenizer.from_file(str(prepared(folder))).encode("A<|pad|>").tokens == ["a", "<|pad|>"]


def test_files_that_agree_are_used_where_they_are(tmp_path):
    folder = save(tmp_path, byte_level(), "llama", {SETTINGS: {"added_tokens_decoder": STORED, "legacy": False}})
    assert prepared(folder) == folder / "tokenizer.json"


def test_the_tokens_that_a_class_implies_reach_the_router(tmp_path):
    files = {SETTINGS: {"tokenizer_class": "LlamaTokenizer", "bos_token": None}}
    settings = json.loads(prepared(save(tmp_path, like_llama_2(), "llama", files)).with_name(SETTINGS).read_text())
    assert (settings["bos_token"], settings["eos_token"]) == (None, "</s>")


def test_a_tokenizer_that_stands_alone_has_the_end_token_of_its_familys_class(tmp_path):
    folder = save(tmp_path, byte_level(), "qwen3", {})
    settings = json.loads(prepared(folder).with_name(SETTINGS).read_text())
    assert settings["eos_token"] == transformers.AutoTokenizer.from_pretrained(folder).eos_token


@pytest.mark.parametrize("settings", [{"pad_token": 5}, {"added_tokens_decoder": {"x": {}}}, {"eos_token": {"a": 1}}])
def test_malformed_tokens_are_refused(tmp_path, settings):
    with pytest.raises(Failure, match="not laid out as transformers saves them"):
        prepared(save(tmp_path, byte_level(), "llama", {SETTINGS: settings}))


def test_the_stated_classes_are_those_of_transformers():
    assert tokenizer_class.REGISTERED.keys() >= FAMILIES.keys() | WRAPPERS.keys()
    for model_type, name in tokenizer_class.REGISTERED.items():
        registered = tokenization_auto.TOKENIZER_MAPPING_NAMES.get(model_type)
        registered = registered and registered.removesuffix("Fast")
        assert name == (tokenizer_class.GENERIC if registered == "MistralCommonBackend" else registered), model_type
        is_overruled = model_type in tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
        assert (model_type in tokenizer_class.OVERRULED) == is_overruled, model_type
    for name, tokens in tokenizer_class.DEFAULT_TOKENS.items():
        assert getattr(transformers, name)().special_tokens_map == tokens, name


@pytest.mark.parametrize("number", ["Infinity", "-Infinity", "NaN", "1e999"])
def test_numbers_that_only_python_reads_do_not_reach_the_router(tmp_path, number):
    text = f'{{"model_max_length": {number}, "chat_template": "Infinity"}}'
    folder = save(tmp_path, byte_level(), "llama", {SETTINGS: text.encode()})
    for path in (prepared(folder).with_name(SETTINGS), clean_tokenizer_config(folder / SETTINGS, tmp_path)):
        assert json.loads(path.read_text()) == {"model_max_length": None, "chat_template": "Infinity"}


@pytest.fixture(scope="module")
def pieces():
    model, sentences = io.BytesIO(), ["one two three four", "Pack my box with five dozen liquor jugs!"]
    options = {"model_type": "bpe", "vocab_size": 60, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(sentences), model_writer=model, **options)
    return model.getvalue()


@pytest.mark.parametrize(
    ("model_type", "config", "files", "start"),
    [
        ("llama", {"bos_token_id": 1}, {}, [1]),
        ("llama", {}, {MAP: {"eos_token": "</s>"}}, [1]),
        ("mistral", {"bos_token_id": 2}, {}, [2]),
        ("llama", {"bos_token_id": None}, {}, []),
        ("llama", {"bos_token_id": 1}, {SETTINGS: {"add_bos_token": False}}, []),
        ("phi3", {"bos_token_id": 1}, {}, []),
    ],
)
def test_a_bare_sentencepiece_model_gets_the_bos_that_its_family_is_trained_with(
    tmp_path, pieces, model_type, config, files, start
):
    folder = save(tmp_path, None, model_type, {"tokenizer.model": pieces} | files, **config)
    expected = sentencepiece.SentencePieceProcessor(model_proto=pieces).encode("one two")
    assert Tokenizer.from_file(str(prepared(folder))).encode("one two").ids == start + expected
