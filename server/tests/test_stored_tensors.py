"""Which stored weights are served, and what becomes of those that the config has no place for."""

import shutil

import numpy as np
import pytest
import torch
from checkpoints import LLAMA, assert_matches, edit_json, save_tiny
from families import save_case
from safetensors.torch import load_file, save_file
from serving import answer_of, refusal_of

from text_gen.checkpoint import files
from text_gen.checkpoint.tensors import read_tensors

# One family for each route.
ROUTES = ["llama", "arcee"]


def store(folder, extra):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | extra, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("family", ROUTES)
@pytest.mark.parametrize(
    ("saved", "changed", "words"),
    [
        ({"num_hidden_layers": 3}, {"num_hidden_layers": 2}, "`num_hidden_layers` = 2 in config.json leaves no place"),
        ({"attention_bias": True}, {"attention_bias": False}, "`attention_bias` = false in config.json leaves no"),
        ({"attention_bias": True}, {"attention_bias": ...}, "`attention_bias` = false in config.json leaves no"),
        ({"mlp_bias": True}, {"mlp_bias": False}, "`mlp_bias` = false in config.json leaves no place"),
    ],
)
def test_tensors_that_a_field_leaves_out_are_refused_with_its_name(tmp_path, family, saved, changed, words):
    edit_json(save_tiny(tmp_path, family, **LLAMA | saved) / "config.json", **changed)
    assert words in refusal_of(tmp_path)


@pytest.mark.parametrize(
    ("case", "changed"),
    [("gpt2", {"n_layer": 1}), ("phi head norms", {"qk_layernorm": False}), ("opt", {"enable_bias": False})],
)
def test_other_families_name_their_own_fields(tmp_path, case, changed):
    edit_json(save_case(tmp_path, case) / "config.json", **changed)
    assert f"`{next(iter(changed))}` = " in refusal_of(tmp_path)


@pytest.mark.parametrize("family", ROUTES)
@pytest.mark.parametrize(
    "name",
    [
        "lm_head.bias",
        "score.weight",
        "model.norm.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.self_attn.q_proj.lora_A.default.weight",
        "model.layers.0.mlp.up_proj.weight_scale",
    ],
)
def test_a_tensor_that_the_family_lacks_is_refused(tmp_path, family, name):
    store(save_case(tmp_path, family), {name: torch.ones(3)})
    assert f"`model_type` = {family} in config.json leaves no place for `{name}`" in refusal_of(tmp_path)


@pytest.mark.parametrize("family", ROUTES)
@pytest.mark.parametrize(
    ("names", "fields"),
    [
        (["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.1.attn.bias", "model.position_ids"], {}),
        (["mtp.layers.0.mlp.up_proj.weight", "model.mtp_layers.0.input_proj.weight"], {}),
        (["model.layers.2.eh_proj.weight", "model.layers.2.mlp.up_proj.weight"], {}),
        (["model.layers.2.mlp.up_proj.weight"], {"num_nextn_predict_layers": 1}),
        (["model.vision_tower.layers.5.fc.weight", "visual.blocks.0.norm.bias", "model.mm_projector.0.weight"], {}),
        (["audio_tower.conv.weight", "model.embed_audio.weight", "v_head.summary.weight"], {}),
        (["model.rotary_emb.original_inv_freq", "rope.freqs", "value_head.weight", "medusa_head.0.1.weight"], {}),
    ],
    ids=["buffers", "named MTP", "numbered MTP", "declared MTP", "vision", "audio and value head", "other names"],
)
def test_harmless_tensors_change_nothing(tmp_path, family, names, fields, caplog):
    edit_json(save_case(tmp_path, family) / "config.json", **fields)
    store(tmp_path, {name: torch.ones(3) for name in names})
    answer = answer_of(tmp_path)
    # Before the reference loads, since transformers reports these tensors.
    assert not caplog.text
    assert_matches(tmp_path, *answer)


def test_an_mtp_layer_does_not_excuse_a_layer_before_it(tmp_path):
    edit_json(save_tiny(tmp_path) / "config.json", num_hidden_layers=1, num_nextn_predict_layers=1)
    store(tmp_path, {"model.layers.2.eh_proj.weight": torch.ones(3)})
    assert "`num_hidden_layers` = 1 in config.json leaves no place for `model.layers.1." in refusal_of(tmp_path)


@pytest.mark.parametrize("family", ROUTES)
def test_a_stored_head_is_used_although_the_config_ties_it(tmp_path, family):
    original = save_case(tmp_path / "original", family)
    tied = shutil.copytree(original, tmp_path / "tied")
    edit_json(tied / "config.json", tie_word_embeddings=True)
    answer = answer_of(tied)
    assert_matches(original, *answer)
    assert_matches(tied, *answer)
    store(tied, {"lm_head.weight": torch.ones(3, 72)})
    assert "`lm_head.weight`" in refusal_of(tied)


@pytest.mark.parametrize("family", ROUTES)
@pytest.mark.parametrize("name", ["tuned.safetensors", "tuned/weights.safetensors", "tuned.safetensors.index.json"])
def test_the_file_that_the_config_names_is_served(tmp_path, family, name):
    tuned = save_case(tmp_path / "tuned", family)
    folder, tensors = shutil.copytree(tuned, tmp_path / "model"), load_file(tuned / "model.safetensors")
    store(folder, {"model.norm.weight": torch.zeros(72)})
    (folder / "tuned").mkdir()
    # A link, as in the Hub's cache.
    (folder / name.removesuffix(".index.json")).symlink_to(tuned / "model.safetensors")
    if name.endswith(".json"):
        (folder / name).write_text("{}")
        edit_json(folder / name, metadata={}, weight_map=dict.fromkeys(tensors, "tuned.safetensors"))
        assert name in files.small_files(files.list_folder(folder))
    edit_json(folder / "config.json", transformers_weights=name)
    assert_matches(tuned, *answer_of(folder))


@pytest.mark.parametrize("name", ["absent.safetensors", "../model/model.safetensors", "tokenizer.json", 7])
def test_a_named_file_that_cannot_be_served_is_refused(tmp_path, name):
    edit_json(save_tiny(tmp_path / "model") / "config.json", transformers_weights=name)
    assert "`transformers_weights`" in refusal_of(tmp_path / "model")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "uint8", "int32"])
def test_a_gpu_shard_reads_the_same_values_through_torch(tmp_path, dtype):
    values = torch.arange(24.0).view(4, 6).to(getattr(torch, dtype))
    save_file({"matrix": values, "scalar": values[1, 1].clone()}, tmp_path / "model.safetensors")
    plain, mapped = read_tensors(tmp_path), read_tensors(tmp_path, through_torch=True)
    for name, ranges in (("scalar", ()), ("matrix", ()), ("matrix", (range(1, 3), range(2, 5)))):
        np.testing.assert_array_equal(mapped[name].read(*ranges), plain[name].read(*ranges), strict=True)
