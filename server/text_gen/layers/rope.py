"""Rotary position embeddings, and the ways in which they are stretched to longer contexts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.config import Config

Frequencies = NDArray[np.float64]
KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")


@dataclass(frozen=True)
class LengthScaling:
    """The protocol's message of this name says what each kind means for the cache."""

    kind: Literal["PROMPT_LENGTH", "SWITCH"]
    threshold: int


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns dimension `i` of a head together with dimension `i + width / 2`."""

    frequencies: Frequencies
    context_length: int
    amplitude: float = 1.0
    length_scaling: LengthScaling | None = None
    # What applies past the threshold: the factor for PROMPT_LENGTH, and the frequencies for SWITCH.
    dynamic_factor: float = 1.0
    long_frequencies: Frequencies | None = None
    # M-RoPE: for each pair, whether it turns by a token's time (0), or by its line (1) or column (2) in an image.
    axes: NDArray[np.intp] | None = None

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def table(self, angles: NDArray[np.float32]) -> NDArray[np.float32]:
        """The cosines and then the sines."""
        wide = angles.astype(np.float64)
        return np.array(np.concatenate([np.cos(wide), np.sin(wide)], axis=1) * self.amplitude, np.float32)

    def angles(
        self,
        positions: NDArray[np.integer],
        prompt_lengths: NDArray[np.integer],
        admitted_lengths: NDArray[np.integer],
        by_axis: NDArray[np.integer] | None = None,
    ) -> NDArray[np.float32]:
        """A row for each token. The lengths are those of the token's request. `by_axis` is `Batch.rope_positions`."""
        frequencies = self.frequencies
        if self.length_scaling and self.long_frequencies is not None:
            is_long = admitted_lengths[:, None] > self.length_scaling.threshold
            frequencies = np.where(is_long, self.long_frequencies, frequencies)
        elif self.length_scaling:
            # `generate` sees the whole prompt at once, and then one more token at each step.
            lengths = np.maximum(np.maximum(prompt_lengths, positions + 1), self.length_scaling.threshold)
            growth = self.dynamic_factor * (lengths[:, None] / self.length_scaling.threshold - 1) + 1
            frequencies = frequencies * growth ** (-np.arange(0, self.width, 2) / (self.width - 2))
        # The angle is rounded to float32 as it was in training.
        by_pair = positions[:, None] if by_axis is None or self.axes is None else by_axis[self.axes].T
        return np.multiply(by_pair.astype(np.float32), frequencies.astype(np.float32), order="C")


def read_rope(
    config: Config, head_size: int, *, partial: bool = False, longrope: Sequence[str] = (), mrope: bool = False
) -> Rope:
    """Takes both spellings: `rope_parameters`, and the older `rope_theta` with `rope_scaling`.

    `partial` says whether the family can rotate only part of a head, and `longrope` what it calls that kind, if its
    `generate` starts again at the switch. With `mrope`, the kind of that name is the default, as it is for text.
    """
    rope = rope_section(config)
    if mrope and rope.text("rope_type", rope.text("type", "")) == "mrope":
        rope = replace(rope, fields=rope.fields | {"rope_type": "default"})
    return _read(config, rope, head_size, partial=partial, longrope=longrope)


