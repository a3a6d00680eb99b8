"""Random weights in the forms of quantized checkpoints, for self-tests and benchmarks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen.layers.forms import Fp8, Fp8Rows
from text_gen.layers.groupwise import BitPlane, Groupwise, GroupwiseRows


def random_rows(form: Groupwise | Fp8, outputs: int, inputs: int, seed: int = 0) -> Any:
    """Scaled so that a product of so many inputs is near 1."""
    random = np.random.default_rng(seed)

    def codes(width: int) -> NDArray[np.uint8]:
        return np.frombuffer(random.bytes(outputs * width), np.uint8).reshape(outputs, width)

    if isinstance(form, Fp8):
        scales = (
            random.uniform(1e-3, 1e-2, form.scale_shape(outputs, inputs)).astype(np.float32) / max(inputs, 1) ** 0.5
        )
        # 127 and 255 are NaN.
        return Fp8Rows((own := codes(inputs)) - (own & 127 == 127), scales.repeat(form.block_outputs, 0)[:outputs])
    blocks, padded = form.blocks(inputs), -(-inputs // form.block) * form.block
    most = 16 if form.multiplier_bits == 4 else 64
    size = 1 / (float(np.abs(form.levels).max()) * (most if form.group else 1) * max(inputs, 1) ** 0.5)
    # As in NVFP4, a row's scale makes up for large scales of blocks.
    row_scales = random.uniform(0.5, 1, outputs).astype(np.float32) * size / 100 if form.row_scales else None

    def floats(largest: float) -> NDArray[Any]:
        return (random.uniform(-2, 2, (outputs, blocks)) * (100 if form.row_scales else largest)).astype(
            form.scale_dtype
        )

    def multipliers(least: int) -> NDArray[np.int8] | None:
        return random.integers(least, most, (outputs, padded // form.group), np.int8) if form.group else None

    widths = [width for width in (8, 4, 2, 1) if form.bits & width]
    return GroupwiseRows(
        form,
        inputs,
        tuple(BitPlane(codes(padded * width // 8)[:, None], width, run=2) for width in widths),
        floats(size),
        zero_points=codes(blocks) >> np.uint8(8 - form.bits) if form.zero_points else None,
        offsets=floats(size * 2**form.bits / 4) if form.offsets else None,
        multipliers=multipliers(0 if form.offsets else -most),
        offset_multipliers=multipliers(0) if form.offsets else None,
        row_scales=row_scales,
        block_indices=_block_indices(form, inputs, random) if form.scattered_blocks else None,
    )


def _block_indices(form: Groupwise, inputs: int, random: np.random.Generator) -> NDArray[np.int32]:
    """Of the first inputs of a layer that may have more."""
    all_inputs = inputs + (form.blocks(inputs) - -(-inputs // form.block)) * form.block
    return (random.permutation(all_inputs)[:inputs] // form.block).astype(np.int32)
