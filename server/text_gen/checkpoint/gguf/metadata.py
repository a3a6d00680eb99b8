"""Typed access to a GGUF's metadata, which remembers what was read, so that no setting is dropped in silence."""

import math
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.gguf.container import Header, Strings
from text_gen.errors import Failure

_T = TypeVar("_T")
_LARGEST_SIZE = 1 << 26
# Of layers, heads or experts, each of which takes time to describe.
MOST_PARTS = 4096


class Metadata:
    """The keys that start with `prefix`, which is left out of their names here."""

    def __init__(self, header: Header, prefix: str) -> None:
        self.header, self._prefix, self._read = header, prefix, set[str]()

    def has(self, key: str) -> bool:
        return self._prefix + key in self.header.metadata

    def get(self, key: str, default: object = None) -> Any:
        self._read.add(self._prefix + key)
        return self.header.metadata.get(self._prefix + key, default)

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = _LARGEST_SIZE) -> int:
        """It may be given for each layer, if all layers that have such a thing agree."""
        value = self.get(key, default)
        if isinstance(value, np.ndarray) and len(distinct := set(value.tolist()) - {0}) < 2:
            value = max(distinct, default=0)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"one whole number from {least} to {most}")
        return value

    def by_layer(self, key: str, depth: int) -> list[int]:
        value = self.get(key)
        values = value.tolist()[:depth] if isinstance(value, np.ndarray) else [value] * depth
        if len(values) < depth or not all(isinstance(item, int) and 0 <= item <= MOST_PARTS for item in values):
            raise self.invalid(key, f"a whole number for each of the {depth} layers")
        return values

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not math.isfinite(value) or value < 0:
            raise self.invalid(key, "a number that is not negative")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        return self._typed(key, default, bool, "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._typed(key, default, str, "a string")

    def strings(self, key: str) -> list[str]:
        return self._typed(key, None, Strings, "a list of strings").decoded()

    def array(self, key: str, length: int | None = None) -> NDArray[Any]:
        values: NDArray[Any] = self._typed(key, None, np.ndarray, "a list of numbers")
        if len(values) < (length or 0):
            raise self.invalid(key, f"a list of {length} numbers")
        return values[:length]

    def require(self, key: str, value: object) -> None:
        """Refuses a file in which the key has another value."""
        if np.ndim(found := self.get(key, value)) or found != value:
            raise self.unsupported(key)

    def unread(self) -> list[str]:
        keys = (key for key in self.header.metadata if key.startswith(self._prefix) and key not in self._read)
        return [key.removeprefix(self._prefix) for key in keys]

    def invalid(self, key: str, expected: str) -> Failure:
        why = f"{self._quote(key)}, but must be {expected}"
        return Failure(f"Cannot use {self.header.path}", why, "Download the file again, or convert the model again")

    def unsupported(self, key: str) -> Failure:
        return self.refusal(f"{self._quote(key)}, which text-gen does not compute for this architecture")

    def refusal(self, why: str) -> Failure:
        remedy = "Give the model that it was converted from, in transformers' format"
        return Failure(f"Cannot serve {self.header.path}", why, remedy)

    def _typed(self, key: str, default: object, kind: type[_T], expected: str) -> _T:
        if not isinstance(value := self.get(key, default), kind):
            raise self.invalid(key, expected)
        return value

    def _quote(self, key: str) -> str:
        value = self.header.metadata.get(self._prefix + key)
        value = value[:40].tolist() if isinstance(value, np.ndarray) else value
        shown = "missing" if value is None else "a list of strings" if isinstance(value, Strings) else repr(value)[:80]
        return f"`{self._prefix}{key}` is {shown}"
