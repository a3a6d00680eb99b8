"""The fused operations, and each one in plain torch: the reference for its kernel, and what runs without Triton.

None of them reads a value on the host, so all can be captured in a graph.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from text_gen.backends.eager.attention import rotate
from text_gen.backends.eager.ops import ACTIVATIONS
from text_gen.backends.torch.cache import LayerCache
from text_gen.backends.torch.quantized import Quantized, multiply
from text_gen.backends.torch.weights import ExpertWeights, NormWeights
from text_gen.layers.weights import Activation
from text_gen.sampling import noise


def add_norm(x: Tensor, addend: Tensor | None, norm: NormWeights) -> tuple[Tensor, Tensor]:
    """The sum, and its norm. `x` may have a row for each head of each token."""
    total = x if addend is None else x + addend
    normalize = functional.layer_norm if norm.centered else functional.rms_norm
    out = normalize(total.float(), [x.shape[-1]], norm.weight, eps=norm.epsilon)
    return total, (out if norm.bias is None else out + norm.bias).to(x.dtype)


def gate(x: Tensor, activation: Activation) -> Tensor:
    gates, values = x.tensor_split(2, dim=-1)
    return ACTIVATIONS[activation](gates) * values


def rotate_and_cache(
    queries: Tensor, keys: Tensor, values: Tensor, table: Tensor | None, slot_mapping: Tensor, cache: LayerCache
) -> Tensor:
    """Returns the queries, rotated and contiguous. All three are `(tokens, heads, size)`."""
    if table is not None:
        queries, keys = rotate(queries, table), rotate(keys, table)
    cache.keys.flatten(0, 1).index_copy_(0, slot_mapping, keys)
    cache.values.flatten(0, 1).index_copy_(0, slot_mapping, values)
    return queries.contiguous()


def mix_experts(x: Tensor, shares: Tensor, chosen: Tensor, experts: ExpertWeights) -> Tensor:
    """Every expert takes every token, since picking its own would need their number on the host."""
    out = torch.zeros_like(x, dtype=torch.float32)
    by_expert = shares.new_zeros(len(x), len(experts.up)).scatter_(1, chosen, shares)
    for index, share in enumerate(by_expert.T[:, :, None]):
        term = multiply(gate(multiply(x, experts.up[index]), experts.activation), experts.down[index]) * share
        # An expert may overflow on a token that is not its own.
        out += term.masked_fill_(share == 0, 0)
    return out.to(x.dtype)


def threshold(keys: Tensor, weights: Tensor | None, targets: Tensor) -> Tensor:
    """For each row, the highest key at which the weight of all keys from there up reaches the target.

    Keys are at most 0. Without `weights`, each counts as one.
    """
    ranked, order = keys.sort(descending=True)
    if weights is None:
        too_few = targets.long()[:, None] - 1
    else:
        too_few = (weights.gather(1, order).cumsum(1) < targets[:, None]).sum(1, keepdim=True)
    return ranked.gather(1, too_few.clamp(0, keys.shape[1] - 1))[:, 0]


@dataclass(frozen=True)
class Kernels:
    add_norm: Callable[[Tensor, Tensor | None, NormWeights], tuple[Tensor, Tensor]] = add_norm
    gate: Callable[[Tensor, Activation], Tensor] = gate
    rotate_and_cache: Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor, LayerCache], Tensor] = rotate_and_cache
    mix_experts: Callable[[Tensor, Tensor, Tensor, ExpertWeights], Tensor] = mix_experts
    exponential_noise: Callable[[Tensor, int], Tensor] = noise.exponential_noise
    threshold: Callable[[Tensor, Tensor | None, Tensor], Tensor] = threshold
    quantized_matmul: Callable[[Tensor, Quantized, Tensor | None], Tensor] = multiply
