"""A batch as the device sees it: its decodes first, and then its chunks of prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from text_gen.backends.base import Batch
from text_gen.backends.torch.device import Device
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.layers.rope import Rope

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class AttentionMetadata:
    """Some rows of a batch. The tensors are int32."""

    # Where each row's queries start, and where the last one's end.
    query_start_loc: torch.Tensor
    # With the tokens of this step.
    seq_lens: torch.Tensor
    block_tables: torch.Tensor
    # A graph keeps these two as they were at its capture, so no decode that can be captured may look at them.
    query_lens_cpu: Indices
    seq_lens_cpu: Indices
    max_query_len: int

    @staticmethod
    def stage(
        staging: StagingBuffer, counts: Indices, lengths: Indices, tables: Indices
    ) -> Callable[[], "AttentionMetadata"]:
        columns = [staging.add(values, np.int32) for values in (np.r_[0, counts.cumsum()], lengths, tables)]
        return lambda: AttentionMetadata(columns[0](), columns[1](), columns[2](), counts, lengths, int(counts.max()))


@dataclass(frozen=True)
class Inputs:
    # These have an entry for each token. `slot_mapping` is a token's index in the KV cache.
    tokens: torch.Tensor
    positions: torch.Tensor
    slot_mapping: torch.Tensor
    angles: dict[Rope, torch.Tensor]
    decodes: AttentionMetadata | None
    chunks: AttentionMetadata | None


@dataclass(frozen=True)
class InputBuilder:
    ropes: Sequence[Rope]
    block_size: int
    # No request has it, so the rows that pad a batch can write there.
    padding_block: int
    # By slot: the token that was sampled last, which the host may not have seen yet.
    last_sampled: torch.Tensor

    def send(self, device: Device, batch: Batch, padding: int = 0) -> Inputs:
        staging = StagingBuffer()
        arrive, _ = self.stage(staging, batch, padding)
        staging.send(device)
        return arrive()

    def stage(self, staging: StagingBuffer, batch: Batch, padding: int = 0) -> tuple[Callable[[], Inputs], Indices]:
        """Also says where the batch's `logits_indices` end up. Only a batch of decodes can be padded."""
        is_chunk = batch.counts > 1
        rows = np.argsort(is_chunk, kind="stable")
        order = np.argsort(is_chunk.repeat(batch.counts), kind="stable")
        slots, counts = batch.slots[rows], batch.counts[rows].astype(np.int64)
        lengths, positions = batch.starts[rows] + counts, batch.positions[order]

        def padded(values: NDArray[np.generic], filler: int = 0) -> Indices:
            rest = np.full((padding, *values.shape[1:]), filler, values.dtype)
            return np.concatenate([values, rest])

        def metadata(own: slice) -> Callable[[], AttentionMetadata | None]:
            if not len(slots[own]):
                return lambda: None
            tables = batch.tables(rows[own], self.block_size)
            columns = padded(counts[own], 1), padded(lengths[own], 1), padded(tables, self.padding_block)
            return AttentionMetadata.stage(staging, *columns)

        decode_count = len(rows) - int(is_chunk.sum())
        decodes, chunks = metadata(slice(decode_count)), metadata(slice(decode_count, None))
        # As int32, `UNSEEN` is negative.
        tokens = staging.add(padded(batch.tokens[order].view(np.int32)), np.int64)
        owners = staging.add(padded(slots.repeat(counts)), np.int64)
        where = staging.add(padded(positions), np.int64)
        cached = staging.add(
            padded(batch.slot_mapping(self.block_size)[order], self.padding_block * self.block_size), np.int64
        )
        request_lengths = batch.prompt_lengths[order], batch.admitted_lengths[order]
        angles = {
            rope: staging.add(padded(rope.angles(positions, *request_lengths)), np.float32) for rope in self.ropes
        }

        def arrive() -> Inputs:
            given = tokens()
            known = torch.where(given < 0, self.last_sampled.index_select(0, owners()), given)
            return Inputs(known, where(), cached(), {rope: own() for rope, own in angles.items()}, decodes(), chunks())

        return arrive, np.argsort(order)[batch.logits_indices]
