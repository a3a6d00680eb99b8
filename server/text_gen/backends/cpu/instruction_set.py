"""Picks the fastest instructions whose kernels agree with the portable ones on this very processor."""

import logging
from collections.abc import Collection
from dataclasses import replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from text_gen import _native
from text_gen.backends.base import Batch
from text_gen.backends.cpu.cache import BLOCK_SIZE, CpuCache, cpu_cache_layout
from text_gen.backends.cpu.recorder import Recorder, Weights
from text_gen.backends.loading import Fp8Values, GroupwiseValues, MatrixValues
from text_gen.backends.random_rows import random_rows
from text_gen.checkpoint.tensors import FLOATS
from text_gen.layers.forms import Fp8, Integers
from text_gen.layers.groupwise import Groupwise
from text_gen.layers.ops import Heads
from text_gen.layers.weights import Dense, Linear, Matrix

logger = logging.getLogger(__name__)


def choose_instruction_set(forms: Collection[Groupwise | Fp8] = ()) -> str:
    """`forms` are those that the model has of a quantized checkpoint."""
    *fast, portable = _native.instruction_sets()
    expected = probe(portable)
    for name in fast:
        if np.allclose(probe(name), expected, atol=0.01) and stored_forms_work(name, None, forms):
            return name
        logger.warning("The %s kernels give wrong results on this processor, so slower ones are used", name)
    return portable


def choose_bf16_dots(instruction_set: str) -> str | None:
    for name in _native.bf16_dots(instruction_set):
        if np.allclose(probe_bf16(instruction_set, name), probe_bf16("portable", None), atol=1e-3):
            return name
        logger.warning("The %s kernels give wrong results on this processor, so slower ones are used", name)
    return None


def int16_dots_work(instruction_set: str) -> bool:
    if not _native.has_int16_dots(instruction_set):
        return False
    if np.allclose(probe_int16(instruction_set, int16_dots=True), probe_int16("portable", int16_dots=False), atol=0.01):
        return True
    logger.warning("The 16-bit integer kernels give wrong results on this processor, so slower ones are used")
    return False


def choose_integer_dots(instruction_set: str, forms: Collection[Groupwise | Fp8] = ()) -> str:
    """`choose_instruction_set` has checked the last of them."""
    *fast, plain = _native.integer_dots(instruction_set)
    for name in fast:
        agrees = np.array_equal(probe_integers(instruction_set, name), probe_integers(instruction_set, plain))
        if agrees and stored_forms_work(instruction_set, name, forms):
            return name
        logger.warning("The %s kernels give wrong results on this processor, so slower ones are used", name)
    return plain


def stored_forms_work(instruction_set: str, dots: str | None, forms: Collection[Groupwise | Fp8]) -> bool:
    """Compares products with those of the widened weights, in tiles of every height. `dots` default to the plainest."""
    outputs, inputs = 40, 512
    # No arithmetic rounds these.
    x = np.rint(np.sin(np.arange(15 * inputs, dtype=np.float32) ** 2)).reshape(15, inputs)
    for form, exact in product(forms, (False, True)):
        cpu = _native.Cpu(instruction_set, 1, exact, integer_dots=dots or _native.integer_dots(instruction_set)[-1])
        own = replace(form, scattered_blocks=None) if isinstance(form, Groupwise) else form
        rows = random_rows(own, outputs, inputs)
        matrix = Matrix((Linear("probe", outputs, inputs, weight=Dense(own)).whole(),))
        values = GroupwiseValues([rows], None) if isinstance(own, Groupwise) else Fp8Values([rows], None)
        ops = Recorder(Weights.pack(cpu, [(matrix, values)], ()))
        ops.linear(ops.input(inputs), matrix)
        # Not by BLAS, which would start threads of its own.
        expected = np.einsum("ik,jk->ij", x, rows.widened())
        if not all(np.allclose(ops.replay(None, x[:count]), expected[:count], atol=1e-3) for count in (len(x), 1)):
            return False
    return True


