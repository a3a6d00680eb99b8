"""What the device needs to know about a row to sample it, as one row of a float32 table."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.sampling.types import SamplingParams

Table = NDArray[np.float32]


class Setting(IntEnum):
    """The table's columns."""

    # For these five, 0 is off.
    TEMPERATURE = 0
    TOP_K = 1
    TOP_P = 2
    MIN_P = 3
    TYPICAL_P = 4
    IS_FILTERED = 5
    # Whether its logprobs are the model's own.
    IS_RAW = 6
    # Its place among the step's adjusted logits, or -1 if it samples from the model's.
    ADJUSTED_ROW = 7
    # Together, the bits of its noise's key.
    KEY_LOW = 8
    KEY_HIGH = 9


class Settings(NamedTuple):
    table: torch.Tensor
    # So that the host queues only the work that some row asks for.
    on_host: Table

    @property
    def has_filters(self) -> bool:
        return self.rows_with(Setting.IS_FILTERED) > 0

    def rows_with(self, column: Setting) -> int:
        return int(np.count_nonzero(self.on_host[:, column]))


def settings_of(params: SamplingParams, size: int) -> Table:
    """A row with no key yet."""
    row = np.zeros(len(Setting), np.float32)
    row[[Setting.TEMPERATURE, Setting.IS_RAW, Setting.ADJUSTED_ROW]] = params.temperature, params.raw_logprobs, -1
    if row[Setting.TEMPERATURE]:
        row[Setting.TOP_K] = params.top_k if params.top_k < size else 0
        row[Setting.TOP_P] = max(params.top_p, 1e-30) if params.top_p < 1 else 0
        row[Setting.MIN_P] = min(params.min_p, 1)
        row[Setting.TYPICAL_P] = max(params.typical_p, 1e-30) if params.typical_p < 1 else 0
        row[Setting.IS_FILTERED] = row[Setting.TOP_K : Setting.IS_FILTERED].any()
    return row


def set_keys(table: Table, keys: NDArray[np.int64]) -> None:
    table.view(np.int64)[:, Setting.KEY_LOW // 2] = keys
