"""What the back ends have in common in running a draft model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from text_gen.backends.loading import Loader
from text_gen.layers.cache import CacheLayout, CacheSpec, KvSpec
from text_gen.layers.decoder import Decoder

# The logit of an id that only the model has. Vocabularies are often padded to different sizes.
UNLIKELY = -1e4


class DraftModel(NamedTuple):
    decoder: Decoder
    loader: Loader


def without_window(spec: CacheSpec) -> CacheSpec:
    """A draft model keeps every position, since it catches up late, when the blocks behind a window would be gone."""
    return replace(spec, window=None) if isinstance(spec, KvSpec) and spec.window else spec


def joint_layout(
    layout_of: Callable[[list[CacheSpec]], CacheLayout], model: Sequence[CacheSpec], draft: Sequence[CacheSpec]
) -> CacheLayout:
    """The draft model's layers are more layers of the same cache, so they are shared and freed with the others."""
    kept = {spec: without_window(spec) for spec in draft}
    layout = layout_of([*model, *kept.values()])
    return replace(layout, placements=layout.placements | {spec: layout.placements[kept[spec]] for spec in kept})
