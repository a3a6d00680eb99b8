"""What the engine needs from a loaded model."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from text_gen.layers.decoder import Decoder
from text_gen.layers.rope import LengthScaling, Rope
from text_gen.sampling.types import Ids, Sampler


@dataclass(frozen=True)
class Batch:
    """One ragged step. Row i computes `counts[i]` positions of the sequence in `slots[i]`, from `starts[i]` on."""

    slots: Ids
    starts: Ids
    counts: Ids
    # These four have an entry for each token of all rows, end to end.
    tokens: Ids
    positions: Ids
    prompt_lengths: Ids
    admitted_lengths: Ids
    # By slot.
    block_tables: Ids
    # The tokens whose hidden state is needed, ascending.
    wanted: Ids

    @staticmethod
    def of_prompt(tokens: Ids, block_size: int) -> "Batch":
        """One whole prompt in the first blocks of the cache, with every token wanted."""
        zero, length = np.zeros(1, np.uint32), np.array([len(tokens)], np.uint32)
        positions, lengths = np.arange(len(tokens), dtype=np.uint32), length.repeat(len(tokens))
        table = np.arange(-(-len(tokens) // block_size), dtype=np.uint32)[None]
        return Batch(zero, zero, length, tokens, positions, lengths, lengths, table, wanted=positions)

    def rotation(self, rope: Rope) -> NDArray[np.float32]:
        return rope.table(self.positions, self.prompt_lengths, self.admitted_lengths)


@dataclass(frozen=True)
class Facts:
    """What the router is told about a loaded model. The protocol's `StartResponse` explains the fields."""

    device: str
    dtype: str
    vocab_size: int
    context_length: int
    block_size: int
    pipeline_depth: int = 2
    can_chunk: bool = True
    can_share_blocks: bool = True
    length_scaling: LengthScaling | None = None
    can_exceed_context: bool = False
    is_encoder_decoder: bool = False

    @staticmethod
    def of(model: Decoder, device: str, dtype: str, block_size: int) -> "Facts":
        return Facts(
            device,
            dtype,
            model.vocabulary.size,
            model.context_length,
            block_size,
            length_scaling=model.length_scaling,
            can_exceed_context=model.can_exceed_context,
        )


class Backend(Protocol):
    """One rank's part of a model, on a device. All ranks must make the same calls, except to the sampler."""

    @property
    def facts(self) -> Facts: ...

    @property
    def sampler(self) -> Sampler[Any]: ...

    @property
    def block_bytes(self) -> int:
        """What one block of the KV cache takes on this rank."""

    def free_bytes(self) -> int:
        """This rank's share of the memory that is still free."""

    def default_cache_bytes(self) -> int: ...

    def allocate(self, blocks: int) -> None:
        """Makes an empty cache. Comes before any step."""

    def forward(self, batch: Batch) -> Any:
        """The hidden states of the wanted tokens, as an array that can be indexed by row."""

    def logits(self, hidden: Any) -> Any:
        """For some rows of what `forward` returned, in the form that the sampler takes."""

    def broadcast(self, tokens: Ids) -> None:
        """Overwrites `tokens` with those of rank 0."""
