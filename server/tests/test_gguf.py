"""GGUF's types and tensors. `gguf_check.py` has every architecture, in files that llama.cpp's own tools wrote."""

import gguf
import numpy as np
import psutil
import pytest
import torch
import transformers
from checkpoints import VOCABULARY, assert_matches, reference_logprobs
from gguf_files import LLAMA, Type, answer_of, checked, llama_tensors, random_blocks, refusal_of, unpack, write

from text_gen.checkpoint.gguf.container import LocalFile, read_set
from text_gen.checkpoint.gguf.tensor_types import TYPES
from text_gen.formats.gguf import BLOCK_TYPES
from text_gen.verify.gguf import write_dequantized

# As in Q4_K_M, the matrices that are multiplied together have several types.
MIXED = {"attn_v": "Q6_K", "attn_k": "F16", "ffn_up": "Q5_0", "attn_output": "IQ4_XS", "token_embd": "Q5_K"}


def assert_matches_transformers_own_reading(path, tokens, logprobs):
    model = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    expected = reference_logprobs(model, tokens)[:-1]
    np.testing.assert_allclose(logprobs, expected[range(len(expected)), tokens[1:]], atol=2e-3)


def test_the_types_have_the_librarys_numbers_and_sizes():
    for number, kind in TYPES.items():
        assert gguf.GGML_QUANT_SIZES[Type(number)] == (kind.block, kind.block_bytes)
        assert kind.is_float or Type(number).name == kind.name
    assert BLOCK_TYPES.keys() == {kind.name for kind in TYPES.values() if not kind.is_float}


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_type_is_read_with_no_rounding(name):
    stored, size = random_blocks(name, (40, 768), np.random.default_rng(1)), gguf.GGML_QUANT_SIZES[Type[name]][1]
    rows = BLOCK_TYPES[name].rows(stored.reshape(40, -1, size))
    np.testing.assert_array_equal(rows.widened(), gguf.dequantize(stored, Type[name]))
    is_converted = name.startswith(("IQ1", "IQ2", "IQ3", "TQ1"))
    assert rows.form.nbytes(40, 768, 0) <= (40 * 768 * 4.7 / 8 if is_converted else 1.06 * stored.nbytes)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "mixed.gguf", llama_tensors("Q4_K", **MIXED))


# With 5, shares start inside blocks, and one shard has no heads.
@pytest.mark.parametrize(("kind", "ranks"), [("cpu", 1), ("cpu", 5), ("torch", 1)])
def test_a_model_of_mixed_types_matches_transformers(mixed, tmp_path, kind, ranks):
    found, plan = checked(mixed, tmp_path, shards=ranks)
    assert plan.family == "llama" and plan.quantize in BLOCK_TYPES
    assert sum(shard.weight_bytes for shard in plan.shards) < (1.15 if ranks == 1 else 1.4) * mixed.stat().st_size
    assert_matches_transformers_own_reading(mixed, *answer_of(found, ranks, kind))


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*BLOCK_TYPES, "F32", "F16", "BF16"])
def test_each_type_on_several_shards_and_on_torch(tmp_path, name):
    found, _ = checked(write(tmp_path / "model.gguf", llama_tensors(name)), tmp_path, shards=5)
    reference = write_dequantized(found, tmp_path / "reference")
    for kind, ranks in (("cpu", 1), ("cpu", 5), ("torch", 1)):
        assert_matches(reference, *answer_of(found, ranks, kind), 2e-3)


