"""With default flags, a CPU keeps wide the keys that 16 bits would spoil."""

import pytest
import torch
from checkpoints import assert_matches, load_reference, save_tiny
from driving import complete, load_backend, start_engine
from families import save_case
from serving import PROMPT, plan_of


def save_offset_keys(folder, dtype):
    """All keys share a large offset, as Pythia's do. It cancels in softmax, but only if their small parts survive."""
    model = load_reference(save_case(folder, "gpt2"))
    for block in model.transformer.h:
        block.attn.c_attn.bias.data.view(3, -1)[1] += 2048
    model.to(dtype).save_pretrained(folder)
    return folder


# The kernels' products are exact for float16 weights, so any difference is attention's.
@pytest.mark.parametrize(("kind", "stored"), [("cpu", torch.float16), ("fallback", torch.bfloat16)])
def test_large_attention_scores_keep_their_differences(tmp_path, kind, stored):
    offset_keys = save_offset_keys(tmp_path, stored)
    answer = complete(start_engine(load_backend(offset_keys, kind, dtype=None)), PROMPT, 4)
    assert_matches(offset_keys, *answer, tolerance=0.005)


def test_16_bit_keys_lose_them(tmp_path):
    offset_keys = save_offset_keys(tmp_path, torch.float16)
    answer = complete(start_engine(load_backend(offset_keys, dtype="float16")), PROMPT, 4)
    with pytest.raises(AssertionError):
        assert_matches(offset_keys, *answer, tolerance=0.02)


@pytest.mark.parametrize(
    ("dtype", "bias", "head_bytes"),
    [(None, False, 84 + 132), (None, True, 160 + 132), ("float32", False, 160 + 256), ("bfloat16", True, 84 + 132)],
)
def test_the_plan_has_the_size_of_the_cache_that_the_shard_makes(tmp_path, dtype, bias, head_bytes):
    save_tiny(tmp_path, head_dim=40, attention_bias=bias)
    plan, backend = plan_of(tmp_path, dtype=dtype), load_backend(tmp_path, dtype=dtype)
    assert backend.cache_layout.block_bytes == (plan.shards[0].cache_bytes // plan.cache_tokens * 32,)
    # Two layers of three heads, whose 40 values are padded to 64. Integers have a scale of 4 bytes.
    assert plan.shards[0].cache_bytes // plan.cache_tokens == 2 * 3 * head_bytes


@pytest.mark.parametrize(("dtype", "is_exact"), [(None, True), ("bfloat16", False)])
def test_a_model_with_experts_rounds_nothing_by_default(tmp_path, dtype, is_exact):
    save_case(tmp_path, "qwen3_moe", dtype=torch.bfloat16)
    backend, exact = load_backend(tmp_path, dtype=dtype), load_backend(tmp_path, dtype="float32")
    plan = plan_of(tmp_path, dtype=dtype)
    assert backend.cache_layout.block_bytes == (plan.shards[0].cache_bytes // plan.cache_tokens * 32,)
    assert (complete(start_engine(backend), PROMPT, 4) == complete(start_engine(exact), PROMPT, 4)) == is_exact
