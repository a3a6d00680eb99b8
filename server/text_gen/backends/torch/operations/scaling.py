"""Operations that scale the columns of each row."""

import torch
from torch import Tensor

from text_gen.backends.torch.ops import TorchOps, compute
from text_gen.layers.scaling import SpanNorm, SpanSquares, StoredScale


@compute.register
def _stored_scale(scale: StoredScale, ops: TorchOps, x: Tensor) -> Tensor:
    return (x * (ops.weights.vectors[scale.weight] * scale.factor)).to(x.dtype)


@compute.register
def _span_squares(squares: SpanSquares, ops: TorchOps, x: Tensor) -> Tensor:
    spans = x[:, : sum(squares.widths)].float().square().split_with_sizes(squares.widths, dim=1)
    return torch.stack([span.sum(1) * factor for span, factor in zip(spans, squares.factors, strict=True)], dim=1)


@compute.register
def _span_norm(norm: SpanNorm, ops: TorchOps, x: Tensor, mean_squares: Tensor) -> Tensor:
    widths, scales = [weight.size for weight in norm.weights], (mean_squares + norm.epsilon).rsqrt().T[:, :, None]
    *spans, rest = x.split_with_sizes([*widths, x.shape[1] - sum(widths)], dim=1)
    parts = zip(spans, scales, (ops.weights.vectors[weight] for weight in norm.weights), strict=True)
    return torch.cat([*((span * scale * weight).to(x.dtype) for span, scale, weight in parts), rest], dim=1)
