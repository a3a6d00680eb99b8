"""A batch as the device sees it: its decodes first, and then its chunks of prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.backends.base import Batch
from text_gen.backends.cuda.parcel import Parcel
from text_gen.layers.rope import Rope

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Sequences:
    """Some rows of a batch. The tensors are int32."""

    # Where each row's queries start, and where the last one's end.
    offsets: torch.Tensor
    # With the tokens of this step.
    lengths: torch.Tensor
    tables: torch.Tensor
    # A graph keeps these two as they were at its capture, so no decode that can be captured may look at them.
    host_counts: Indices
    host_lengths: Indices
    most_tokens: int

    @staticmethod
    def stage(parcel: Parcel, counts: Indices, lengths: Indices, tables: Indices) -> Callable[[], "Sequences"]:
        columns = [parcel.add(values, np.int32) for values in (np.r_[0, counts.cumsum()], lengths, tables)]
        return lambda: Sequences(columns[0](), columns[1](), columns[2](), counts, lengths, int(counts.max()))


@dataclass(frozen=True)
class Inputs:
    # These have an entry for each token. A place is a token's index in the cache.
    tokens: torch.Tensor
    positions: torch.Tensor
    places: torch.Tensor
    angles: dict[Rope, torch.Tensor]
    decodes: Sequences | None
    chunks: Sequences | None


@dataclass(frozen=True)
class Stager:
    ropes: Sequence[Rope]
    block_size: int
    # No request has it, so the rows that pad a batch can write there.
    spare_block: int
    # By slot: the token that was sampled last, which the host may not have seen yet.
    latest: torch.Tensor

    def stage(self, parcel: Parcel, batch: Batch, padding: int = 0) -> tuple[Callable[[], Inputs], Indices]:
        """Also says where the batch's wanted tokens end up. Only a batch of decodes can be padded."""
        is_chunk = batch.counts > 1
        rows = np.argsort(is_chunk, kind="stable")
        order = np.argsort(is_chunk.repeat(batch.counts), kind="stable")
        slots, counts = batch.slots[rows], batch.counts[rows].astype(np.int64)
        lengths, positions = batch.starts[rows] + counts, batch.positions[order]

        def padded(values: NDArray[np.generic], filler: int = 0) -> Indices:
            rest = np.full((padding, *values.shape[1:]), filler, values.dtype)
            return np.concatenate([values, rest])

        def sequences(own: slice) -> Callable[[], Sequences | None]:
            if not len(slots[own]):
                return lambda: None
            tables = batch.tables(rows[own], self.block_size)
            columns = padded(counts[own], 1), padded(lengths[own], 1), padded(tables, self.spare_block)
            return Sequences.stage(parcel, *columns)

        decode_count = len(rows) - int(is_chunk.sum())
        decodes, chunks = sequences(slice(decode_count)), sequences(slice(decode_count, None))
        # As int32, `UNSEEN` is negative.
        tokens = parcel.add(padded(batch.tokens[order].view(np.int32)), np.int64)
        owners = parcel.add(padded(slots.repeat(counts)), np.int64)
        where = parcel.add(padded(positions), np.int64)
        cached = parcel.add(
            padded(batch.slot_mapping(self.block_size)[order], self.spare_block * self.block_size), np.int64
        )
        request_lengths = batch.prompt_lengths[order], batch.admitted_lengths[order]
        angles = {rope: parcel.add(padded(rope.angles(positions, *request_lengths)), np.float32) for rope in self.ropes}

        def arrive() -> Inputs:
            given = tokens()
            known = torch.where(given < 0, self.latest.index_select(0, owners()), given)
            return Inputs(known, where(), cached(), {rope: own() for rope, own in angles.items()}, decodes(), chunks())

        return arrive, np.argsort(order)[batch.logits_indices]
