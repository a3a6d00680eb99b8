"""Schemas as pydantic and zod write them, and as people do. Each comes with a value that has to be possible."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import pathlib
import uuid
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field


class Colour(enum.Enum):
    RED = "red"
    ROSE = "rose"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]
    barks: bool = True


class Leaf(BaseModel):
    op: Literal["leaf"] = "leaf"
    value: int = 0


class Sum(BaseModel):
    op: Literal["sum"] = "sum"
    terms: list[Annotated["Leaf | Sum", Field(discriminator="op")]] = Field(default=[], max_length=2)


class Tree(BaseModel):
    children: list["Tree"] = Field(max_length=2)


class Point(BaseModel, frozen=True):
    x: Literal[0, 1]
    is_set: bool


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Code = Annotated[str, Field(pattern="^[A-C]{2}$")]
TYPES = {
    "tagged union": (Pet, {"kind": "dog", "barks": False}),
    "tagged unions in a list": (list[Pet], [{"kind": "cat", "lives": 9}, {"kind": "dog"}]),
    "optional tagged union": (Pet | None, None),
    "recursive union, tags with defaults": (Sum, {"op": "sum", "terms": [{"op": "leaf"}, {"op": "sum", "terms": []}]}),
    "union": (Cat | Dog | int | list[str], ["a"]),
    "recursion": (Tree, {"children": [{"children": []}]}),
    "set of strings": (set[str], ["ab", "a", "abc", ""]),
    "set of integers": (set[Annotated[int, Field(ge=0, le=12)]], [1, 12, 2]),
    "set of floats": (set[float], [1, 1.5]),
    "set of an enum": (Annotated[set[Colour], Field(min_length=2)], ["rose", "blue", "red"]),
    "set of patterns": (frozenset[Code], ["AB", "AA", "AC"]),
    "set of models": (set[Point], [{"x": 0, "is_set": True}, {"x": 0, "is_set": False}]),
    "sets of pairs in a dict": (dict[str, set[tuple[bool, bool]]], {"a": [[True, True]], "b": [[True, True]]}),
    "dict with an enum's keys": (dict[Colour, int], {"blue": 1, "red": 2}),
    "dict with literal keys": (dict[Literal["a", "b.c"], bool], {"b.c": True}),
    "dict with short keys": (dict[Annotated[str, Field(min_length=1, max_length=3)], int], {"abc": 1}),
    "dict with UUIDs as keys": (dict[uuid.UUID, int], {str(uuid.UUID(int=5)): 1}),
    "dict of anything": (dict[str, Any], {"a": [None, {"b": 1.5}]}),
    "tuple": (tuple[int, str], [1, "a"]),
    "bounds": (Annotated[float, Field(gt=0, le=1)], 0.25),
    "date": (datetime.date, "2024-02-29"),
    "datetime": (datetime.datetime, "2026-12-31T23:59:59.5+01:00"),
    "time": (datetime.time, "08:30:00Z"),
    "uuid4": (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
    "path": (pathlib.Path, "/a b/c.txt"),
    "bytes": (bytes, "abc"),
    "secret": (pydantic.SecretStr, "abc"),
    "base64": (pydantic.Base64Bytes, "YWI="),
    "address": (pydantic.IPvAnyAddress, "fe80::1"),
    "network": (ipaddress.IPv4Network, "10.1.0.0/16"),
    "interface": (ipaddress.IPv6Interface, "::1/128"),
}
# pydantic asks more of these than their schemas say.
LOOSELY_DESCRIBED = {
    "url": (pydantic.HttpUrl, "https://example.com/a?b=1"),
    "decimal": (decimal.Decimal, "-12.50"),
    "duration": (datetime.timedelta, "P1DT2H"),
    "price": (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)], "123.45"),
    "fraction": (fractions.Fraction, "1/3"),
    "dict with patterns as keys": (dict[Annotated[str, Field(pattern="^[a-z]+$", max_length=3)], int], {"abc": 1}),
}
MODELS = {
    name: pydantic.create_model("Model", value=(kind, ...)) for name, (kind, _) in (TYPES | LOOSELY_DESCRIBED).items()
}


def strings(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
LETTERS = "abcdefghijklmnopqrst"
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, "additionalProperties": False}
OTHERS = {
    "e-mail, with look-aheads": (
        strings(r"^(?!\.)(?!.*\.\.)[\w'+\-\.]*[\w+-]@([a-z0-9][a-z0-9\-]*\.)+[a-z]{2,}$", format="email"),
        "a.b@c.de",
    ),
    "own format with a pattern": (strings("^c[^\\s-]{8,}$", format="cuid"), "c12345678"),
    "time with no zone": (strings(r"^\d\d:\d\d$", format="time"), "08:30"),
    "look-aheads inside": (strings(r"^P(?:\d+W|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?(\d+M)?)?)$"), "P1DT5M"),
    "look-ahead in a loop": (strings("^((?!ab)[abc])+$"), "acba"),
    "decimal with a look-ahead": (strings(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), "-.5"),
    "recursion with siblings": (
        {"type": "object", "properties": {"a": {"$ref": "#", "required": ["b"]}, "b": INTEGER}},
        {"a": {"b": 1}},
    ),
    "password": (strings(r"^(?=.*\d)(?=.*[A-Z])\w{3,5}$"), "a1B"),
    "anchor inside": (strings("(^|/)ab?($|/)", maxLength=4), "x/ab"),
    "JavaScript's syntax": (strings(r"^[\w-.[]{2}{x}[^]\/$"), "-[{x}!/"),
    "record": ({"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}, {"a": 1}),
    "undefined or a string": ({"anyOf": [{"not": {}}, STRING]}, "a"),
    "old tuple": ({"type": "array", "items": [INTEGER, STRING], "additionalItems": False}, [1, "a"]),
    "one of two properties": (PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}),
    "one of two open objects": (
        {"oneOf": [{"type": "object", "properties": {name: INTEGER}, "required": [name]} for name in "ab"]},
        {"a": 1, "c": 2},
    ),
    "one of two closed objects": ({"oneOf": [PAIR, closed(a=INTEGER)]}, {"a": 1, "b": 2}),
    "one of two ranges": (
        {"type": "integer", "minimum": 0, "maximum": 9, "oneOf": [{"minimum": 3}, {"maximum": 6}]},
        7,
    ),
    "one of two enums": ({"oneOf": [{"enum": ["a", "b", 1, True]}, {"enum": ["b", "c", 1, 2, True, False]}]}, "c"),
    "one of two patterns": ({"oneOf": [strings("^[ab]{1,2}$"), strings("^[bc]{1,2}$")]}, "ba"),
    "one of two lists": ({"oneOf": [{"type": "array", "items": INTEGER}, {"type": "array", "items": STRING}]}, ["a"]),
    "not": ({"type": "string", "maxLength": 2, "pattern": "^[ab]*$", "not": {"enum": ["", "a", "ab"]}}, "aa"),
    "if": (
        PAIR
        | {
            "if": {"properties": {"a": {"const": 1}}},
            "then": {"required": ["b"]},
            "else": {"properties": {"b": False}},
        },
        {"a": 2},
    ),
    "an if for each tag": (
        closed(tag={"enum": list(LETTERS)}, number=INTEGER)
        | {
            "allOf": [
                {"if": {"properties": {"tag": {"const": it}}}, "then": {"properties": {"number": {"const": ord(it)}}}}
                for it in LETTERS
            ]
        },
        {"tag": "k", "number": 107},
    ),
    "dependencies": (PAIR | {"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 2}),
    "contains": ({"type": "array", "items": INTEGER, "contains": {"const": 7}}, [7, 1]),
    "unevaluated": (
        {"type": "object", "allOf": [{"properties": {"a": INTEGER}}], "unevaluatedProperties": False},
        {"a": 1},
    ),
    "at least one": ({"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, "minProperties": 1}, {"b": 1}),
    "references of all kinds": (
        closed(a={"$ref": "#/$defs/a~1b%20c"}, b={"$ref": "#word"})
        | {"$defs": {"a/b c": INTEGER, "w": STRING | {"$anchor": "word"}}},
        {"a": 1, "b": ""},
    ),
    "keywords of another type": ({"type": "integer", "format": "int24", "uniqueItems": True}, 1),
}
SCHEMAS = OTHERS | {
    name: (MODELS[name].model_json_schema(), {"value": value})
    for name, (_, value) in (TYPES | LOOSELY_DESCRIBED).items()
}
