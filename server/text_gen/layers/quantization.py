"""Which matrices a format quantizes, and what they then take. The check and every back end go by this."""

from text_gen.layers.decoder import Decoder
from text_gen.layers.ops import MoE
from text_gen.layers.sublayers import Attention, FeedForward, ShortConvolution
from text_gen.layers.weights import Matrix, find_all
from text_gen.options import Quantize

# The weights along a row that share a 16-bit scale.
GROUP = 32
_BITS = {"int8": 8, "int4": 4}


def bits_by_matrix(model: Decoder, quantize: Quantize | None) -> dict[Matrix, int]:
    """The vocabulary has 8 bits in both formats, since nothing averages out an error in the logits.

    Experts' routers, convolutions' filters, position tables and projections of the embedding are left out: they are
    small and sensitive.
    """
    if quantize is None:
        return {}
    layers = (*find_all(Attention, model), *find_all(FeedForward, model), *find_all(MoE, model))
    projections = tuple((one.gated_values, one.gate, one.output) for one in find_all(ShortConvolution, model))
    bits = dict.fromkeys(find_all(Matrix, (layers, projections)), _BITS[quantize])
    return bits | dict.fromkeys(find_all(Matrix, model.vocabulary), 8)


def groups(inputs: int) -> int:
    """The last is padded with zeros."""
    return -(-inputs // GROUP)


def quantized_bytes(matrix: Matrix, bits: int) -> int:
    """With the scales: a bfloat16 for each group, and a float32 for each input."""
    return matrix.outputs * groups(matrix.inputs) * (GROUP * bits // 8 + 2) + 4 * matrix.inputs
