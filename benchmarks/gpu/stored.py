"""The forms of quantized checkpoints, and random weights in them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import cast, get_args

import numpy as np

from text_gen.backends.random_rows import random_rows
from text_gen.checkpoint.tensors import Tensor
from text_gen.layers.decoder import Decoder
from text_gen.layers.forms import Fp8, Fp8Rows
from text_gen.layers.groupwise import FP4_LEVELS, Groupwise, GroupwiseRows
from text_gen.layers.quantization import projections, rounded, with_weights
from text_gen.layers.split import Granularity
from text_gen.layers.weights import Linear, Piece, TensorSpec, linears
from text_gen.options import Quantize

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Like NF4's, these use every bit of a float32.
_FLOAT_LEVELS = tuple(np.sinh(np.linspace(-0.9, 0.88, 16)).astype(np.float32).tolist())
_GROUPWISE = (
    Groupwise("Q4_0", 4, 32, "float16", zero=8),
    Groupwise("Q4_1", 4, 32, "float16", offsets=True),
    Groupwise("Q5_0", 5, 32, "float16", zero=16),
    Groupwise("Q5_1", 5, 32, "float16", offsets=True),
    Groupwise("Q8_0", 8, 32, "float16", zero=128),
    Groupwise("Q2_K", 2, 256, "float16", offsets=True, group=16, multiplier_bits=4),
    Groupwise("Q3_K", 3, 256, "float16", zero=4, group=16),
    Groupwise("Q4_K", 4, 256, "float16", offsets=True, group=32),
    Groupwise("Q5_K", 5, 256, "float16", offsets=True, group=32),
    Groupwise("Q6_K", 6, 256, "float16", zero=32, group=16),
    Groupwise("IQ4_NL", 4, 32, "float16", table=_IQ4_LEVELS),
    Groupwise("IQ4_XS", 4, 256, "float16", table=_IQ4_LEVELS, group=32),
    Groupwise("mxfp4", 4, 32, "bfloat16", table=FP4_LEVELS),
    Groupwise("nvfp4", 4, 16, "bfloat16", table=FP4_LEVELS, row_scales=True),
    Groupwise("nf4", 4, 64, "float32", table=_FLOAT_LEVELS),
    Groupwise("w4a16", 4, 128, "bfloat16", zero=8),
    Groupwise("w8a8", 8, 256, "float32", zero=128),
    Groupwise("awq", 4, 128, "float16", zero_points=True),
    Groupwise("gptq-2", 2, 16, "float16", zero_points=True),
    Groupwise("gptq-3", 3, 64, "float16", zero_points=True),
    Groupwise("gptq-8", 8, 64, "float16", zero_points=True),
    # `form_for` counts the blocks of these two. A shard that has some of the inputs has all the blocks' scales.
    Groupwise("act-order", 4, 128, "float16", zero_points=True, scattered_blocks=1),
    Groupwise("act-order-shard", 4, 128, "float16", zero_points=True, scattered_blocks=2),
)
FORMS: dict[str, Groupwise | Fp8] = {form.name: form for form in _GROUPWISE}
FORMS |= {"fp8": Fp8(), "fp8-blocks": Fp8(128, grouped=True)}
# The form of most layers, and those of layers with these parts in their names.
MIXTURES = {
    "Q4_K_M": ("Q4_K", {"v_proj": "Q6_K", "down_proj": "Q6_K"}),
    "unlike-experts": ("act-order", {".1.w": "fp8", ".2.w3": "Q5_0", ".1.down_proj": "fp8", ".2.up_proj": "Q5_0"}),
}


def form_for(name: str, inputs: int) -> Groupwise | Fp8:
    form = FORMS[name]
    if isinstance(form, Groupwise) and form.scattered_blocks:
        return replace(form, scattered_blocks=form.scattered_blocks * -(-inputs // form.block))
    return form


def quantized(model: Decoder, name: str) -> Decoder:
    """By a value of `--quantize`, or with random weights in one of `FORMS` or `MIXTURES`."""
    if name in get_args(Quantize):
        return with_weights(model, rounded(model, cast(Quantize, name)))
    usual, others = MIXTURES.get(name, (name, {}))
    # Only GGUF, whose types are in capitals, quantizes the vocabulary.
    layers = [*projections(model), *(linears(model.vocabulary) if name.isupper() else ())]

    def weight(linear: Linear) -> RandomWeight:
        own = next((form for part, form in others.items() if part in linear.name), usual)
        return RandomWeight(form_for(own, linear.inputs))

    return with_weights(model, {linear.name: weight(linear) for linear in layers})


@dataclass(frozen=True)
class RandomWeight:
    """It needs no file."""

    form: Groupwise | Fp8
    granularity = Granularity()

    def tensors(self, linear: Linear) -> dict[str, TensorSpec]:
        return {}

    def read(self, piece: Piece, tensors: Mapping[str, Tensor], dtype: str) -> GroupwiseRows | Fp8Rows:
        rows: GroupwiseRows | Fp8Rows = random_rows(self.form, len(piece.outputs), len(piece.inputs), next(_seeds))
        return rows


_seeds = count()
