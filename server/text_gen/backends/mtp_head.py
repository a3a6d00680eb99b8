"""Decides whether a checkpoint's own MTP head drafts. The check and the shards both go by this."""

from collections.abc import Callable, Mapping

from text_gen import formats, models
from text_gen.backends.loading import check_tensors
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import Tensor
from text_gen.errors import Failure
from text_gen.layers import layout
from text_gen.layers.split import Rank
from text_gen.models.mtp import stored_names
from text_gen.options import ModelOptions


def uses_head(
    config: Config, tensors: Mapping[str, Tensor], options: ModelOptions, warn: Callable[[str], None] = lambda _: None
) -> bool:
    """`config` and `tensors` are the text model's. The model does not need its head, so a faulty one is left out."""
    names = stored_names(config)
    if not (options.wants_mtp and names and any(name.startswith(f"{names.block}.") for name in tensors)):
        return False
    try:
        dense = models.describe(config, Rank(), mtp=True)
        arranged = layout.arrange(dense, tensors).tensors
        weights = formats.choose_weights(config, dense, arranged, options.quantize)
        check_tensors(model := models.describe(config, Rank(0, options.shards), weights, mtp=True), arranged)
        if faults := formats.check_values(model.mtp, arranged):
            raise faults[0]
    except Failure as failure:
        warn(f"Drafting without the checkpoint's MTP head, since {failure.why}")
        return False
    return True
