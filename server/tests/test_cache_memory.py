"""The cache for a request of 32,768 tokens is within 15% of what the architecture needs."""

from pathlib import Path

import pytest

from benchmarks.cache_memory import LENGTH, needed_bytes, planned_bytes
from benchmarks.gpu.published import PUBLISHED
from text_gen import models
from text_gen.backends.cpu.cache import cpu_cache_layout
from text_gen.checkpoint.config import Config
from text_gen.layers.split import Rank
from text_gen.options import CheckOptions

MIB = 1 << 20
QWEN = {"num_hidden_layers": 32, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8}
# As in Nemotron 3 Super, a state is over half as large as the keys and values.
NEMOTRON = {"num_key_value_heads": 2, "mamba_num_heads": 128, "ssm_state_size": 128, "num_hidden_layers": 12}
GEMMA = {"model_type": "gemma4_text", "num_hidden_layers": 30, "sliding_window": 1024, "attention_k_eq_v": True}
# With the MiB that each needs, worked out from its shapes.
DENSE = {
    "full": (PUBLISHED["llama-3-8b"] | {"num_hidden_layers": 32}, 4096),
    "windows": (PUBLISHED["gemma-2-9b"] | {"num_hidden_layers": 42}, 21 * (256 + 32)),
    "uneven groups": (PUBLISHED["gemma-2-9b"] | GEMMA | {"num_global_key_value_heads": 2}, 5 * 128 + 25 * 8),
    "delta nets": (PUBLISHED["qwen3.5-4b"] | QWEN, 1024 + 24 * 2.094),
    "large states": (PUBLISHED["nemotron-h-56b"] | NEMOTRON | {"hybrid_override_pattern": "MMMMM*" * 2}, 64 + 41.17),
}
WITH_EXPERTS = {
    "experts": (PUBLISHED["qwen3-30b"] | {"num_hidden_layers": 4}, 4 * 64),
    "sinks and a key bias": (PUBLISHED["gpt-oss-20b"] | {"num_hidden_layers": 4}, 2 * 64.25),
    "latents": (PUBLISHED["deepseek-v3"] | {"num_hidden_layers": 4}, 4 * 36),
}
MODELS = DENSE | WITH_EXPERTS


def config_of(name):
    return Config(Path("config.json"), MODELS[name][0])


def ratio(name, **flags):
    assert needed_bytes(config_of(name)) == pytest.approx(MODELS[name][1] * MIB, rel=1e-3)
    return planned_bytes(config_of(name), CheckOptions(model=name, **flags)) / needed_bytes(config_of(name))


@pytest.mark.parametrize("name", DENSE)
def test_by_default(name):
    assert 1 <= ratio(name) <= 1.15


@pytest.mark.parametrize("flags", [{"quantize": "int8"}, {"kv_cache_dtype": "bfloat16"}], ids=str)
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_with_experts_where_the_cache_need_not_be_exact(name, flags):
    assert 1 <= ratio(name, **flags) <= 1.15


@pytest.mark.parametrize("name", ["full", "windows", "uneven groups", *WITH_EXPERTS])
def test_8_bits_take_about_half(name):
    assert 1.75 < ratio(name, kv_cache_dtype="bfloat16") / ratio(name, kv_cache_dtype="int8") < 2


@pytest.mark.parametrize("slots", [1, 2, 128])
@pytest.mark.parametrize("length", [1024, LENGTH])
def test_a_default_cache_still_has_snapshots_of_large_states(slots, length):
    layout = cpu_cache_layout(models.describe(config_of("large states"), Rank()).cache_specs(), None)
    assert layout.pool_blocks(layout.useful_blocks(slots, length), slots)[-1] >= 3 * slots
