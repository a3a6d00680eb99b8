"""A whole model: an embedding, a stack of layers, and an output head."""

import math
from collections import Counter
from dataclasses import dataclass

from text_gen.layers.blocks import Layer
from text_gen.layers.cache import CacheSpec
from text_gen.layers.forms import Floats, Form
from text_gen.layers.moe import MoE
from text_gen.layers.mtp import MtpHead
from text_gen.layers.ops import Heads, Operation, Ops, Rows
from text_gen.layers.rope import LengthScaling, Rope
from text_gen.layers.split import Rank
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Linear, Matrix, Norm, TensorSpec, count_matrices, find_all, linears


@dataclass(frozen=True)
class Vocabulary:
    """The embedding and the output head, both split by token. Tied ones are one matrix."""

    embedding: Matrix
    head: Matrix
    first_token: int
    widths: tuple[int, ...]

    @staticmethod
    def split(rank: Rank, embedding: Linear, head: Linear | None, softcap: float | None = None) -> "Vocabulary":
        step = math.lcm(*(rank.granularity(linear.name).outputs for linear in (embedding, head or embedding)))
        own = rank.share(embedding.outputs, step)
        head_matrix = Matrix(((head or embedding).whole().take_outputs(own),), softcap=softcap)
        table = Matrix((embedding.whole().take_outputs(own),)) if head else head_matrix
        return Vocabulary(table, head_matrix, own.start, rank.share_sizes(embedding.outputs, step))

    @property
    def size(self) -> int:
        return sum(self.widths)


@dataclass(frozen=True)
class Decoder:
    vocabulary: Vocabulary
    layers: tuple[Layer, ...]
    context_length: int
    # Nothing in the model limits the length, so `context_length` is only the default.
    can_exceed_context: bool = False
    # How the names start of tensors that checkpoints may have, and that transformers does not load either.
    ignored: tuple[str, ...] = ()
    # It only drafts, but its weights and its cache count as the model's.
    mtp: MtpHead | None = None
    # Multiplies the embeddings of tokens, but not those of images.
    embedding_scale: float = 1.0

    def embed(self, ops: Ops[Rows]) -> Rows:
        x = ops.all_reduce(ops.embed(self.vocabulary.embedding, self.vocabulary.first_token))
        return x if self.embedding_scale == 1 else ops.scale(x, self.embedding_scale)

    def hidden(self, ops: Ops[Rows]) -> Rows:
        x = ops.merge_images(self.embed(ops), 0)
        for layer in self.layers:
            x = layer(ops, x)
        return x

    def hidden_after_next(self, ops: Ops[Rows], hidden: Rows) -> Rows:
        """The MTP head's output, for a batch that has the next token in place of each position's own."""
        assert self.mtp
        return self.mtp(ops, self.embed(ops), hidden)

    def logits(self, ops: Ops[Rows], hidden: Rows) -> Rows:
        return ops.all_gather(ops.linear(hidden, self.vocabulary.head), self.vocabulary.widths)

    @property
    def length_scaling(self) -> LengthScaling | None:
        return next((rope.length_scaling for rope in find_all(Rope, self) if rope.length_scaling), None)

    @property
    def has_bidirectional_images(self) -> bool:
        return any(heads.bidirectional_images for heads in find_all(Heads, self))

    def cache_specs(self) -> list[CacheSpec]:
        """What each layer keeps between steps."""
        layers: list[Heads | Operation] = [*find_all(Heads, self), *find_all(Operation, self)]
        return [layer.cache for layer in layers if layer.cache]

    @property
    def quantization(self) -> str | None:
        """The name of the quantized form that most matrices have, if any has one."""
        forms: Counter[Form] = Counter()
        for matrix, copies in count_matrices(self).items():
            if not isinstance(matrix.form, Floats):
                forms[matrix.form] += copies
        return str(forms.most_common(1)[0][0]) if forms else None

    @property
    def needs_float32(self) -> bool:
        """Even slight rounding flips near ties between experts. Quantized weights have flipped them already."""
        return bool(find_all(MoE, self)) and not self.quantization

    def dtypes(self) -> dict[str, tuple[str, ...]]:
        """The types that each of `tensors` may be stored in."""
        specs = {name: spec for linear in linears(self) for name, spec in linear.weight.tensors(linear).items()}
        return {name: specs.get(name, TensorSpec(shape)).dtypes for name, shape in self.tensors().items()}

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and stored shape of every tensor that this rank reads."""
        stored: list[Linear | Norm | Vector] = [*linears(self), *find_all(Norm, self), *find_all(Vector, self)]
        return {name: shape for item in stored for name, shape in item.tensors().items()}
