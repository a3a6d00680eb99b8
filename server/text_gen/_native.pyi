"""The Rust module, built from `server/native`."""

from collections.abc import Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from text_gen.backends.base import Batch
from text_gen.backends.loading import NormValues
from text_gen.layers import weights
from text_gen.layers.ops import Heads
from text_gen.sampling.types import Ids, SamplerOutput, SamplingParams

_Floats = NDArray[np.float32]

VERSION: str
BLOCK_SIZE: int

def run_launcher(python: str, args: Sequence[str]) -> int: ...
def run_router(args: Sequence[str]) -> int: ...
def generate_identity() -> tuple[str, str]: ...
def instruction_sets() -> list[str]: ...
def cache_block_bytes(dtype: str, num_kv_heads: int, head_dim: int) -> int: ...
def sample(
    cpu: Cpu,
    logits: _Floats,
    requests: Sequence[tuple[NativeParams, Ids, int, bytes | None]],
    known: int,
    end_ids: Sequence[int],
) -> list[SamplerOutput]: ...
def score(cpu: Cpu, logits: _Floats, tokens: Ids, top_n: int) -> list[SamplerOutput]: ...

@final
class Cpu:
    def __init__(self, instruction_set: str, threads: int) -> None: ...

@final
class NativeParams:
    def __init__(self, fields: SamplingParams) -> None: ...

@final
class Matrix:
    def __init__(
        self,
        cpu: Cpu,
        parts: Sequence[NDArray[Any]],
        inputs: int,
        dtype: str,
        bias: Sequence[float] | None,
        epilogue: weights.Matrix,
        bits: int | None = None,
    ) -> None: ...

@final
class Group:
    def __init__(self, fd: int, rank: int, size: int) -> None: ...
    def broadcast(self, values: Ids) -> None: ...
    def all_reduce(self, values: _Floats, out: _Floats) -> None: ...

@final
class Program:
    def output_width(self) -> int: ...
    def input(self, number: int, width: int) -> int: ...
    def embed(self, table: Matrix, by_position: bool, first: int) -> int: ...
    def norm(self, x: int, norm: NormValues) -> int: ...
    def linear(self, x: int, matrix: Matrix, residual: int | None) -> int: ...
    def add_scaled(self, a: int | None, b: int, factor: float) -> int: ...
    def attend(
        self,
        qkv: int,
        rotation: int | None,
        heads: Heads,
        norms: tuple[NormValues | None, NormValues | None],
        cache: tuple[str, int],
    ) -> int: ...
    def experts(
        self, x: int, scores: int, experts: Sequence[tuple[Matrix, Matrix]], top_k: int, renormalize: bool
    ) -> int: ...
    def all_reduce(self, x: int, group: Group) -> int: ...
    def all_gather(self, x: int, widths: Sequence[int], group: Group) -> int: ...
    def run(self, cpu: Cpu, rows: int, batch: Batch | None, inputs: Sequence[_Floats], out: _Floats) -> None: ...
