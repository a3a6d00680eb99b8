"""Puts quantized weights into a model's layers, and says which of them `--quantize` rounds."""

from collections.abc import Mapping
from dataclasses import replace

from text_gen.errors import Failure
from text_gen.layers.decoder import Decoder
from text_gen.layers.experts import Experts
from text_gen.layers.forms import Integers
from text_gen.layers.latent import LatentAttention
from text_gen.layers.per_layer_inputs import PerLayerInput
from text_gen.layers.recurrent import GatedAttention, Recurrent
from text_gen.layers.sublayers import Attention, FeedForward, ShortConvolution
from text_gen.layers.weights import Dense, Linear, Matrix, Stack, Weight, count_matrices, find_all, linears, replace_all
from text_gen.options import Quantize

_BITS = {"int8": 8, "int4": 4}


def projections(model: Decoder) -> list[Linear]:
    """The layers that are worth quantizing.

    Experts' routers, convolutions' filters, the steps of scans, position tables and projections of the embedding are
    small and sensitive.
    """
    convolutions = ((one.gated_values, one.gate, one.output) for one in find_all(ShortConvolution, model))
    experts = ((one.moe, one.latent) for one in find_all(Experts, model))
    latents = (one.projections for one in find_all(LatentAttention, model))
    scans = ((one.qkv, one.gate, one.output) for one in find_all(Recurrent, model))
    whole = (*find_all(Attention, model), *find_all(GatedAttention, model), *find_all(FeedForward, model))
    return linears((*whole, *latents, *experts, *convolutions, *scans))


def rounded(model: Decoder, quantize: Quantize) -> dict[str, Weight]:
    """The vocabulary has 8 bits in both formats, since nothing averages out an error in the logits."""
    tables = (source.table for source in find_all(PerLayerInput, model))
    layers = dict.fromkeys((linear.name for linear in projections(model)), Dense(Integers(_BITS[quantize])))
    # In int8, a head with 8-bit activations would add a fifth to the KL divergence.
    vocabulary = Dense(Integers(8, wide_inputs=quantize == "int8"))
    return {**layers, **{linear.name: vocabulary for linear in linears((model.vocabulary, *tables))}}


def with_weights(model: Decoder, weights: Mapping[str, Weight]) -> Decoder:
    """Refuses weights that a back end could hold only by rounding them again."""
    model = replace_all(Linear, model, lambda linear: replace(linear, weight=weights.get(linear.name, linear.weight)))
    model = replace_all(Matrix, model, _unrounded_if_exact)
    model = replace_all(Stack, model, lambda stack: _with_others(stack, weights))
    for matrix in count_matrices(model):
        _require_whole_groups(matrix)
    return model


def _unrounded_if_exact(matrix: Matrix) -> Matrix:
    """It may be a few rows of a layer whose others are rounded, as Mamba's steps are."""
    return replace_all(Dense, matrix, lambda _: Dense()) if matrix.exact else matrix


def _with_others(stack: Stack, weights: Mapping[str, Weight]) -> Stack:
    others: dict[str, Weight] = {}
    for first in linears(stack.first):
        own = weights.get(first.name)
        # Most are the same object, which is quicker to see.
        others |= {name: weights.get(name, Dense()) for name in stack.names(first) if weights.get(name) not in (own,)}
    return replace(stack, other_weights=others) if others else stack


def _require_whole_groups(matrix: Matrix) -> None:
    """`Rank` divides by whole groups, but a family may cut a stored layer itself, as between a fused Q, K and V."""
    for linear in linears(matrix):
        pieces = [piece for piece in matrix.pieces if piece.linear.name == linear.name]
        # Where two pieces meet, nothing is cut.
        rows = {piece.outputs.start for piece in pieces} ^ {piece.outputs.stop for piece in pieces}
        columns = {edge for piece in pieces for edge in (piece.inputs.start, piece.inputs.stop)}
        ends = linear.outputs, linear.inputs
        for edges, step, end in zip((rows, columns), linear.weight.granularity, ends, strict=True):
            if cuts := [edge for edge in edges if edge % step and edge != end]:
                why = f"it would be cut at {min(cuts)}, inside a group of {step} weights that share a scale"
                remedy = "Pass --num-shard 1, or give the model that it was quantized from"
                raise Failure(f"`{linear.name}` cannot be split", why, remedy)
