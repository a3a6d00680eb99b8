"""How the torch back end holds and widens each group-wise form, against the form's own reference."""

import re
from dataclasses import replace
from unittest.mock import patch

import gguf
import numpy as np
import pytest
import torch
from gguf_files import random_blocks

from benchmarks.gpu.stored import FORMS, form_for
from text_gen.backends.random_rows import random_rows
from text_gen.backends.torch import packed
from text_gen.backends.torch.kernels.matmul import multiply_in_tiles
from text_gen.backends.torch.kernels.matmul_tilings import Tiling
from text_gen.backends.torch.kernels.narrow_widening import code_assembly, recipe_for
from text_gen.backends.torch.kernels.widening import look_up
from text_gen.backends.torch.packed import Packed
from text_gen.backends.torch.rounding import LEVELS
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.formats.gguf import BLOCK_TYPES
from text_gen.layers.groupwise import BitPlane, Groupwise

WHERE = StandInDevice().where
thorough = pytest.mark.thorough
GROUPWISE = [name for name, form in FORMS.items() if isinstance(form, Groupwise)]


def all_forms(*quick):
    return [name if name in quick else pytest.param(name, marks=thorough) for name in GROUPWISE]


def held(rows):
    weight = Packed.empty((len(rows), rows.inputs), rows.form, WHERE)
    weight.copy_rows([rows])
    return weight


def in_a_product(weight, dtype, tile_inputs=64):
    """The weights as the kernel's loop widens them."""
    x = torch.eye(weight.inputs, dtype=dtype, device=WHERE)
    out = torch.empty(weight.inputs, len(weight), device=WHERE)
    return multiply_in_tiles(x, weight, None, None, Tiling(64, 64, tile_inputs, 2), out).T.cpu()


@pytest.mark.parametrize("inputs", [512, 301])
@pytest.mark.parametrize("name", GROUPWISE)
def test_weights_keep_their_values_and_take_the_planned_bytes(name, inputs):
    rows = random_rows(form := form_for(name, inputs), 11, inputs)
    weight = Packed.empty((11, inputs), form, WHERE)
    with patch.object(packed, "STRETCH_VALUES", 3 * inputs):
        weight.copy_rows([rows.take_outputs(slice(7)), rows.take_outputs(slice(7, None))])
        weight = weight.sorted_by_block()
    np.testing.assert_array_equal(weight.to(torch.float32).cpu(), rows.widened())
    assert weight.nbytes == form.nbytes(11, inputs, 2)
    assert (weight.order is not None) == (name == "act-order")


def test_planes_may_be_wider_than_the_codes_or_signed_or_strided():
    rows = random_rows(FORMS["Q6_K"], 5, 512)
    data = np.repeat(rows.codes() ^ np.uint8(32), 2, axis=0)[::2].reshape(5, 2, 256)
    changed = replace(rows, planes=(BitPlane(data, 8, flip=32),), scales=np.asfortranarray(rows.scales))
    np.testing.assert_array_equal(held(changed).to(torch.float32).cpu(), rows.widened())


@pytest.mark.parametrize(("outputs", "inputs"), [(0, 256), (3, 0)])
def test_a_rank_may_have_none_of_a_matrix(outputs, inputs):
    rows = random_rows(FORMS["Q5_K"], 3, 256).take_outputs(slice(outputs)).take_inputs(range(inputs), FORMS["Q5_K"])
    assert held(rows).to(torch.float32).shape == (outputs, inputs)


# Between them the quick ones have every term, every width of a plane, and every kind of table.
@pytest.mark.parametrize("name", all_forms("Q2_K", "Q5_K", "Q6_K", "Q8_0", "nvfp4", "nf4", "act-order-shard"))
def test_a_lookup_gives_the_stored_values(name):
    rows, chosen = random_rows(form_for(name, 580), 9, 580), [8, 0, 3, 3]
    actual = look_up(held(rows).sorted_by_block(), torch.tensor(chosen, device=WHERE), torch.float32)
    # A GPU rounds a product and the offset together.
    np.testing.assert_allclose(actual.cpu(), rows.widened()[chosen], rtol=0, atol=1e-8 * rows.form.offsets)


