"""End tokens and sampling defaults, from a model's configs."""

import json

import pytest
import transformers

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.generation import UNAPPLIED, GenerationConfig, SamplingDefaults
from text_gen.errors import Failure

SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "typical_p": 0.8, "repetition_penalty": 1.1}


@pytest.fixture
def read(tmp_path):
    def read(generation=None, **config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return GenerationConfig.read(Config.read(tmp_path))

    return read


def test_the_end_ids_are_those_of_both_configs(read):
    assert read(text_config={"eos_token_id": [1, 7]}).end_ids == (1, 7)
    assert read({"eos_token_id": [9, 2]}, eos_token_id=2, text_config={"eos_token_id": [0, -1]}).end_ids == (9, 2, 0)


@pytest.mark.parametrize(
    ("generation", "expected"), [({"eos_token_id": 9}, (9, 8)), ({"eos_token_id": 5}, (5, 2, 8)), ({}, (2, 8))]
)
def test_a_stale_end_id_that_is_ordinary_text_ends_nothing(read, tmp_path, generation, expected):
    (tmp_path / "tokenizer.json").write_text(json.dumps({"added_tokens": [{"id": 8}, {"id": 9}]}))
    assert read(generation, eos_token_id=[2, 8]).end_ids == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {}),
        ({"do_sample": True, "temperature": None}, {}),
        (SAMPLING, SAMPLING),
        (SAMPLING | {"do_sample": None}, SAMPLING),
        (SAMPLING | {"do_sample": False}, SAMPLING | {"temperature": 0}),
        ({"stop_strings": "End", "min_new_tokens": 2}, {"stop_strings": ("End",), "min_new_tokens": 2}),
        ({"presence_penalty": 1.5, "frequency_penalty": -1}, {"presence_penalty": 1.5, "frequency_penalty": -1}),
        ({"top_k": -1, "temperature": 0}, {"top_k": 0, "temperature": 0}),
        ({"top_k": 50.0, "top_p": 0}, {"top_k": 50, "top_p": 1e-37}),
        (
            {"bad_words_ids": [[4, 2], [2], [5]], "suppress_tokens": [6, 7], "eos_token_id": 2},
            {"bad_words": ((4, 2), (5,), (6,), (7,))},
        ),
    ],
)
def test_sampling_defaults(read, fields, expected):
    assert read(fields).sampling == SamplingDefaults(**expected)


@pytest.mark.parametrize("generation", [None, {}, {"top_p": 0.5}])
@pytest.mark.parametrize("section", ["text_config", "decoder"])
def test_the_keys_of_the_model_config_count_where_they_do_in_transformers(read, tmp_path, generation, section):
    config = {"top_k": 3, "top_p": None, "do_sample": True, section: SAMPLING}
    actual = read(generation, **config).sampling
    if generation is None:
        expected = transformers.GenerationConfig.from_model_config(config)
    else:
        expected = transformers.GenerationConfig.from_pretrained(tmp_path)
    assert actual == SamplingDefaults(**{name: getattr(expected, name) for name in SAMPLING})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", "0.7"),
        ("temperature", True),
        ("temperature", float("nan")),
        ("temperature", 1e39),
        ("top_k", 1.5),
        ("top_k", -2),
        ("top_p", 1.1),
        ("min_p", [0.1]),
        ("typical_p", 0),
        ("repetition_penalty", 1e-60),
        ("do_sample", "false"),
        ("bad_words_ids", [1, 2]),
        ("bad_words_ids", [[]]),
        ("bad_words_ids", [[2**32]]),
        ("suppress_tokens", ["a"]),
        ("stop_strings", ["a", ""]),
        ("presence_penalty", 3),
        ("min_new_tokens", -1),
    ],
)
def test_an_invalid_value_is_refused_by_name(read, name, value):
    with pytest.raises(Failure, match=rf"generation_config\.json.*`{name}` is .*, but must be"):
        read({name: value})


def test_what_is_not_applied_is_named_unless_it_is_neutral(read):
    neutral = transformers.GenerationConfig._get_default_generation_params()
    assert read(**neutral).notes == ()
    assert read(neutral | {"num_beams": 4, "no_repeat_ngram_size": 3}).notes == (
        "These settings of generation_config.json are not applied: `no_repeat_ngram_size` (3), `num_beams` (4)",
    )


def test_every_key_of_transformers_is_accounted_for():
    applied = {
        *SAMPLING,
        "do_sample",
        "eos_token_id",
        "bad_words_ids",
        "suppress_tokens",
        "stop_strings",
        "min_new_tokens",
    }
    # transformers' own `generate` applies these to the encoder-decoder models that have them.
    starts = {"bos_token_id", "decoder_start_token_id", "forced_bos_token_id"}
    with_beams_only = {"early_stopping", "length_penalty", "low_memory", "renormalize_logits"}
    harmless = {"is_assistant", "max_matching_ngram_size", "pad_token_id", "remove_invalid_values", "use_mtp"}
    harmless |= {"prefill_chunk_size", "return_dict_in_generate", "speculation_type", "target_lookbehind"}
    harmless |= {"continuous_batching_config", "prompt_lookup_num_tokens", "transformers_version"}
    harmless_parts = ("assistant_", "cache", "compile", "output_")
    names = {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}
    unknown = names - applied - starts - with_beams_only - harmless - set(UNAPPLIED)
    assert not {name for name in unknown if not any(part in name for part in harmless_parts)}
