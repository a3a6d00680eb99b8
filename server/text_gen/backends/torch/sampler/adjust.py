"""What requests do to the logits before temperature, in plain torch. Triton's kernels take the place of each."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch

from text_gen.backends.torch.registry import has_triton_kernel
from text_gen.backends.torch.sampler.settings import Table
from text_gen.backends.torch.self_tests import SelfTests, require_close


class Adjustment(IntEnum):
    """The first columns of a float32 table. Any others have each row's drafts, and -1 where it has fewer."""

    # Of the model's logits.
    ROW = 0
    # Whose counts of tokens the penalties go by, or -1 without penalties.
    SLOT = 1
    REPETITION = 2
    FREQUENCY = 3
    PRESENCE = 4
    # Which bitset has the tokens that a watermark favours, or -1, and what it adds to them.
    GREEN_LIST = 5
    DELTA = 6
    # Which bitset has the tokens that are allowed, or -1.
    MASK = 7


class Adjustments(NamedTuple):
    """For the rows that have any."""

    table: torch.Tensor
    on_host: Table
    bitsets: torch.Tensor


def _test_adjust(tests: SelfTests, kernel: Callable[..., torch.Tensor], size: int) -> None:
    table = np.array([[2, 1, 1.5, 0.25, 0.5, 1, 2, 0, size - 1, -1], [0, -1, 1, 0, 0, -1, 0, -1, -1, -1]], np.float32)
    arrays = (
        table,
        tests.random.integers(0, 256, (2, -(-size // 8)), np.uint8),
        tests.random.integers(0, 6, (2, size), np.int32),
    )
    on_device, bitsets, uses = (torch.from_numpy(array).to(tests.device.where) for array in arrays)
    arguments = tests.values(3, size), Adjustments(on_device, table, bitsets), uses
    # A masked token must not hide the errors of the others.
    require_close(*(function(*arguments).clamp(min=-20) for function in (kernel, adjust)))


@has_triton_kernel("adjust", _test_adjust, lambda shapes: [(shapes.vocab_size,)])
def adjust(logits: torch.Tensor, adjustments: Adjustments, uses: torch.Tensor) -> torch.Tensor:
    """Those rows in float32, after watermark, penalties and mask. `uses` has the counts that `Penalties` keeps."""
    table, has = adjustments.table, adjustments.on_host.max(0) >= 0

    def select(rows: torch.Tensor, column: Adjustment) -> torch.Tensor:
        return rows.index_select(0, table[:, column].long().clamp(min=0))

    def is_set(column: Adjustment) -> torch.Tensor:
        bits = select(adjustments.bitsets, column)[:, :, None] >> torch.arange(8, device=table.device).byte()
        return (bits & 1).flatten(1)[:, : logits.shape[1]] != 0

    values = select(logits, Adjustment.ROW).float()
    if has[Adjustment.GREEN_LIST]:
        values += table[:, Adjustment.DELTA, None] * is_set(Adjustment.GREEN_LIST)
    if has[Adjustment.SLOT]:
        repetition, frequency, presence = table[:, Adjustment.REPETITION : Adjustment.PRESENCE + 1].chunk(3, dim=1)
        counts, drafts = select(uses, Adjustment.SLOT), table[:, len(Adjustment) :].long()
        counts.scatter_add_(1, drafts.clamp(min=0), 2 * (drafts >= 0).int())
        values = torch.where(counts > 0, torch.where(values < 0, values * repetition, values / repetition), values)
        values = values.nan_to_num_() - (frequency * (counts >> 1) + presence * (counts > 1))
    # An extreme setting must not make an infinity, whose distance from the best logit would be NaN.
    values.nan_to_num_()
    if has[Adjustment.MASK]:
        values.masked_fill_(~is_set(Adjustment.MASK) & (table[:, Adjustment.MASK, None] >= 0), -torch.inf)
    return values


def _test_add_biases(tests: SelfTests, kernel: Callable[..., None]) -> None:
    indices = torch.tensor([7, 0, 2], device=tests.device.where)
    biases, actual = tests.values(3, dtype=torch.float32), tests.values(2, 4, dtype=torch.float32)
    biases[:1].fill_(-torch.inf)
    expected = actual.clone()
    kernel(actual, indices, biases)
    add_biases(expected, indices, biases)
    require_close(actual[..., None], expected[..., None])


@has_triton_kernel("adjust", _test_add_biases, lambda _: [()])
def add_biases(logits: torch.Tensor, indices: torch.Tensor, biases: torch.Tensor) -> None:
    """`indices` are into all of `logits`, and each comes once. A bias of minus infinity bans its token."""
    values = logits.view(-1).index_select(0, indices)
    is_banned = torch.minimum(values, biases) == -torch.inf
    logits.view(-1).index_copy_(0, indices, (values + biases).nan_to_num().masked_fill(is_banned, -torch.inf))
