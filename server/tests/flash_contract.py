"""A plain torch model of what flash-attn 2.8 documents and checks for a paged cache.

A test against it proves our adapter, and not that library. Arguments that the adapter has no use for are left out.
"""

import torch


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, block_table, **options):
    check(q, k, v, block_table)
    assert q.dim() == 3 and q.shape[2] % 8 == 0
    for offsets in (cu_seqlens_q, cu_seqlens_k):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous() and offsets.shape == (len(block_table) + 1,)
        assert offsets[0] == 0
    counts, lengths = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert type(max_seqlen_q) is type(max_seqlen_k) is int
    assert max(counts) <= max_seqlen_q and max(lengths) <= max_seqlen_k
    rows = zip(q.split(counts), block_table, lengths, strict=True)
    return torch.cat([attend(own, k, v, table, length, max_seqlen_k, **options) for own, table, length in rows])


def flash_attn_with_kvcache(q, k_cache, v_cache, *, cache_seqlens, block_table, num_splits=0, **options):
    check(q, k_cache, v_cache, block_table)
    assert q.dim() == 4 and type(num_splits) is int and 0 <= num_splits <= 128
    assert cache_seqlens.dtype == torch.int32 and cache_seqlens.is_contiguous()
    longest = block_table.shape[1] * k_cache.shape[1]
    rows = zip(q, block_table, cache_seqlens.tolist(), strict=True)
    return torch.stack(
        [attend(own, k_cache, v_cache, table, length, longest, **options) for own, table, length in rows]
    )


def check(q, k, v, block_table, page_multiple=256):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == block_table.stride(-1) == 1
    _, page, heads, size = k.shape
    assert v.shape == k.shape and page % page_multiple == 0 and q.shape[-2] % heads == 0 and q.shape[-1] == size <= 256
    assert block_table.dtype == torch.int32 and block_table.dim() == 2 and len(block_table) > 0


def attend(
    q,
    k,
    v,
    table,
    length,
    longest,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
):
    assert length <= len(table) * k.shape[1] and isinstance(softcap, float)
    (count, heads, size), pages = q.shape, table[: -(-length // k.shape[1])].long()
    k, v = (
        cache[pages].flatten(0, 1)[:length].repeat_interleave(heads // cache.shape[2], 1).float() for cache in (k, v)
    )
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * (softmax_scale or size**-0.5)
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()
    # Queries are aligned with the end of the keys.
    ahead = torch.arange(length) - torch.arange(length - count, length)[:, None]
    if alibi_slopes is not None:
        assert alibi_slopes.dtype == torch.float32 and alibi_slopes.shape == (heads,)
        scores -= alibi_slopes[:, None, None] * ahead.abs()
    # Both bounds are inclusive, and one that is as long as the longest sequence is switched off.
    left, right = window_size[0], 0 if causal else window_size[1]
    if 0 <= left < longest:
        scores.masked_fill_(ahead < -left, -torch.inf)
    if 0 <= right < longest:
        scores.masked_fill_(ahead > right, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).to(q.dtype)
