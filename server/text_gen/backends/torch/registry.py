"""Fused kernels. Each is registered on its reference in plain torch, with its self-test and its Triton module.

No reference reads a value on the host, so all can be captured in a graph.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

from text_gen.backends.torch.adapter_slots import AdapterSlots
from text_gen.backends.torch.self_tests import SelfTests
from text_gen.backends.torch.weights import Weights
from text_gen.layers.ops import Heads, Operation

Function = TypeVar("Function", bound=Callable[..., Any])
Item = TypeVar("Item")
# The arguments of a self-test, after the `SelfTests` and the kernel.
Cases = Iterable[tuple[Any, ...]]


class Shapes(NamedTuple):
    """What a model will ask of the kernels."""

    vocab_size: int
    layers: list[Heads]
    # None for a model from transformers, which multiplies and normalizes by itself.
    weights: Weights | None = None
    int8_cache: bool = False
    adapters: AdapterSlots | None = None

    @property
    def operations(self) -> list[Operation]:
        return self.weights.operations if self.weights else []


class Registration(NamedTuple):
    # In `kernels/`. It has a function with the name and the arguments of the reference.
    module: str
    self_test: Callable[..., None]
    cases: Callable[[Shapes], Cases]
    # Whether that function takes the GPU's `Specs` before them.
    takes_specs: bool


REGISTRY: dict[Callable[..., Any], Registration] = {}


def has_triton_kernel(
    module: str, self_test: Callable[..., None], cases: Callable[[Shapes], Cases], *, takes_specs: bool = False
) -> Callable[[Function], Function]:
    def register(reference: Function) -> Function:
        REGISTRY[reference] = Registration(module, self_test, cases, takes_specs)
        return reference

    return register


@dataclass(frozen=True)
class Kernels:
    """`kernels[reference]` is what runs in its place, or else the reference itself."""

    replacements: dict[Callable[..., Any], Callable[..., Any]] = field(default_factory=dict)

    def __getitem__(self, reference: Function) -> Function:
        return cast(Function, self.replacements.get(reference, reference))

    def test(self, reference: Callable[..., Any], tests: SelfTests, *case: object) -> None:
        REGISTRY[reference].self_test(tests, self[reference], *case)


def one_of_each(items: Iterable[Item], kind: Callable[[Item], object]) -> Iterable[Item]:
    return {kind(item): item for item in items}.values()