def probe_integers(instruction_set: str, dots: str) -> NDArray[np.float32]:
    """Multiplies by matrices with groups of every size, in tiles of every height."""
    cpu, outputs = _native.Cpu(instruction_set, 1, exact=False, integer_dots=dots), []
    for bits, inputs in product((4, 8), (160, 192, 256)):
        numbers = np.sin(np.arange(63 * inputs, dtype=np.float32) ** 2).reshape(63, inputs)
        matrix = Matrix((Linear("probe", 40, inputs, weight=Dense(Integers(bits))).whole(),))
        ops = Recorder(Weights.pack(cpu, [(matrix, MatrixValues.of([numbers[:40]], None))], ()))
        ops.linear(ops.input(inputs), matrix)
        outputs.append(ops.replay(None, numbers))
    return np.concatenate(outputs)


def probe_bf16(instruction_set: str, dots: str | None) -> NDArray[np.float32]:
    """Without `dots` the inputs are rounded beforehand, so that only the order of the sums differs."""
    return probe_bf16_weights(_native.Cpu(instruction_set, 1, exact=False, bf16_dots=dots), round_inputs=not dots)


def probe_int16(instruction_set: str, *, int16_dots: bool) -> NDArray[np.float32]:
    return probe_bf16_weights(_native.Cpu(instruction_set, 1, exact=False, int16_dots=int16_dots), round_inputs=False)


def probe_bf16_weights(cpu: _native.Cpu, *, round_inputs: bool) -> NDArray[np.float32]:
    """Multiplies by a matrix with outliers that takes two passes, in tiles of several heights."""
    rows, outputs, inputs = 41, 40, 3100
    numbers = np.sin(np.arange(rows * inputs, dtype=np.float32) ** 2).reshape(rows, inputs)
    values = numbers[:outputs, ::-1] / 16
    values[::7, ::401] *= 64
    matrix = Matrix((Linear("probe", outputs, inputs).whole(),))
    ops = Recorder(Weights.pack(cpu, [(matrix, MatrixValues.of([values.astype("bfloat16", order="C")], None))], ()))
    ops.linear(ops.input(inputs), matrix)
    x = numbers.astype("bfloat16").astype(np.float32) if round_inputs else numbers
    return np.concatenate([ops.replay(None, x[:count]) for count in (rows, 1)])


def probe(instruction_set: str) -> NDArray[np.float32]:
    """Runs products of every weight type, and attention over two blocks: as a prompt, and as a decode's one row."""
    tokens, heads = 37, Heads(num_heads=2, num_kv_heads=1, head_dim=16, scale=0.25)
    width = 4 * heads.head_dim
    numbers = np.sin(np.arange(width * width, dtype=np.float32) ** 2).reshape(width, width)
    kinds = [("float32", Dense(Integers(8))), ("float32", Dense(Integers(4))), *((dtype, Dense()) for dtype in FLOATS)]
    matrices = {
        Matrix((Linear(dtype, width, width, weight=weight).whole(),), "silu"): MatrixValues.of(
            [(numbers / 4).astype(dtype)], None
        )
        for dtype, weight in kinds
    }
    cpu = _native.Cpu(instruction_set, 1, integer_dots=_native.integer_dots(instruction_set)[-1])
    weights, outputs = Weights.pack(cpu, matrices.items(), ()), []
    for cache_dtype in ("float32", "float16", "int8"):
        ops = Recorder(weights, cache=CpuCache(cache_dtype, cpu_cache_layout([heads.cache], cache_dtype), [2]))
        x = ops.input(width)
        for matrix in matrices:
            x = ops.linear(x, matrix, x)
        ops.attend(x, heads)
        batches = (Batch.of_prompt(np.zeros(rows, np.uint32), BLOCK_SIZE) for rows in (tokens, 1))
        outputs += [ops.replay(batch, numbers[: len(batch.tokens)]) for batch in batches]
    return np.concatenate(outputs)
