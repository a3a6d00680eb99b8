"""The Rust module, built from `server/native`."""

from collections.abc import Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from text_gen.backends.base import Batch
from text_gen.backends.cpu.packing import RowBytes
from text_gen.backends.loading import NormValues
from text_gen.backends.lora import MatrixUpdate
from text_gen.layers import forms, weights
from text_gen.layers.groupwise import Groupwise
from text_gen.sampling.types import Ids, SamplerOutput, SamplingParams

_Floats = NDArray[np.float32]

VERSION: str

def run_launcher(python: str, args: Sequence[str]) -> int: ...
def run_router(args: Sequence[str]) -> int: ...
def generate_identity() -> tuple[str, str]: ...
def bf16_dots(instruction_set: str) -> list[str]: ...
def has_int16_dots(instruction_set: str) -> bool: ...
def instruction_sets() -> list[str]: ...
def integer_dots(instruction_set: str) -> list[str]: ...
def sample(
    cpu: Cpu,
    logits: _Floats,
    requests: Sequence[tuple[NativeParams, Ids, int, bytes | None, int | None]],
    known: int,
    end_ids: Sequence[int],
) -> list[SamplerOutput]: ...
def score(cpu: Cpu, logits: _Floats, tokens: Ids, top_n: int) -> list[SamplerOutput]: ...

@final
class PromptRenderer:
    def __init__(self, tokenizer: str) -> None: ...
    def render(self, body: str) -> tuple[str, list[int]]: ...

@final
class Cpu:
    def __init__(
        self,
        instruction_set: str,
        threads: int,
        exact: bool = True,
        bf16_dots: str | None = None,
        integer_dots: str | None = None,
        split_inputs: bool = False,
        int16_dots: bool = False,
    ) -> None: ...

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
        form: forms.Integers | None = None,
    ) -> None: ...
    @staticmethod
    def of_groupwise(
        cpu: Cpu,
        form: Groupwise,
        parts: Sequence[RowBytes],
        inputs: int,
        block_indices: NDArray[np.uint32] | None,
        bias: Sequence[float] | None,
        epilogue: weights.Matrix,
    ) -> Matrix: ...
    @staticmethod
    def of_fp8(
        cpu: Cpu,
        block: int,
        parts: Sequence[RowBytes],
        inputs: int,
        bias: Sequence[float] | None,
        epilogue: weights.Matrix,
    ) -> Matrix: ...
    @staticmethod
    def of_parts(parts: Sequence[Matrix], bias: Sequence[float] | None, epilogue: weights.Matrix) -> Matrix: ...

@final
class Adapter:
    def __init__(
        self, linears: Sequence[tuple[Matrix, MatrixUpdate, bool]], tables: Sequence[tuple[Matrix, MatrixUpdate]]
    ) -> None: ...

@final
class Group:
    def __init__(self, fd: int, rank: int, size: int) -> None: ...
    def broadcast(self, values: Ids) -> None: ...
    def all_reduce(self, values: _Floats, out: _Floats) -> None: ...

@final
class Program:
    def __init__(self, pools: Sequence[tuple[int, int]]) -> None: ...
    def accept_drafts(self, cpu: Cpu, counts: Ids) -> None: ...
    def swap_pools(self, other: Program) -> None: ...
    def copy_block(self, cpu: Cpu, pool: int, source: int, destination: int) -> None: ...
    def output_width(self) -> int: ...
    def input(self, number: int, width: int) -> int: ...
    def embed(self, table: Matrix, by_position: bool, first: int) -> int: ...
    def norm(self, x: int, norm: NormValues) -> int: ...
    def linear(self, x: int, matrix: Matrix, residual: int | None) -> int: ...
    def add_scaled(self, a: int | None, b: int, factor: float) -> int: ...
    def multiply(self, a: int, b: int) -> int: ...
    def apply(self, operation: str, definition: dict[str, object], operands: Sequence[int]) -> int: ...
    def all_reduce(self, x: int, group: Group) -> int: ...
    def all_gather(self, x: int, widths: Sequence[int], group: Group) -> int: ...
    def run(
        self,
        cpu: Cpu,
        rows: int,
        batch: Batch | None,
        inputs: Sequence[_Floats],
        out: _Floats,
        adapters: Sequence[Adapter | None] = (),
    ) -> None: ...
