"""The operations of one step, queued on the device."""

from dataclasses import dataclass, field

import torch
from torch.nn import functional

from text_gen.backends.eager.ops import ACTIVATIONS
from text_gen.backends.torch.attention import Attention
from text_gen.backends.torch.cache import LayerCache
from text_gen.backends.torch.collectives import Alone, Distributed
from text_gen.backends.torch.inputs import Inputs
from text_gen.backends.torch.reference import Kernels
from text_gen.backends.torch.weights import Weights
from text_gen.layers.ops import Heads, MoE
from text_gen.layers.rope import Rope
from text_gen.layers.weights import Matrix, Norm


@dataclass(slots=True)
class Rows:
    """The residual addition is deferred, so that it can be fused into the next norm kernel."""

    first: torch.Tensor
    addend: torch.Tensor | None = None

    @property
    def values(self) -> torch.Tensor:
        if self.addend is not None:
            self.first, self.addend = self.first + self.addend, None
        return self.first


@dataclass
class CudaOps:
    weights: Weights
    kernels: Kernels
    attention: Attention
    collectives: Alone | Distributed
    caches: dict[Heads, LayerCache]
    # The output head needs none.
    inputs: Inputs | None = None
    _rotations: dict[Rope, torch.Tensor] = field(default_factory=dict, init=False)

    def embed(self, table: Matrix, first: int, *, by_position: bool = False) -> Rows:
        assert self.inputs
        indices = (self.inputs.positions if by_position else self.inputs.tokens) - first
        own = indices.clamp(0, table.outputs - 1)
        rows = self.weights.linears[table].weight.index_select(0, own).to(self.weights.dtype)
        return Rows(rows.masked_fill_((own != indices)[:, None], 0))

    def norm(self, x: Rows, norm: Norm) -> Rows:
        x.first, out = self.kernels.add_norm(x.first, x.addend, self.weights.norms[norm])
        x.addend = None
        return Rows(out)

    def linear(self, x: Rows, matrix: Matrix, residual: Rows | None = None) -> Rows:
        product = self.weights.linears[matrix]
        if isinstance(product.weight, torch.Tensor):
            out = functional.linear(x.values, product.weight, product.bias)
        else:
            out = self.kernels.quantized_matmul(x.values, product.weight, product.bias)
        out = self.kernels.gate(out, matrix.activation) if matrix.gated else ACTIVATIONS[matrix.activation](out)
        if matrix.softcap:
            out = matrix.softcap * torch.tanh(out / matrix.softcap)
        return Rows(out, residual.values if residual else None)

    def add(self, a: Rows, b: Rows) -> Rows:
        return Rows(a.values, b.values)

    def scale(self, x: Rows, factor: float) -> Rows:
        return Rows(x.values * factor)

    def attend(self, qkv: Rows, heads: Heads) -> Rows:
        assert self.inputs
        if not heads.num_heads:
            return qkv
        cache, decodes, chunks = self.caches[heads], self.inputs.decodes, self.inputs.chunks
        by_head = qkv.values.view(len(qkv.values), -1, heads.head_dim)
        queries, keys, values = by_head.split_with_sizes(
            [heads.num_heads, heads.num_kv_heads, heads.num_kv_heads], dim=1
        )
        if heads.query_norm:
            _, queries = self.kernels.add_norm(queries, None, self.weights.norms[heads.query_norm])
        if heads.key_norm:
            _, keys = self.kernels.add_norm(keys, None, self.weights.norms[heads.key_norm])
        table = self._rotation(heads.rope) if heads.rope else None
        queries = self.kernels.rotate_and_cache(queries, keys, values, table, self.inputs.slot_mapping, cache)

        count = len(decodes.seq_lens) if decodes else 0
        parts = [self.attention.decode(queries[:count], cache, decodes)] if decodes else []
        parts += [self.attention.prefill(queries[count:], cache, chunks)] if chunks else []
        return Rows((torch.cat(parts) if len(parts) > 1 else parts[0]).flatten(1))

    def mix_experts(self, x: Rows, scores: Rows, moe: MoE) -> Rows:
        shares, chosen = scores.values.softmax(-1, dtype=torch.float32).topk(moe.top_k)
        if moe.renormalize:
            shares /= shares.sum(-1, keepdim=True)
        return Rows(self.kernels.mix_experts(x.values, shares, chosen, self.weights.experts[moe]))

    def all_reduce(self, x: Rows) -> Rows:
        return x if self.collectives.rank.count == 1 else Rows(self.collectives.all_reduce(x.values))

    def all_gather(self, x: Rows, widths: tuple[int, ...]) -> Rows:
        return Rows(self.collectives.all_gather(x.values, widths))

    def _rotation(self, rope: Rope) -> torch.Tensor:
        assert self.inputs
        if rope not in self._rotations:
            angles = self.inputs.angles[rope]
            self._rotations[rope] = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.amplitude
        return self._rotations[rope]
