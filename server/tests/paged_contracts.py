"""Plain torch models of what FlashAttention 3 and torch's `varlen_attn` document and check for a paged cache.

A test against them proves our adapters, and not those libraries.
"""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import flash_contract
import torch
from flash_contract import attend, check


def install(monkeypatch):
    """Under the libraries' names, with flash-attn 2 beside them."""
    name = "flash_attn_interface"
    flash3 = SimpleNamespace(flash_attn_with_kvcache=flash_attn_with_kvcache, __spec__=ModuleSpec(name, None))
    monkeypatch.setitem(sys.modules, name, flash3)
    monkeypatch.setitem(sys.modules, "flash_attn", flash_contract)
    monkeypatch.setitem(sys.modules, "torch.nn.attention.varlen", SimpleNamespace(varlen_attn=varlen_attn))


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    *,
    cache_seqlens,
    page_table,
    cu_seqlens_q,
    max_seqlen_q,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    num_splits=0,
):
    check(q, k_cache, v_cache, page_table, page_multiple=1)
    assert type(num_splits) is int and 0 <= num_splits <= 256
    options = {"softmax_scale": softmax_scale, "causal": causal, "window_size": window_size, "softcap": softcap}
    longest = page_table.shape[1] * k_cache.shape[1]
    return _rows(q, k_cache, v_cache, cu_seqlens_q, max_seqlen_q, cache_seqlens, longest, page_table, options)


def varlen_attn(
    query,
    key,
    value,
    cu_seq_q,
    cu_seq_k,
    max_q,
    max_k,
    *,
    scale=None,
    window_size=(-1, -1),
    enable_gqa=False,
    seqused_k=None,
    block_table=None,
):
    # flash-attn 2 wants these offsets and pages of 256, and cuDNN a power of two.
    check(query, key, value, block_table)
    assert cu_seq_k.dtype == torch.int32 and cu_seq_k.shape == cu_seq_q.shape and key.shape[1].bit_count() == 1
    assert (enable_gqa or query.shape[1] == key.shape[2]) and scale > 0
    options = {"softmax_scale": scale, "window_size": window_size}
    return _rows(query, key, value, cu_seq_q, max_q, seqused_k, max_k, block_table, options)


def _rows(q, k, v, offsets, most_queries, lengths, longest, tables, options):
    assert q.dim() == 3 and q.shape[2] % 8 == 0 and type(most_queries) is type(longest) is int
    for column, size in ((offsets, len(tables) + 1), (lengths, len(tables))):
        assert column.dtype == torch.int32 and column.is_contiguous() and column.shape == (size,)
    assert offsets[0] == 0 and offsets.diff().max() <= most_queries and lengths.max() <= longest
    rows = zip(q.split(offsets.diff().tolist()), tables, lengths.tolist(), strict=True)
    return torch.cat([attend(own, k, v, table, length, longest, **options) for own, table, length in rows])
