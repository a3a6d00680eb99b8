"""With default flags, a CPU rounds nothing that transformers in float32 does not."""

import pytest
import torch
from checkpoints import assert_matches, load_reference, save_tiny
from driving import complete, load_backend, start_engine
from families import save_case
from serving import PROMPT, plan_of


@pytest.fixture(scope="module")
def offset_keys(tmp_path_factory):
    """All keys share a large offset, as Pythia's do. It cancels in softmax, but only if their small parts survive."""
    folder = save_case(tmp_path_factory.mktemp("offset"), "gpt2")
    model = load_reference(folder)
    for block in model.transformer.h:
        block.attn.c_attn.bias.data.view(3, -1)[1] += 2048
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", ["cpu", "fallback"])
def test_large_attention_scores_keep_their_differences(offset_keys, kind):
    answer = complete(start_engine(load_backend(offset_keys, kind, dtype=None)), PROMPT, 4)
    assert_matches(offset_keys, *answer, tolerance=0.005)


def test_a_16_bit_cache_loses_them(offset_keys):
    answer = complete(start_engine(load_backend(offset_keys, dtype="bfloat16")), PROMPT, 4)
    with pytest.raises(AssertionError):
        assert_matches(offset_keys, *answer, tolerance=0.1)


@pytest.mark.parametrize(("dtype", "value_bytes"), [(None, 4), ("float32", 4), ("float16", 2), ("bfloat16", 2)])
def test_the_plan_has_the_size_of_the_cache_that_the_shard_makes(tmp_path, dtype, value_bytes):
    plan, backend = plan_of(save_tiny(tmp_path, head_dim=40), dtype=dtype), load_backend(tmp_path, dtype=dtype)
    assert backend.cache_layout.block_bytes == (plan.shards[0].cache_bytes // plan.cache_tokens * 32,)
    # Two layers of three heads, whose values are padded.
    assert plan.shards[0].cache_bytes // plan.cache_tokens == value_bytes * 2 * 3 * (40 + 64)
