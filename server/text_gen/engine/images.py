"""Where the images of the running requests lie, and what that means for a batch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from text_gen.backends.base import Batch, BatchImages
from text_gen.engine.messages import ImageInputs, ImageSpan
from text_gen.sampling.types import Ids


class Images:
    def __init__(self, slots: int) -> None:
        # By slot, for those that have images.
        self._spans: dict[int, Sequence[ImageSpan]] = {}
        # For those with M-RoPE: the positions up to the end of the last image, and how far later ones lag their index.
        self._grids: dict[int, Ids] = {}
        self._lags = np.zeros(slots, np.uint32)

    def admit(self, slot: int, spans: Sequence[ImageSpan]) -> None:
        self._spans.pop(slot, None)
        if self._grids.pop(slot, None) is not None:
            self._lags[slot] = 0
        if spans:
            self._spans[slot] = spans
        if grids := [span for span in spans if span.grid_width]:
            self._grids[slot] = positions = _grid_positions(grids)
            self._lags[slot] = positions.shape[1] - 1 - int(positions[:, -1].max())

    def rope_positions(self, slots: Ids, starts: Ids, counts: Ids, positions: Ids) -> Ids | None:
        """See `Batch.rope_positions`."""
        if not self._grids or self._grids.keys().isdisjoint(slots.tolist()):
            return None
        axes, first = np.tile(positions - self._lags[slots].repeat(counts), (3, 1)), 0
        for slot, start, count in zip(slots.tolist(), starts.tolist(), counts.tolist(), strict=True):
            if (grid := self._grids.get(slot)) is not None and start < grid.shape[1]:
                own = grid[:, start : start + count]
                axes[:, first : first + own.shape[1]] = own
            first += count
        return axes

    def attach(self, batch: Batch, embeddings: NDArray[np.float32], inputs: ImageInputs) -> Batch:
        """An image token that lies in no image, as one that the model has generated does, stays a token."""
        in_span, firsts = np.zeros(len(batch.tokens), np.bool_), batch.counts.cumsum() - batch.counts
        rows = zip(batch.slots.tolist(), batch.starts.tolist(), batch.counts.tolist(), firsts.tolist(), strict=True)
        for slot, start, count, first in rows:
            for span in self._spans.get(slot, ()):
                in_span[first : first + count][max(span.start - start, 0) : max(span.end - start, 0)] = True
        is_image = in_span & (batch.tokens == inputs.token_id)
        indices = np.flatnonzero(is_image).astype(np.uint32)
        # A token sees up to the first one, from itself on, that is not followed by more of its image.
        goes_on = is_image & np.roll(is_image, -1)
        goes_on[firsts + batch.counts - 1] = False
        lasts = np.flatnonzero(~goes_on)
        visible_ends = batch.positions[lasts].repeat(np.diff(lasts, prepend=-1)) + np.uint32(1)
        images = BatchImages(indices, embeddings.reshape(len(indices), inputs.row_width), visible_ends)
        return replace(batch, tokens=np.where(is_image, np.uint32(inputs.pad_token_id), batch.tokens), images=images)


def _grid_positions(spans: Sequence[ImageSpan]) -> Ids:
    """An image takes as many positions as its longer side has tokens, and the text goes on after those."""
    parts, index, position = [], 0, 0
    for span in spans:
        parts.append(np.tile(position + np.arange(span.start - index), (3, 1)))
        lines, columns = np.divmod(np.arange(span.length), span.grid_width)
        parts.append(position + span.start - index + np.stack([np.zeros_like(lines), lines, columns]))
        index, position = span.end, int(parts[-1].max()) + 1
    return np.concatenate(parts, axis=1).astype(np.uint32)