def with_axes(rope: Rope, config: Config, default: tuple[int, int, int], *, interleaved: bool) -> Rope:
    """M-RoPE. `mrope_section` counts the pairs of each axis, which either take turns or follow one another."""
    section, pairs = rope_section(config), np.arange(len(rope.frequencies))
    if len(counts := section.ids("mrope_section") or default) < 3:
        raise section.invalid("mrope_section", "a list of three numbers")
    if interleaved:
        return replace(rope, axes=np.where(pairs // 3 < np.array(counts)[pairs % 3], pairs % 3, 0))
    return replace(rope, axes=np.searchsorted(np.cumsum(counts), pairs, "right") % 3)


def rope_section(config: Config) -> Config:
    is_older = config.has("rope_scaling") and config.fields["rope_scaling"]
    return config.within("rope_scaling" if is_older else "rope_parameters")


def read_layer_rope(
    config: Config, layer_type: str, head_size: int, theta: float | None = None, *, proportional: bool = False
) -> Rope:
    """For a family with settings by type of layer. `theta` is the default, and `proportional` allows that kind."""
    by_type, older = config.within("rope_parameters"), config.within("rope_scaling")
    if flat := [name for name, value in by_type.fields.items() if not isinstance(value, dict | None)]:
        raise by_type.not_native(flat[0])
    rope = by_type.within(layer_type)
    rope = rope if by_type.has(layer_type) else rope.with_defaults(rope_type="default")
    if layer_type == "full_attention" and older.fields:
        rope = replace(older, fields=rope.fields | older.fields)
    rope = rope.with_defaults(rope_theta=rope.number("rope_theta", theta))
    # Only the settings of the type say what the context was stretched from.
    config = replace(config, fields=config.fields | {"original_max_position_embeddings": None})
    if not proportional or rope.text("rope_type", "default") != "proportional":
        return _read(config, rope, head_size)
    # The frequencies are those of the whole head, of which only the first pairs turn.
    turning = int(rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1)) * head_size // 2)
    whole = replace(rope, fields=rope.fields | {"rope_type": "default", "partial_rotary_factor": 1})
    plain = _read(config, whole, head_size)
    return replace(plain, frequencies=plain.frequencies * (np.arange(head_size // 2) < turning) / _factor(rope, 1))


def _read(config: Config, rope: Config, head_size: int, *, partial: bool = False, longrope: Sequence[str] = ()) -> Rope:
    if nested := [name for name, value in rope.fields.items() if isinstance(value, dict)]:
        raise rope.not_native(nested[0])
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000.0))
    if theta <= 1:
        raise (rope if rope.has("rope_theta") else config).invalid("rope_theta", "above 1")
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    if share != 1 and not partial:
        raise (rope if rope.has("partial_rotary_factor") else config).not_native("partial_rotary_factor")
    width = int(head_size * share)
    if width % 2 or width > head_size:
        raise config.invalid("partial_rotary_factor" if partial else "head_dim", "such that whole pairs are rotated")
    context = config.count("max_position_embeddings")
    plain = Rope(theta ** (-np.arange(0, width, 2) / width), context)
    original = config.count("original_max_position_embeddings", rope.count("original_max_position_embeddings", context))

    kind_field = "rope_type" if rope.has("rope_type") else "type"
    match rope.text(kind_field, "default"):
        case kind if kind in longrope:
            return _longrope(plain, rope, original)
        case "default":
            return plain
        case "linear":
            factor = _factor(rope)
            return Rope(plain.frequencies / factor, int(context * factor))
        case "dynamic":
            factor = _factor(rope)
            scaling = LengthScaling("PROMPT_LENGTH", context)
            return Rope(plain.frequencies, int(context * factor), length_scaling=scaling, dynamic_factor=factor)
        case "llama3":
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = original * plain.frequencies / (2 * math.pi)
            return _slow_down(plain, _factor(rope), 1 - _ramp(turns, low, high))
        case "yarn":
            return _yarn(plain, rope, theta, original)
        case "longrope" if rope.has("long_factor") and rope.fields["long_factor"] == rope.fields.get("short_factor"):
            # Nothing switches. This is how a GGUF's divisors are written.
            return replace(_longrope(plain, rope, original), length_scaling=None, long_frequencies=None)
        case "longrope" | "proportional":
            raise rope.not_native(kind_field)
    raise rope.invalid(kind_field, f"one of {', '.join(KINDS)}")


def _factor(rope: Config, default: float | None = None) -> float:
    if (factor := rope.number("factor", default)) == 0:
        raise rope.invalid("factor", "above 0")
    return factor


def _ramp(values: Frequencies, start: float, end: float) -> Frequencies:
    return np.clip((values - start) / (end - start or 0.001), 0, 1)


def _slow_down(plain: Rope, factor: float, how_far: Frequencies) -> Rope:
    """Divides each frequency by `factor`, by none of it, or by something between."""
    return replace(plain, frequencies=plain.frequencies * (1 - how_far + how_far / factor))


def _yarn(plain: Rope, rope: Config, theta: float, original: int) -> Rope:
    factor = _factor(rope, plain.context_length / original)

    def pair_that_makes(turns: float) -> float:
        return plain.width / 2 * math.log(original / (turns * 2 * math.pi), theta)

    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    start, end = pair_that_makes(rope.number("beta_fast", 0) or 32), pair_that_makes(rope.number("beta_slow", 0) or 1)
    if rope.flag("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    how_far = _ramp(np.arange(plain.width / 2), max(start, 0), min(end, plain.width - 1))
    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    default = amplitude(above) / amplitude(below) if above and below else amplitude(1)
    return replace(
        _slow_down(plain, factor, how_far),
        amplitude=rope.number("attention_factor", default),
        context_length=max(plain.context_length, int(original * factor)),
    )


def _longrope(plain: Rope, rope: Config, original: int) -> Rope:
    factor = _factor(rope, plain.context_length / original)
    short, long = (np.array(rope.numbers(name, plain.width // 2)) for name in ("short_factor", "long_factor"))
    return Rope(
        plain.frequencies / short,
        plain.context_length,
        amplitude=rope.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original))),
        length_scaling=LengthScaling("SWITCH", original),
        long_frequencies=plain.frequencies / long,
    )
