"""Runs a kernel beside its reference on a small random input. Each self-test raises if the two differ."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from text_gen.backends.eager.attention import attend_plainly
from text_gen.backends.torch import reference
from text_gen.backends.torch.attention import Attention
from text_gen.backends.torch.cache import LayerCache
from text_gen.backends.torch.device import Device
from text_gen.backends.torch.inputs import AttentionMetadata
from text_gen.backends.torch.quantized import Quantized, multiply
from text_gen.backends.torch.reference import Kernels
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.backends.torch.weights import ExpertWeights, NormWeights
from text_gen.layers.ops import Heads
from text_gen.layers.weights import Activation


class Mismatch(Exception):
    pass


def require_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """Row by row, to a few roundings of the type. Where the reference overflows, any value that does is right."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise Mismatch(
            f"its result is {actual.dtype} {list(actual.shape)}, not {expected.dtype} {list(expected.shape)}"
        )
    tolerance = max(4 * torch.finfo(expected.dtype).eps, 2e-5)
    actual, expected = (values.double().nan_to_num(1e50, 1e50, 1e50) for values in (actual, expected))
    error = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)).max())
    if error > tolerance:
        raise Mismatch(f"its result is off by {error:.1e} of the reference, where {tolerance:.1e} is allowed")


@dataclass
class SelfTests:
    device: Device
    dtype: torch.dtype
    _random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def values(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.from_numpy(self._random.standard_normal(shape, np.float32)).to(
            self.device.where, dtype or self.dtype
        )

    def add_norm(self, kernels: Kernels, norm: NormWeights) -> None:
        width = len(norm.weight)
        x = self.values(2, width)
        for rows, addend in ((x, None), (x, self.values(2, width)), (self.values(2, 3, width)[:, 1:], None)):
            for pair in zip(kernels.add_norm(rows, addend, norm), reference.add_norm(rows, addend, norm), strict=True):
                require_close(*pair)

    def gate(self, kernels: Kernels, width: int, activation: Activation) -> None:
        x = 3 * self.values(2, 2 * width)
        require_close(kernels.gate(x, activation), reference.gate(x, activation))

    def rotate_and_cache(self, kernels: Kernels, heads: Heads) -> None:
        counts, slot_mapping = (
            [heads.num_heads, heads.num_kv_heads, heads.num_kv_heads],
            torch.tensor([9, 2, 15], device=self.device.where),
        )
        queries, keys, values = self.values(3, sum(counts), heads.head_dim).split_with_sizes(counts, dim=1)
        table = self.values(3, heads.rope.width, dtype=torch.float32) if heads.rope else None
        memory = self.values(2 * 16 * heads.num_kv_heads, heads.head_dim)
        expected = memory.clone()
        require_close(
            kernels.rotate_and_cache(queries, keys, values, table, slot_mapping, LayerCache.over(heads, memory, 8)),
            reference.rotate_and_cache(queries, keys, values, table, slot_mapping, LayerCache.over(heads, expected, 8)),
        )
        require_close(memory, expected)

    def mix_experts(self, kernels: Kernels, experts: ExpertWeights, top_k: int, tokens: int) -> None:
        x, scores = self.values(tokens, experts.up.shape[2]), self.values(tokens, len(experts.up), dtype=torch.float32)
        shares, chosen = scores.softmax(1).topk(top_k)
        require_close(
            kernels.mix_experts(x, shares, chosen, experts), reference.mix_experts(x, shares, chosen, experts)
        )

    def quantized_matmul(self, kernels: Kernels, weight: Quantized, bias: torch.Tensor | None) -> None:
        # Few rows and many get different tiles.
        for rows in (2, 33):
            x = self.values(rows, weight.inputs)
            require_close(kernels.quantized_matmul(x, weight, bias), multiply(x, weight, bias))

    def exponential_noise(self, kernels: Kernels, size: int) -> None:
        keys = torch.tensor([5, -(2**63) + 2**31 + 7], device=self.device.where)
        # The smallest values decide the sample, so each must be right by itself.
        require_close(
            kernels.exponential_noise(keys, size)[..., None], Kernels().exponential_noise(keys, size)[..., None]
        )

    def threshold(self, kernels: Kernels, size: int) -> None:
        keys = -self.values(2, size, dtype=torch.float32).abs()
        # Whole numbers have the same sum in any order.
        weights = (3 * self.values(2, size, dtype=torch.float32)).abs().ceil()
        targets = torch.tensor([1.0, size // 2], device=self.device.where)
        for own in (None, weights):
            require_close(
                kernels.threshold(keys, own, targets)[:, None], reference.threshold(keys, own, targets)[:, None]
            )

    def attention(self, attention: Attention, heads: Heads, counts: Sequence[int], lengths: Sequence[int]) -> None:
        """Of the last `counts` positions of sequences in scattered pages. The rest of the cache is NaN."""
        page, where = attention.block_size, self.device.where
        width = -(-max(lengths) // page)
        tables = self._random.permutation(len(lengths) * width).reshape(-1, width)
        memory = torch.full(
            (2, tables.size * page, heads.num_kv_heads, heads.head_dim), torch.nan, dtype=self.dtype, device=where
        )
        # Scores are then near 1 at any scale. Large ones would magnify harmless roundings.
        queries, expected = (
            self.values(sum(counts), heads.num_heads, heads.head_dim) / (heads.scale * heads.head_dim**0.5),
            [],
        )
        for table, own, length in zip(tables, queries.split_with_sizes(list(counts)), lengths, strict=True):
            slot_mapping = torch.from_numpy((table[:, None] * page + np.arange(page)).ravel()[:length]).to(where)
            memory[:, slot_mapping] = cached = self.values(2, length, heads.num_kv_heads, heads.head_dim)
            expected.append(attend_plainly(heads, own, cached[0], cached[1]))
        staging = StagingBuffer()
        metadata = AttentionMetadata.stage(staging, np.array(counts), np.array(lengths), tables)
        staging.send(self.device)
        attend = attention.prefill if max(counts) > 1 else attention.decode
        require_close(
            attend(queries, LayerCache.over(heads, memory, page), metadata()), torch.cat(expected).to(self.dtype)
        )
