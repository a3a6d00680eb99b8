"""Operations that compute nothing, but append themselves to a native program."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass

import numpy as np
from numpy.typing import NDArray

from text_gen import _native
from text_gen.backends.base import Batch
from text_gen.backends.cpu.cache import CpuCache, cpu_cache_format
from text_gen.backends.cpu.packing import pack
from text_gen.backends.loading import LoadedValues, NormValues
from text_gen.backends.lora import AdapterWeights
from text_gen.layers.cache import LatentSpec
from text_gen.layers.ops import Fused, Heads, Operation
from text_gen.layers.rope import Rope
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Matrix, Norm, Stack
from text_gen.sampling.types import Ids


@dataclass(frozen=True)
class Weights:
    cpu: _native.Cpu
    matrices: dict[Matrix, _native.Matrix]
    norms: dict[Norm, NormValues]
    vectors: dict[Vector, NDArray[np.float32]] = field(default_factory=dict)

    @staticmethod
    def pack(
        cpu: _native.Cpu,
        matrices: Iterable[tuple[Matrix, LoadedValues]],
        norms: Iterable[tuple[Norm, NormValues]],
        vectors: Iterable[tuple[Vector, NDArray[np.float32]]] = (),
    ) -> "Weights":
        packed = {matrix: pack(cpu, matrix, values) for matrix, values in matrices}
        return Weights(cpu, packed, dict(norms), dict(vectors))

    def pack_adapter(self, adapter: AdapterWeights, *, exact: bool) -> _native.Adapter:
        linears = [(self.matrices[own], update, exact or own.exact) for own, update in adapter.linears.items()]
        return _native.Adapter(linears, [(self.matrices[own], update) for own, update in adapter.embeddings.items()])

    def resolve(self, value: object) -> object:
        """A field of an operation as plain data, with the loaded weights in place of their descriptions."""
        if isinstance(value, Matrix):
            return self.matrices[value]
        if isinstance(value, Stack):
            return self.resolve(value.matrices)
        if isinstance(value, Norm):
            return self.resolve(self.norms[value])
        if isinstance(value, Vector):
            return self.vectors[value]
        if isinstance(value, Rope):
            # Its table is an operand, so a kernel needs only its width.
            return value.width
        if is_dataclass(value):
            return {own.name: self.resolve(getattr(value, own.name)) for own in fields(value)}
        return [self.resolve(item) for item in value] if isinstance(value, tuple | range) else value


class Recorder:
    """`Ops` whose rows are the numbers of the program's values. The last one recorded is its output."""

    defers_additions = False

    def __init__(
        self, weights: Weights, group: _native.Group | None = None, cache: CpuCache | None = None, image_parts: int = 0
    ) -> None:
        """Allocates the `cache`, which a program needs if any of its operations keeps something between steps."""
        self._weights = weights
        self._group = group
        self._cache = cache
        self._image_parts = image_parts
        pools = zip(cache.pool_blocks, cache.layout.block_bytes, strict=True) if cache else ()
        self._program = _native.Program(list(pools))
        self._inputs = 0
        self._rotations: dict[Rope, int] = {}

    def input(self, width: int) -> int:
        """Stands for the next of the arrays given to `replay`. Inputs are recorded before any operation."""
        self._inputs += 1
        return self._program.input(self._inputs - 1, width)

    def replay(
        self, batch: Batch | None, *inputs: NDArray[np.float32], adapters: Sequence[_native.Adapter | None] = ()
    ) -> NDArray[np.float32]:
        """Returns the rows at the batch's `logits_indices`, or without a batch as many as the inputs have.

        There is an entry in `adapters` for each token, unless none has one.
        """
        rows, kept = (len(batch.tokens), len(batch.logits_indices)) if batch else (len(inputs[0]), len(inputs[0]))
        rotations = [batch.rotation(rope) for rope in self._rotations] if batch else []
        out = np.empty((kept, self._program.output_width()), np.float32)
        self._program.run(self._weights.cpu, rows, batch, [*inputs, *rotations], out, adapters)
        return out

    @contextmanager
    def borrowing_cache(self, owner: "Recorder") -> Iterator[None]:
        """Both must have been recorded for one layout."""
        self._program.swap_pools(owner._program)
        try:
            yield
        finally:
            self._program.swap_pools(owner._program)

    def accept_drafts(self, counts: Ids) -> None:
        self._program.accept_drafts(self._weights.cpu, counts)

    def copy_block(self, pool: int, source: int, destination: int) -> None:
        self._program.copy_block(self._weights.cpu, pool, source, destination)

    def embed(self, table: Matrix, first: int, *, by_position: bool = False) -> int:
        return self._program.embed(self._weights.matrices[table], by_position, first)

    def merge_images(self, x: int, part: int) -> int:
        return self._program.apply("MergeImages", {"part": part}, [x]) if part < self._image_parts else x

    def norm(self, x: int, norm: Norm) -> int:
        return self._program.norm(x, self._weights.norms[norm])

    def linear(self, x: int, matrix: Matrix, residual: int | None = None) -> int:
        return self._program.linear(x, self._weights.matrices[matrix], residual)

    def add(self, a: int, b: int) -> int:
        return self._program.add_scaled(a, b, 1.0)

    def scale(self, x: int, factor: float) -> int:
        return self._program.add_scaled(None, x, factor)

    def multiply(self, a: int, b: int) -> int:
        return self._program.multiply(a, b)

    def apply(self, operation: Operation, *operands: int) -> int:
        if isinstance(operation, Fused):
            return operation.in_parts(self, *operands)
        definition = {own.name: self._weights.resolve(getattr(operation, own.name)) for own in fields(operation)}
        if operation.cache:
            assert self._cache
            definition["placement"] = list(self._cache.layout.placements[operation.cache])
            if isinstance(operation.cache, LatentSpec):
                storages = operation.cache.storages(cpu_cache_format(self._cache.dtype))
                definition["latent_storage"], definition["rope_storage"] = storages
        return self._program.apply(type(operation).__name__, definition, operands)

    def rotation(self, rope: Rope) -> int:
        if rope not in self._rotations:
            self._rotations[rope] = self.input(rope.width)
        return self._rotations[rope]

    def attend(self, qkv: int, heads: Heads) -> int:
        assert self._cache
        keys, values = heads.cache.storages(cpu_cache_format(self._cache.dtype))
        definition = {own.name: self._weights.resolve(getattr(heads, own.name)) for own in fields(heads)} | {
            "kv_source": heads.kv_source is not None,
            "placement": list(self._cache.layout.placements[heads.cache]),
            "key_storage": keys,
            "value_storage": values,
        }
        return self._program.apply("Heads", definition, [qkv, self.rotation(heads.rope)] if heads.rope else [qkv])

    def all_reduce(self, x: int) -> int:
        return self._program.all_reduce(x, self._group) if self._group else x

    def all_gather(self, x: int, widths: tuple[int, ...]) -> int:
        return self._program.all_gather(x, widths, self._group) if self._group else x
