"""The Rust module, built from `server/native`."""

from collections.abc import Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from text_gen.backends.base import Batch
from text_gen.backends.loading import NormValues
from text_gen.layers import weights
from text_gen.layers.cache import Placement
from text_gen.layers.ops import Heads
from text_gen.sampling.types import Ids, SamplerOutput, SamplingParams

_Floats = NDArray[np.float32]

VERSION: str

def run_launcher(python: str, args: Sequence[str]) -> int: ...
def run_router(args: Sequence[str]) -> int: ...
def instruction_sets() -> list[str]: ...
def sample(
    cpu: Cpu,
    logits: _Floats,
    requests: Sequence[tuple[NativeParams, Ids, int, bytes | None, int | None]],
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
    def __init__(self, pools: Sequence[tuple[int, int]]) -> None: ...
    def accept_drafts(self, counts: Ids) -> None: ...
    def copy_block(self, pool: int, source: int, destination: int) -> None: ...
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
        cache_dtype: str,
        placement: Placement,
    ) -> int: ...
    def experts(
        self, x: int, scores: int, experts: Sequence[tuple[Matrix, Matrix]], top_k: int, renormalize: bool
    ) -> int: ...
    def all_reduce(self, x: int, group: Group) -> int: ...
    def all_gather(self, x: int, widths: Sequence[int], group: Group) -> int: ...
    def run(self, cpu: Cpu, rows: int, batch: Batch | None, inputs: Sequence[_Floats], out: _Floats) -> None: ...
