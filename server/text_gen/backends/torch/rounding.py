"""Rounds weights to the same bits as the CPU's kernels do. `server/kernels/src/quantized/` gives the reasons."""

from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

LEVELS = (-32, -24, -19, -15, -11, -8, -5, -2, 1, 4, 7, 10, 13, 17, 22, 29)
# Where the search tries to put a group's largest weight among the levels.
_REACHES = tuple(sign * reach for reach in range(26, 42) for sign in (1, -1))
# Anything smaller counts as this large, so that its reciprocal stays finite.
_TINY = 1e-30
_MOST_BANDS, _FEWEST_BAND_ROWS = 8, 64
_SCALE_FLOOR = 1 / 16


class InputScales:
    """Measures a matrix, or each of a stack, a stretch of rows at a time."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        *stack, self._rows, inputs = shape
        bands = min(max(self._rows // _FEWEST_BAND_ROWS, 1), _MOST_BANDS)
        self._edges = [band * self._rows // bands for band in range(bands + 1)]
        self._magnitudes = torch.zeros(bands, *stack, inputs, dtype=torch.float64, device=device)
        self._squares = torch.zeros_like(self._magnitudes[0])

    def add(self, first_row: int, weights: Tensor) -> None:
        weights = weights.double()
        self._squares += weights.square().sum(-2)
        for band, (start, stop) in enumerate(pairwise(max(edge - first_row, 0) for edge in self._edges)):
            self._magnitudes[band] += weights[..., start:stop, :].abs().sum(-2)

    def scales(self) -> Tensor:
        band_means = self._magnitudes.mean(-1, keepdim=True).clamp(min=_TINY)
        mean, smallest = band_means.sum(0), (self._magnitudes / band_means).amin(0)
        floor = (self._squares * self._rows).sqrt() / mean * _SCALE_FLOOR
        scales = (self._magnitudes.sum(0) / mean * smallest).sqrt().maximum(floor).clamp(max=1).float().clamp(min=_TINY)
        signs = [(-1) ** (k & k >> 1).bit_count() for k in range(scales.shape[-1])]
        return scales.bfloat16() * torch.tensor(signs, device=scales.device)


def rotate(groups: Tensor) -> Tensor:
    """The Walsh-Hadamard transform of the last dimension, with its sums in the CPU's order."""
    for _ in range(groups.shape[-1].bit_length() - 1):
        even, odd = groups[..., ::2], groups[..., 1::2]
        groups = torch.cat([even + odd, even - odd], -1)
    return groups


def round_groups(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Rotates each group, and returns its scale and its integers. With 4 bits those are places in `LEVELS`."""
    groups = rotate(groups)
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=_TINY)
    # CUDA divides by a plain number through its reciprocal, which rounds differently.
    steps = largest / largest.new_full((), 127)
    inverses = (steps if bits == 4 else steps.bfloat16().float()).reciprocal()
    weights = (groups * inverses).nan_to_num_().clamp_(-127, 127).round_()
    if bits == 8:
        return steps[..., 0].bfloat16(), weights.to(torch.int8)
    errors, nearest = _search_tables(groups.device)
    places = weights.long() + 127
    counts = errors.new_zeros(*places.shape[:-1], len(errors)).scatter_add_(-1, places, errors.new_ones(places.shape))
    codes = nearest[places, (counts @ errors).clamp_(max=65535).argmin(-1, keepdim=True)]
    squares, cross = weights.square().sum(-1), (weights * _levels(codes.device)[codes.int()]).sum(-1)
    return (steps[..., 0] * torch.where(cross == 0, 0, squares / cross)).bfloat16(), codes


@cache
def _levels(device: torch.device) -> Tensor:
    return torch.tensor(LEVELS, dtype=torch.int8).to(device)


@cache
def _search_tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """The error and the code of each weight from -127 to 127, at each reach."""
    reaches = torch.tensor(_REACHES)
    distances, codes = (torch.arange(-127, 128).outer(reaches)[..., None] - 127 * torch.tensor(LEVELS)).abs().min(-1)
    return (4 * distances**2 // reaches**2).to(device, torch.float64), codes.to(device, torch.int8)