@thorough
@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_shards_inputs_of_a_gguf_type_are_what_the_gguf_library_reads(name):
    kind = gguf.GGMLQuantizationType[name]
    stored = random_blocks(name, (5, 768), np.random.default_rng(1))
    rows, share = BLOCK_TYPES[name].rows(stored.reshape(5, -1, gguf.GGML_QUANT_SIZES[kind][1])), range(192, 736)
    weight, expected = (
        held(rows.take_inputs(share, rows.form.starting_at(192))),
        gguf.dequantize(stored, kind)[:, share],
    )
    np.testing.assert_array_equal(held(rows).to(torch.float32).cpu(), gguf.dequantize(stored, kind))
    actual = look_up(weight, torch.arange(5, device=WHERE), torch.float32).cpu()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-7 * abs(expected).max() * rows.form.offsets)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scale_dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", ["awq", "mxfp4", *(pytest.param(own, marks=thorough) for own in ("Q4_0", "gptq-8"))])
def test_a_product_rounds_each_weight_once(name, scale_dtype, dtype):
    rows = random_rows(replace(FORMS[name], scale_dtype=scale_dtype), 64, 64)
    exact = torch.from_numpy(rows.widened())
    least = (exact.to(dtype).float() - exact).abs()
    # Rounding the scale first would be off by up to twice as much. The last term is the step of a subnormal float16.
    assert ((in_a_product(held(rows), dtype) - exact).abs() <= least + exact.abs() * 2**-14 + 2**-24).all()


@pytest.mark.parametrize("scale_dtype", ["bfloat16", "float16"])
def test_float16_holds_all_of_nvfp4_whatever_a_rows_scale(scale_dtype):
    rows = random_rows(replace(FORMS["nvfp4"], scale_dtype=scale_dtype), 2, 64)
    # Half the least and the largest of e4m3.
    scales = np.array([[2**-10, 224, 2**-10, 224]] * 2).astype(scale_dtype)
    rows = replace(rows, scales=scales, row_scales=np.array([1e-9, 1e3], np.float32))
    np.testing.assert_array_equal(in_a_product(held(rows), torch.float16), rows.widened())


def run_assembly(code, words):
    """The PTX instructions that `code_assembly` uses, as NVIDIA's manual defines them."""

    def permute(low, high, selectors):
        result = 0
        for place in range(4):
            selector = selectors >> 4 * place & 15
            byte = (high << 32 | low) >> 8 * (selector & 7) & 255
            result |= (255 * (byte >> 7) if selector & 8 else byte) << 8 * place
        return result

    def logic(a, b, c, table):
        return sum(
            (table >> (4 * (a >> bit & 1) + 2 * (b >> bit & 1) + (c >> bit & 1)) & 1) << bit for bit in range(32)
        )

    operations = {"mov": int, "shr": int.__rshift__, "add": int.__add__, "xor": int.__xor__, "or": int.__or__}
    operations |= {"prmt": permute, "lop3": logic}
    registers = {"%lanemask_lt": 0x7FFFFFFF, max(re.findall(r"\$\d", code)): words}
    for name, operands in re.findall(r" (\w+)\.[bu]32 ([^;]+);", code):
        target, *sources = operands.split(", ")
        values = (int(own, 0) if own[0].isdigit() else registers[own] for own in sources)
        registers[target] = operations[name](*values) & 0xFFFFFFFF
    return registers


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "form", [*(FORMS[name] for name in ("awq", "Q8_0", "nvfp4")), replace(FORMS["mxfp4"], table=LEVELS)], ids=str
)
def test_the_assembly_takes_each_code_from_its_place(form, dtype):
    recipe, fields = recipe_for(form, dtype), 16 // form.bits
    for codes in np.random.default_rng(0).integers(1 << form.bits, size=(40, 2, fields)).tolist():
        words = sum(code << form.bits * place for place, code in enumerate(codes[0] + codes[1]))
        registers = run_assembly(code_assembly(form, recipe), words)
        numbers = (form.levels[codes].astype(int) + recipe.zero) | recipe.magic
        assert [registers[f"${field}"] for field in range(fields)] == (numbers[0] | numbers[1] << 16).tolist()
