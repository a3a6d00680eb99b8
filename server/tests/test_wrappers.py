"""A config that wraps a text model is served as that text model."""

import inspect
import json
import re
from pathlib import Path

import pytest
import transformers
from checkpoints import LLAMA, assert_matches, edit_json, save_tiny
from families import WRAPPERS, save_case
from safetensors.torch import load_file, save_file
from serving import answer_of, plan_of, refusal_of

from text_gen import models
from text_gen.checkpoint import wrappers
from text_gen.checkpoint.config import Config, NotNative
from text_gen.checkpoint.generation import GenerationConfig
from text_gen.layers.split import Rank


@pytest.mark.parametrize("model_type", wrappers.WRAPPERS)
def test_the_stated_wrappers_are_those_of_transformers(model_type):
    ours, theirs = wrappers.WRAPPERS[model_type], transformers.CONFIG_MAPPING[model_type]
    text = theirs.sub_configs_defaults["text_config"]
    assert (ours.text_type, ours.tied) == (text.model_type, theirs.tie_word_embeddings)
    assert ours.takes_any_type == (text.config_class is transformers.AutoConfig)
    assert ours.inherits_tying == bool(re.search(r'text_config(\.|, ")tie_word_embeddings', inspect.getsource(theirs)))


def test_the_omitted_sizes_are_those_of_transformers():
    for model_type, sizes in wrappers.OMITTED_SIZES.items():
        assert transformers.AutoConfig.for_model(model_type).to_dict().items() >= sizes.items()


@pytest.mark.parametrize("original_format", [True, False], ids=["as published", "as in memory"])
def test_the_text_model_is_found_under_either_prefix_and_the_tower_is_not_counted(tmp_path, original_format):
    folder = save_case(tmp_path / "wrapper", "llava")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    model.save_pretrained(folder, save_original_format=original_format)
    prefix = "language_model.model." if original_format else "model.language_model."
    assert f"{prefix}norm.weight" in load_file(folder / "model.safetensors")
    assert plan_of(folder).shards == plan_of(save_tiny(tmp_path / "text")).shards
    assert_matches(folder, *answer_of(folder))


def test_a_head_that_is_stored_beside_a_default_tie_is_planned_for_and_used(tmp_path):
    planned = plan_of(save_case(tmp_path, "mistral3"))
    edit_json(tmp_path / "config.json", tie_word_embeddings=...)
    assert plan_of(tmp_path) == planned
    assert_matches(tmp_path, *answer_of(tmp_path))


@pytest.mark.parametrize("case", ["llava", "mistral3"])
@pytest.mark.parametrize("outer", [{}, {"tie_word_embeddings": False}, {"tie_word_embeddings": True}])
@pytest.mark.parametrize("inner", [False, True])
def test_the_head_is_tied_where_transformers_ties_it(case, outer, inner):
    fields = {"model_type": case, "text_config": {"tie_word_embeddings": inner}} | outer
    ours = wrappers.text_config(Config(Path("config.json"), fields)).flag("tie_word_embeddings", False)
    assert ours == transformers.AutoConfig.for_model(**fields).tie_word_embeddings


def test_a_wrapper_that_transformers_does_not_know_is_served_as_its_text_model(tmp_path):
    text, folder = save_tiny(tmp_path / "text"), save_tiny(tmp_path / "wrapper")
    fields = json.loads((text / "config.json").read_text()) | {"eos_token_id": 7}
    (folder / "config.json").write_text(json.dumps({"model_type": "made_up_chat", "llm_config": fields}))
    tensors = {f"llm.{name}": tensor for name, tensor in load_file(text / "model.safetensors").items()}
    save_file(tensors | {"mlp1.0.weight": tensors["llm.lm_head.weight"].clone()}, folder / "model.safetensors")
    assert answer_of(folder) == answer_of(text)
    assert GenerationConfig.read(Config.read(folder)).end_ids == (7,)


def test_a_wrapper_that_changes_how_text_is_computed_goes_to_transformers():
    fields = {"model_type": "paligemma", "text_config": LLAMA | {"model_type": "gemma2", "vocab_size": 10}}
    with pytest.raises(NotNative, match="paligemma"):
        models.describe(Config(Path("config.json"), fields), Rank())


def test_a_layer_too_many_inside_the_text_model_is_refused(tmp_path):
    path = save_case(tmp_path, "llava") / "config.json"
    edit_json(path, text_config=json.loads(path.read_text())["text_config"] | {"num_hidden_layers": 1})
    assert "`num_hidden_layers` = 1 in config.json leaves no place" in refusal_of(tmp_path)


def test_the_rope_flags_reach_the_text_model(tmp_path):
    assert plan_of(save_case(tmp_path, "llava"), rope_scaling="linear", rope_factor=2.0).context_length == 1024


def test_the_rope_flags_keep_the_scaling_of_queries_and_are_refused_for_two_ropes(tmp_path):
    flags = {"rope_scaling": "linear", "rope_factor": 2.0}
    assert plan_of(save_case(tmp_path / "one", "mistral3 of ministral3"), **flags).context_length == 1024
    path = save_case(tmp_path / "two", "gemma3_text") / "config.json"
    edit_json(path, rope_parameters=...)
    assert "no single setting of rotary positions" in refusal_of(path.parent, **flags)


def test_every_wrapper_case_is_a_stated_wrapper():
    assert {case.split()[0] for case in WRAPPERS} <= wrappers.WRAPPERS.keys()