def test_the_tiled_value_heads_of_qwen3_5_are_grouped_again(tmp_path):
    settings = LLAMA | {"attention.key_length": 32, "attention.value_length": 32, "rope.dimension_count": 8}
    settings |= {"rope.dimension_sections": [2, 1, 1, 0], "full_attention_interval": 2, "ssm.conv_kernel": 4}
    settings |= {"ssm.state_size": 32, "ssm.group_count": 2, "ssm.time_step_rank": 4, "ssm.inner_size": 256}
    tensors = {name.replace("ffn_norm", "post_attention_norm"): own for name, own in llama_tensors("Q4_K").items()}
    tensors = {name: own for name, own in tensors.items() if not name.startswith("blk.0.attn_") or "norm" in name}
    tensors |= {"blk.1.attn_q.weight": ((512, 256), "Q4_K"), "blk.0.ssm_a": -np.float32([0.02, 0.1, 0.5, 2])}
    shapes = {"attn_qkv": (384, 256), "attn_gate": (256, 256), "ssm_out": (256, 256), "ssm_alpha": (4, 256)}
    tensors |= {f"blk.0.{name}.weight": (shape, "Q4_K") for name, shape in (shapes | {"ssm_beta": (4, 256)}).items()}
    floats = {"0.ssm_conv1d.weight": (384, 4), "0.ssm_dt.bias": (4,), "0.ssm_norm.weight": (64,)}
    floats |= {"1.attn_q_norm.weight": (32,), "1.attn_k_norm.weight": (32,)}
    path = write(tmp_path / "m.gguf", tensors | {f"blk.{n}": (s, "F32") for n, s in floats.items()}, settings, "qwen35")
    assert_matches_transformers_own_reading(path, *answer_of(checked(path, tmp_path)[0], 2))


def test_divisors_of_the_frequencies_and_fused_experts_reach_the_model(tmp_path):
    tensors = {name: own for name, own in llama_tensors().items() if "ffn_norm" in name or "ffn" not in name}
    shapes = {"ffn_gate_up_exps": (3, 128, 256), "ffn_down_exps": (3, 256, 64), "ffn_gate_inp": (3, 256)}
    tensors |= {f"blk.{index}.{name}.weight": (shape, "Q8_0") for index in (0, 1) for name, shape in shapes.items()}
    tensors["rope_freqs.weight"] = np.linspace(1, 8, 16, dtype=np.float32)
    path = write(tmp_path / "m.gguf", tensors, LLAMA | {"expert_count": 3, "expert_used_count": 2})
    found, plan = checked(path, tmp_path)
    assert (plan.family, plan.context_length) == ("mixtral", 256)
    assert found.model.config["rope_parameters"]["long_factor"][-1] == 8
    assert_matches(write_dequantized(found, tmp_path / "reference"), *answer_of(found, 2), 2e-3)


def test_only_a_file_of_floats_can_be_rounded(mixed, tmp_path):
    floats = write(tmp_path / "floats.gguf", llama_tensors("BF16"))
    assert checked(floats, tmp_path, quantize="int8")[1].quantize == "int8"
    assert "never rounded twice" in refusal_of(mixed, tmp_path, quantize="int8")
    assert "quantized with gguf" in refusal_of(mixed, tmp_path, quantize="awq")


def test_the_pages_of_a_tensor_go_with_its_last_view(tmp_path):
    path = write(tmp_path / "m.gguf", {"token_embd.weight": np.ones((2048, 256), np.float32)})
    stored = read_set([LocalFile(path)]).tensors["token_embd.weight"]
    view = stored.rows(range(2048))[:, :8]
    assert str(path) in {mapping.path for mapping in psutil.Process().memory_maps()}
    del view
    assert str(path) not in {mapping.path for mapping in psutil.Process().memory_maps()}


