"""A model's JSON files, read without transformers."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from text_gen.checkpoint.text import read_json_object
from text_gen.errors import Failure

# Sizes and ids travel as 32 bits.
LARGEST_COUNT = 2**31 - 1


class NotNative(Failure):
    """The config may be sound, but no native family computes exactly this model."""

    def __init__(self, why: str) -> None:
        super().__init__("No native family covers this model", why, "It needs the transformers library")


@dataclass(frozen=True)
class Config:
    """Typed access to `config.json`, or to an object inside it. Null counts as absent, except in a flag."""

    path: Path
    fields: dict[str, Any]
    section: str = ""

    @staticmethod
    def read(folder: Path) -> "Config":
        path = folder / "config.json"
        return Config(path, read_json_object(path))

    def has(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def with_defaults(self, **defaults: object) -> "Config":
        """Fills in the fields that are left out. One that is null stays so, since null often means "off"."""
        return replace(self, fields=defaults | self.fields)

    def with_fallbacks(self, **defaults: object) -> "Config":
        """Fills in the fields that are left out or null."""
        return replace(self, fields=self.fields | {name: one for name, one in defaults.items() if not self.has(name)})

    def with_aliases(self, **spellings: str) -> "Config":
        """`name="other"` lets a field called `other` stand for `name`."""
        found = {name: self.fields[other] for name, other in spellings.items() if self.has(other)}
        return replace(self, fields=self.fields | found)

    def within(self, name: str) -> "Config":
        fields = self._get(name, {})
        if not isinstance(fields, dict):
            raise self.invalid(name, "an object")
        return Config(self.path, fields, f"{self.section}{name}.")

    def count(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._get(name, default)
        if not _is_number(value) or value != int(value) or value < least:
            raise self.invalid(name, f"a whole number of at least {least}")
        if value > LARGEST_COUNT:
            raise self.invalid(name, f"at most {LARGEST_COUNT}")
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default)
        if not _is_number(value) or value < 0:
            raise self.invalid(name, "a number that is not negative")
        return float(value)

    def numbers(self, name: str, length: int) -> tuple[float, ...]:
        values = self._get(name, None)
        if not isinstance(values, list) or len(values) != length or not all(map(_is_number, values)):
            raise self.invalid(name, f"a list of {length} numbers")
        return tuple(map(float, values))

    def flag(self, name: str, default: bool) -> bool:
        """Null is false, as it is to transformers."""
        value = self._get(name, default and name not in self.fields)
        if value not in (True, False):
            raise self.invalid(name, "true or false")
        return bool(value)

    def text(self, name: str, default: str | None = None) -> str:
        value = self._get(name, default)
        if not isinstance(value, str):
            raise self.invalid(name, "a string")
        return value

    def ids(self, name: str) -> tuple[int, ...]:
        """One token id or a list of them. Negative ones are placeholders for none."""
        value = self._get(name, [])
        values = value if isinstance(value, list) else [value]
        if not all(_is_number(item) and item == int(item) and item <= LARGEST_COUNT for item in values):
            raise self.invalid(name, "a token id or a list of them")
        return tuple(int(item) for item in values if item >= 0)

    def invalid(self, name: str, expected: str) -> Failure:
        found = json.dumps(self.fields[name])[:80] if name in self.fields else "missing"
        why = f"`{self.section}{name}` is {found}, but must be {expected}"
        return Failure(f"Cannot use {self.path}", why, "Correct that field, or download the file again")

    def not_native(self, name: str) -> NotNative:
        return NotNative(f"`{self.section}{name}` is {json.dumps(self.fields.get(name))[:80]}")

    def _get(self, name: str, default: object) -> Any:
        return self.fields[name] if self.has(name) else default


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
