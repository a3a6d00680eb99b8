"""The parts of adapters on a device: the tiles of rows, the slots, and the kernel against plain arithmetic."""

import numpy as np
import pytest
import torch
from test_cuda_kernels import kernels as kernels
from test_cuda_kernels import self_tests as self_tests

from text_gen.backends.torch.adapter_layout import TermLayout
from text_gen.backends.torch.adapter_rows import AdapterRows, most_tiles
from text_gen.backends.torch.adapter_slots import ProductSlots
from text_gen.backends.torch.low_rank import add_low_rank, random_update
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.selection import triton_kernels
from text_gen.backends.torch.self_tests import Mismatch, SelfTests, require_close
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.backends.torch.stand_in import StandInDevice

DEVICE = StandInDevice()
FUSED = TermLayout((0, 40, 53, 66), 72)
thorough = pytest.mark.thorough


def staged(slots, count):
    rows = AdapterRows.stage(staging := StagingBuffer(), np.array(slots), count)
    staging.send(DEVICE)
    return rows()


@pytest.mark.parametrize("slots", [[0], [3], [1, 2, 3] * 17, [2] * 32, [0, 3, 0, 1, *[3] * 40, 2, 0]])
def test_each_row_with_an_adapter_is_in_one_tile_of_that_adapter(slots):
    tiles = staged(slots, 3).tiles.tolist()
    found = sorted((row, slot) for slot, *rows in tiles for row in rows if row >= 0)
    assert found == [(row, slot) for row, slot in enumerate(slots) if slot]
    assert len(tiles) == most_tiles(len(slots), 3)


@pytest.mark.parametrize(
    ("layout", "rank", "has_bias"),
    [
        (FUSED, 5, True),
        pytest.param(TermLayout((0, 300, 316), 530), 40, False, marks=thorough),
        pytest.param(TermLayout((0, 12, 24, 36), 20, by_head=True), 16, False, marks=thorough),
        pytest.param(TermLayout((0, 5, 6), 72, exact=True), 3, True, marks=thorough),
    ],
)
def test_the_kernel_passes_its_self_test(self_tests, kernels, layout, rank, has_bias):
    kernels.test(add_low_rank, self_tests, layout, rank, has_bias)


@thorough
def test_few_rows_share_their_inputs_among_many_processors(self_tests):
    many = triton_kernels(DEVICE.specs._replace(processors=132))
    many.test(add_low_rank, self_tests, TermLayout((0, 64), 2500), 8, False)


@pytest.mark.parametrize("in_triton", [False, True])
def test_a_row_gets_its_own_adapter_whatever_the_others_hold(kernels, in_triton):
    tests, slots = SelfTests(DEVICE, torch.float32), [2, 0, 1, 3, 1]
    own = ProductSlots.empty(FUSED, 3, 4, tests.dtype, DEVICE)
    updates = {1: random_update(tests, FUSED, [4, 0, 2], is_affine=True)}
    updates[2] = random_update(tests, FUSED, [0, 1, 0], is_affine=False)
    # Its products with `a` overflow.
    updates[3] = random_update(tests, FUSED, [4, 4, 4], is_affine=True)
    for term in updates[3].terms:
        term.a[:] = 3e38
    own.load(DEVICE, 2, [updates[3]])
    for slot, update in updates.items():
        own.load(DEVICE, slot, [update])
    x, product, bias = tests.values(5, 72), tests.values(5, 66), tests.values(66)
    with np.errstate(over="ignore", invalid="ignore"):
        actual = (kernels if in_triton else Kernels())[add_low_rank](product + bias, x, bias, own, staged(slots, 3))

    expected, x = product.cpu().numpy().copy(), x.cpu().numpy()
    for row in (0, 2, 4):
        update = updates[slots[row]]
        if update.scales is not None:
            expected[row] = expected[row] * update.scales + update.bias
        for first, a, b in update.terms:
            expected[row, first : first + len(b)] += b @ a @ x[row]
    require_close(actual.cpu()[[0, 1, 2, 4]], (torch.from_numpy(expected) + bias.cpu())[[0, 1, 2, 4]])
    assert actual[1].equal(product[1] + bias) and not actual[3].isfinite().any()


def test_the_self_test_sees_a_kernel_that_reads_past_an_adapters_rank(self_tests):
    def careless(out, x, bias, own, rows):
        ranks = own.ranks.clone()
        own.ranks[:, :-1] = own.a.shape[1]
        out = add_low_rank(out, x, bias, own, rows)
        own.ranks.copy_(ranks)
        return out

    with pytest.raises(Mismatch):
        Kernels({add_low_rank: careless}).test(add_low_rank, self_tests, FUSED, 4, False)