FLOATS = ((256,), "F32")


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"blk.1.ffn_up.weight": None}, "`blk.1.ffn_up.weight` is missing"),
        ({"output_norm.weight": None}, "`output_norm.weight` is missing"),
        ({"token_embd.weight": None}, "no tensor `token_embd.weight`"),
        ({"blk.0.attn_k.weight": ((100, 256), "Q8_0")}, "`blk.0.attn_k.weight` gives the shape [100, 256], where [128"),
        ({"blk.0.attn_q.weight": FLOATS}, "`blk.0.attn_q.weight` gives the shape [256]"),
        ({"blk.0.attn_norm.weight": ((256,), "Q8_0")}, "`blk.0.attn_norm.weight` is Q8_0, but must be floats"),
        ({"blk.0.attn_q.scale": FLOATS}, "`blk.0.attn_q.scale` would not be used"),
        ({"blk.0.attn_q_norm.weight": FLOATS}, "`blk.0.attn_q_norm.weight` would not be used"),
        ({"blk.2.attn_norm.weight": FLOATS}, "`blk.2.attn_norm.weight` would not be used"),
        ({"output.bias": ((VOCABULARY,), "F32")}, "`output.bias` would not be used"),
        ({"model.norm.weight": FLOATS}, "`model.norm.weight` would not be used"),
        ({"rope_freqs.weight": np.zeros(16, np.float32)}, "`rope_freqs.weight` must be 16 floats above 0"),
        ({"blk.0.attn_q.weight": np.ones((256, 256), np.int8)}, "has tensors of the type I8: `blk.0.attn_q.weight`"),
    ],
)
def test_a_tensor_that_does_not_fit_is_called_by_its_name_in_the_file(tmp_path, tensors, words):
    tensors = {name: own for name, own in (llama_tensors("F16") | tensors).items() if own is not None}
    message = refusal_of(write(tmp_path / "m.gguf", tensors), tmp_path)
    assert words in message and "m.gguf" in message and "config.json" not in message


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"attention.causal": False}, "`llama.attention.causal` is False"),
        ({"attention.clamp_kqv": 8.0}, "`llama.attention.clamp_kqv` is 8.0, which text-gen does not compute"),
        ({"new_idea": ["a"]}, "`llama.new_idea` is a list of strings"),
        ({"hidden_activation": "gelu"}, "`llama.hidden_activation` is 'gelu'"),
        ({"rope.dimension_count": 16}, "`llama.rope.dimension_count` is 16"),
        ({"rope.scaling.type": "ntk"}, "`llama.rope.scaling.type` is 'ntk'"),
        ({"attention.head_count_kv": [4, 2]}, "`llama.attention.head_count_kv` is [4, 2], but must be one whole"),
        ({"attention.head_count_kv": 3}, "by its metadata, `num_key_value_heads` is 3"),
        ({"block_count": 2**31}, "`llama.block_count` is 2147483648"),
        ({"embedding_length": None}, "`llama.embedding_length` is missing"),
    ],
)
def test_metadata_that_cannot_be_honoured_is_refused_by_name(tmp_path, settings, words):
    message = refusal_of(write(tmp_path / "m.gguf", llama_tensors("F16"), LLAMA | settings), tmp_path)
    assert words in message and "m.gguf" in message


@pytest.mark.parametrize(
    ("architecture", "others", "words"),
    [
        ("rwkv7", {}, "its architecture is 'rwkv7'"),
        ("clip", {}, "reads images or sound"),
        ("llama", {"general.type": "adapter"}, "a LoRA adapter"),
        ("llama", {"prism.hadamard.version": 1}, "`prism.hadamard.version` is 1"),
    ],
)
def test_what_is_no_model_of_a_native_family_is_named(tmp_path, architecture, others, words):
    assert words in refusal_of(write(tmp_path / "m.gguf", {}, LLAMA, architecture, others=others), tmp_path)


def test_a_variant_that_is_not_native_does_not_go_to_transformers(tmp_path):
    path = write(tmp_path / "m.gguf", llama_tensors("F16"), LLAMA | {"attention.layer_norm_epsilon": 1e-5}, "phi2")
    assert "`tie_word_embeddings` is true, and only native families read GGUF" in refusal_of(path, tmp_path)


def test_scaling_and_sampling_come_from_the_metadata(tmp_path, caplog):
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 256}
    sampling = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.mirostat": 2}
    path = write(tmp_path / "m.gguf", llama_tensors("F16"), LLAMA | yarn | {"expert_count": 0}, others=sampling)
    assert checked(path, tmp_path)[1].context_length == 1024
    text = (unpack(path, tmp_path).folder / "generation_config.json").read_text()
    assert text == '{"eos_token_id": [0], "temperature": 0.6, "top_k": 20}'
    assert "not applied: `general.sampling.mirostat`" in caplog.text


@pytest.mark.parametrize(
    ("architecture", "key", "field"),
    [("olmo2", "attn_factor", "attention_factor"), ("llama", "yarn_log_multiplier", "mscale_all_dim")],
)
def test_the_keys_for_yarn_that_only_some_converters_write(tmp_path, architecture, key, field):
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, f"rope.scaling.{key}": 1.25}
    path = write(tmp_path / "m.gguf", {"token_embd.weight": ((VOCABULARY, 256), "F16")}, LLAMA | yarn, architecture)
    assert unpack(path, tmp_path).model.config["rope_parameters"][field] == 1.25
