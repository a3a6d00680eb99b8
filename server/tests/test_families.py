"""Every native family and variant against transformers, on the engine itself."""

import json

import pytest
from cases import LINEAR
from checkpoints import assert_matches, edit_json, load_reference, random_ids, save_tiny
from driving import arranged, complete, load_backend, on_ranks, start_engine
from families import FAMILIES, QUICK, VARIANTS, marked, save_case

from text_gen import models
from text_gen.checkpoint.config import Config, NotNative
from text_gen.errors import Failure
from text_gen.layers.split import Rank

PROMPT = random_ids(70)


def run_alone(folder, kind="cpu"):
    return complete(start_engine(load_backend(folder, kind)), PROMPT, 4)


def test_every_family_has_a_case():
    assert {models.FAMILIES[name] for name in FAMILIES} == set(models.FAMILIES.values())


@pytest.mark.parametrize("case", [case for case in (*FAMILIES, *VARIANTS) if case in QUICK])
def test_matches_transformers(tmp_path, case):
    save_case(tmp_path, case)
    assert set(models.describe(Config.read(tmp_path), Rank()).tensors()) == set(arranged(tmp_path))
    assert_matches(tmp_path, *run_alone(tmp_path))
    assert_matches(tmp_path, *run_alone(tmp_path, "torch"))
    assert_matches(tmp_path, *on_ranks(tmp_path, 2, lambda engine: complete(engine, PROMPT, 4)))


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in QUICK])
def test_matches_transformers_on_two_shards(tmp_path, family):
    """test_family_matrix.py has the rest."""
    save_case(tmp_path, family)
    assert_matches(tmp_path, *on_ranks(tmp_path, 2, lambda engine: complete(engine, PROMPT, 4)))


@pytest.mark.parametrize("family", marked(FAMILIES))
def test_fields_left_out_have_the_defaults_of_transformers(tmp_path, family):
    path = save_case(tmp_path, family) / "config.json"
    needed = {
        "model_type",
        "pad_token_id",
        "vocab_size",
        "n_embd",
        "n_head",
        "n_layer",
        "num_local_experts",
        *FAMILIES[family],
    }
    saved = json.loads(path.read_text())
    if text := saved.get("text_config"):
        edit_json(path, text_config={name: value for name, value in text.items() if name in needed} | FAMILIES[family])
    else:
        # transformers may have saved a given field under another name.
        edit_json(path, **dict.fromkeys(set(saved) - needed, ...) | FAMILIES[family])
    assert_matches(tmp_path, *run_alone(tmp_path))


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 3}},
        {"rope_theta": 500.0, "rope_scaling": LINEAR},
        {"rope_theta": 500, "rope_scaling": LINEAR | {"type": "linear"}},
        {"rope_scaling": None, "rope_parameters": LINEAR | {"rope_theta": 500}},
    ],
)
def test_spellings_of_rope(tmp_path, spelling):
    edit_json(save_tiny(tmp_path) / "config.json", **{"rope_parameters": ...} | spelling)
    assert load_reference(tmp_path).config.rope_parameters.items() >= {"rope_theta": 500, "factor": 3}.items()
    assert_matches(tmp_path, *run_alone(tmp_path))


def describe(family, **changes):
    fields = {"model_type": family, "vocab_size": 10, **FAMILIES[family], **changes}
    return models.describe(Config("config.json", fields), Rank())


def test_a_made_up_kind_of_rope_is_refused_by_name():
    with pytest.raises(
        Failure, match=r'`rope_scaling.type` is "stretchy", but must be one of default, linear'
    ) as caught:
        describe("llama", rope_scaling={"type": "stretchy", "factor": 2})
    assert not isinstance(caught.value, NotNative)


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("llama", "hidden_act", "mish"),
        ("falcon", "alibi", True),
        ("bloom", "apply_residual_connection_post_layernorm", True),
        ("opt", "layer_norm_elementwise_affine", False),
        ("mistral", "layer_types", ["chunked_attention"] * 2),
    ],
)
def test_a_variant_is_never_approximated(family, field, value):
    with pytest.raises(NotNative, match=f"`{field}` is"):
        describe(family, **{field: value})


@pytest.mark.parametrize(
    ("case", "fields"),
    [
        *((case, {"layer_types": ["full_attention"] * 2}) for case in ("mixtral", "phi3", "qwen3_moe renormalized")),
        ("gpt_neox", {"rope_parameters": ..., "rope_theta": 500, "partial_rotary_factor": 0.5}),
        ("gpt_neox", {"rope_parameters": ..., "rotary_emb_base": 500, "rotary_pct": 0.5}),
    ],
)
def test_fields_count_only_where_transformers_reads_them(tmp_path, case, fields):
    edit_json(save_case(tmp_path, case) / "config.json", **fields)
    assert_matches(tmp_path, *run_alone(tmp_path))
