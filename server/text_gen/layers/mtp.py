"""A multi-token prediction (MTP) head, which guesses the token after the next."""

from dataclasses import dataclass

from text_gen.layers.blocks import Layer
from text_gen.layers.ops import Ops, Rows
from text_gen.layers.weights import Linear, Matrix, Norm


@dataclass(frozen=True)
class MtpHead:
    """Joins a position's hidden state to the next token's embedding. It shares the model's embedding and output head.

    Its output stands in for the next position's hidden state, so it can be applied again to guess further.
    """

    embedding_norm: Norm
    hidden_norm: Norm
    # The two halves of one stored layer. Every rank has all of it.
    from_embedding: Matrix
    from_hidden: Matrix
    layers: tuple[Layer, ...]

    @staticmethod
    def of(embedding_norm: Norm, hidden_norm: Norm, projection: str, layers: list[Layer]) -> "MtpHead":
        width = hidden_norm.width
        joined = Linear(projection, width, 2 * width).whole()
        first, second = (joined.take_inputs(range(start, start + width), first_rank=True) for start in (0, width))
        return MtpHead(embedding_norm, hidden_norm, Matrix((first,)), Matrix((second,)), tuple(layers))

    def __call__(self, ops: Ops[Rows], embedded: Rows, hidden: Rows) -> Rows:
        x = ops.linear(ops.norm(embedded, self.embedding_norm), self.from_embedding)
        x = ops.linear(ops.norm(hidden, self.hidden_norm), self.from_hidden, x)
        for layer in self.layers:
            x = layer(ops, x)
        return x
