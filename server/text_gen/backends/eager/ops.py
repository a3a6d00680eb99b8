"""The torch reference of each operation."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from text_gen.backends.base import Batch
from text_gen.backends.eager.attention import PagedCache, rotate
from text_gen.backends.loading import MatrixValues, NormValues
from text_gen.backends.torch.collectives import Alone, Collectives
from text_gen.layers.ops import Heads, MoE
from text_gen.layers.rope import Rope
from text_gen.layers.weights import Activation, Matrix, Norm

ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "identity": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


class Weights:
    def __init__(
        self,
        matrices: Iterable[tuple[Matrix, MatrixValues]],
        norms: Iterable[tuple[Norm, NormValues]],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        def upload(values: NDArray[Any], stored: str = "float32", target: torch.dtype = dtype) -> torch.Tensor:
            return torch.from_numpy(values).view(getattr(torch, stored)).to(device, target)

        self.device = device
        self.matrices = {
            matrix: (
                # Joined on the device, so that the host holds only one part and its conversion.
                torch.cat([upload(np.array(part), values.dtype) for part in values.parts]),
                None if values.bias is None else upload(values.bias),
            )
            for matrix, values in matrices
        }
        self.norms = {
            norm: [
                part if part is None else upload(part, target=torch.float32) for part in (values.weight, values.bias)
            ]
            for norm, values in norms
        }


@dataclass
class EagerOps:
    """`Ops` for one step."""

    weights: Weights
    collectives: Collectives = field(default_factory=Alone)
    batch: Batch | None = None
    caches: dict[Heads, PagedCache] = field(default_factory=dict)
    _rotations: dict[Rope, torch.Tensor] = field(default_factory=dict, init=False)

    def embed(self, table: Matrix, first: int, *, by_position: bool = False) -> torch.Tensor:
        assert self.batch
        weight, _ = self.weights.matrices[table]
        indices = (self.batch.positions if by_position else self.batch.tokens).astype(np.int64) - first
        (rows,) = np.nonzero((indices >= 0) & (indices < len(weight)))
        out = weight.new_zeros(len(indices), weight.shape[1])
        out[self._upload(rows)] = weight[self._upload(indices[rows])]
        return out

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        weight, bias = self.weights.norms[norm]
        normalize = functional.layer_norm if norm.centered else functional.rms_norm
        out = normalize(x.float(), [norm.width], weight, eps=norm.epsilon)
        return (out if bias is None else out + bias).to(x.dtype)

    def linear(self, x: torch.Tensor, matrix: Matrix, residual: torch.Tensor | None = None) -> torch.Tensor:
        out, activate = functional.linear(x, *self.weights.matrices[matrix]), ACTIVATIONS[matrix.activation]
        if matrix.gated:
            gates, values = out.tensor_split(2, dim=-1)
            out = activate(gates) * values
        else:
            out = activate(out)
        if matrix.softcap:
            out = matrix.softcap * torch.tanh(out / matrix.softcap)
        return out if residual is None else out + residual

    def add(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a + b

    def scale(self, x: torch.Tensor, factor: float) -> torch.Tensor:
        return x * factor

    def attend(self, qkv: torch.Tensor, heads: Heads) -> torch.Tensor:
        assert self.batch
        if not heads.num_heads:
            return qkv
        queries, keys, values = qkv.view(len(qkv), -1, heads.head_dim).tensor_split(
            [heads.num_heads, -heads.num_kv_heads], dim=1
        )
        if heads.query_norm:
            queries = self.norm(queries, heads.query_norm)
        if heads.key_norm:
            keys = self.norm(keys, heads.key_norm)
        if heads.rope:
            if heads.rope not in self._rotations:
                self._rotations[heads.rope] = self._upload(self.batch.rotation(heads.rope))
            queries, keys = rotate(queries, self._rotations[heads.rope]), rotate(keys, self._rotations[heads.rope])
        return self.caches[heads].attend(self.batch, queries, keys, values).flatten(1)

    def mix_experts(self, x: torch.Tensor, scores: torch.Tensor, moe: MoE) -> torch.Tensor:
        shares, chosen = scores.float().softmax(-1).topk(moe.top_k)
        if moe.renormalize:
            shares /= shares.sum(-1, keepdim=True)
        out = torch.zeros_like(x)
        for number, (up, down) in enumerate(moe.experts):
            rows, indices = torch.where(chosen == number)
            out[rows] += self.linear(self.linear(x[rows], up), down) * shares[rows, indices, None].to(x.dtype)
        return out

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        return self.collectives.all_reduce(x)

    def all_gather(self, x: torch.Tensor, widths: tuple[int, ...]) -> torch.Tensor:
        if len(widths) == 1:
            return x
        # As a sum, in which each rank brings zeros for the columns of the others.
        index = self.collectives.rank.index
        return self.collectives.all_reduce(functional.pad(x, (sum(widths[:index]), sum(widths[index + 1 :]))))

    def _upload(self, values: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(values).to(self.weights.device)
