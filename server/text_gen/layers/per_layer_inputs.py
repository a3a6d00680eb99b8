"""Gemma 4's per-layer embeddings: each block also gets a small input of its own, which depends only on the token."""

import math
from dataclasses import dataclass

from text_gen.layers.blocks import Layer
from text_gen.layers.ops import Ops, Rows
from text_gen.layers.weights import Matrix, Norm


@dataclass(frozen=True)
class PerLayerInput:
    """The tables can be half of a model, so they are split by token. Every rank has the three small matrices."""

    # This block's columns of the stored table. As a matrix of their own, no more than these are staged while loading.
    table: Matrix
    first_token: int
    from_embedding: Matrix
    embedding_norm: Norm
    gate: Matrix
    output: Matrix
    output_norm: Norm

    def look_up(self, ops: Ops[Rows], embedding: Rows) -> Rows:
        row = ops.scale(ops.all_reduce(ops.embed(self.table, self.first_token)), math.sqrt(self.table.inputs))
        projected = ops.scale(ops.linear(embedding, self.from_embedding), self.from_embedding.inputs**-0.5)
        return ops.scale(ops.add(row, ops.norm(projected, self.embedding_norm)), math.sqrt(0.5))

    def add(self, ops: Ops[Rows], x: Rows, own_input: Rows) -> Rows:
        gated = ops.multiply(ops.linear(x, self.gate), own_input)
        return ops.add(x, ops.norm(ops.linear(gated, self.output), self.output_norm))


@dataclass(frozen=True)
class WithPerLayerInputs:
    """All the blocks, since each needs the embedding. A block's input is added before its last layer."""

    blocks: tuple[tuple[PerLayerInput, tuple[Layer, ...]], ...]

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        embedding = x
        for source, (*layers, last) in self.blocks:
            # Before attention, since what follows the last attention is computed only for the rows that are sampled.
            own_input = source.look_up(ops, embedding)
            for layer in layers:
                x = layer(ops, x)
            x = last(ops, source.add(ops, x, own_input))
        return x
