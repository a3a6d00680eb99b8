"""The size of a model's parts, whichever back end will run it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from text_gen import formats, models
from text_gen.backends.mtp_head import uses_head
from text_gen.check import weights
from text_gen.checkpoint.config import Config, NotNative
from text_gen.checkpoint.files import GGUF_FILES, some
from text_gen.checkpoint.tensors import FLOATS, Tensor, weights_mismatch
from text_gen.checkpoint.wrappers import text_config
from text_gen.errors import Failure
from text_gen.formats import gguf
from text_gen.layers import layout
from text_gen.layers.cache import CacheSpec
from text_gen.layers.decoder import Decoder
from text_gen.layers.forms import Floats, Mixed
from text_gen.layers.split import Rank
from text_gen.layers.weights import count_matrices
from text_gen.models.shared_keys import own_classes
from text_gen.options import CheckOptions, Quantize
from text_gen.vision.support import Tower

NATIVE = "native"
_DEQUANTIZED = "no saving from quantization: the weights are widened to floats as they load"


@dataclass(frozen=True)
class Share:
    """What one rank holds. `parameters` leaves out what is quantized."""

    parameters: int
    cache: Sequence[CacheSpec]
    quantized_bytes: int = 0
    needs_float32: bool = False
    # Those of `parameters` that a CPU holds in float32 whatever the type, since they are widened from a quantized form.
    widened_parameters: int = 0
    # Those of `parameters` that a GPU holds in float32 whatever the type, such as routers.
    exact_parameters: int = 0


@dataclass(frozen=True)
class Needs:
    family: str
    route: str
    stored_dtype: str
    context_length: int
    can_exceed_context: bool
    vocab_size: int
    # The most values that a rank holds at once outside its device while it loads.
    staged: int
    # For a number of ranks.
    shares: Callable[[int, Quantize | None], list[Share]]
    faults: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Through transformers, without paged attention.
    keeps_own_cache: bool = False
    # Through transformers: the share of the parameters that a CPU keeps in their stored 16 bits by default.
    narrow_share: float = 0.0
    # What the route cannot do, in words.
    limits: list[str] = field(default_factory=list)
    # The form of the weights, whether the checkpoint or `--quantize` gives it.
    quantization: str | None = None
    can_quantize: bool = False
    # Whether the checkpoint's MTP head drafts. The shares then count it.
    uses_mtp: bool = False
    # The checkpoint is quantized, and the values that say how to read it can be checked only after the download.
    awaits_values: bool = False
    # Through transformers: the checkpoint is quantized, and is widened as it loads.
    is_dequantized: bool = False
    # By rank, for some options and the bytes of a float.
    adapter_bytes: Callable[[CheckOptions, int], list[int]] = lambda options, _: [0] * options.shards
    tower: Tower | None = None

    @property
    def is_native(self) -> bool:
        return self.route == NATIVE


def measure(config: Config, stored: Mapping[str, Tensor] | None, options: CheckOptions) -> Needs:
    """Without the `stored` tensors, the config is taken at its word."""
    ranks, trust_remote_code = options.shards, options.trust_remote_code
    try:
        dense, text = models.describe(config, Rank(), trust_remote_code=trust_remote_code), text_config(config)
        # Some wrappers tie by default, and are published with a head of their own, which the shards will then hold.
        may_differ = text is not config and not config.has("tie_word_embeddings")
        has_head = may_differ and stored and layout.spare_head(dense, layout.arrange(dense, stored).tensors)
        if has_head or (stored and layout.has_quantized_head(dense, stored)):
            dense = models.describe(text := layout.untied(text), Rank())
        needs = _native(text, dense, stored, options)
    except NotNative as reason:
        if config.has(GGUF_FILES):
            why = f"{reason.why}, and only native families read GGUF"
            raise Failure(f"Cannot use {config.path}", why, reason.remedy) from None
        if formats.stored_format(config):
            formats.stored_schemes(config, options.quantize)
        try:
            needs = _through_transformers(config, stored, ranks, trust_remote_code=trust_remote_code)
        except Failure as failure:
            if str(text_config(config).fields.get("model_type")) not in models.FAMILIES:
                raise
            why = f"{failure.why.rstrip('.')}. The model goes to transformers because {reason.why}"
            raise Failure(failure.what, why, failure.remedy) from failure
    if not trust_remote_code and (skipped := own_classes(config)):
        needs.notes.append(
            f"Skipping the model's own code ({some(skipped)}, from `auto_map` in config.json) and serving it as a "
            f"standard `{needs.family}`. To run that code, read it and pass --trust-remote-code"
        )
    return needs


def _native(config: Config, dense: Decoder, stored: Mapping[str, Tensor] | None, options: CheckOptions) -> Needs:
    arranged = None if stored is None else layout.arrange(dense, stored)

    notes = [*(arranged.notes if arranged else ()), *formats.rounding_notes(config, options.quantize)]
    uses_mtp = arranged is not None and uses_head(config, arranged.tensors, options, notes.append)

    @cache
    def parts(ranks: int, quantize: Quantize | None, mtp: bool) -> list[Decoder]:
        whole, tensors = dense, arranged.tensors if arranged else None
        if mtp and tensors:
            whole = models.describe(config, Rank(), mtp=True)
            tensors = layout.arrange(whole, tensors).tensors
        chosen = formats.choose_weights(config, whole, tensors, quantize)
        if ranks == 1 and not chosen:
            return [whole]
        return [models.describe(config, Rank(index, ranks), chosen, mtp=mtp) for index in range(ranks)]

    @cache
    def shares(ranks: int, quantize: Quantize | None) -> list[Share]:
        return [_share(part) for part in parts(ranks, quantize, uses_mtp)]

    [whole], faults = parts(1, options.quantize, False), []
    if arranged:
        allowed = whole.tensors() | layout.spare_head(dense, arranged.tensors)
        faults = list(weights.faults(config, allowed, whole.dtypes(), arranged.tensors))
        faults = faults or formats.check_values(whole, arranged.tensors)
    stored_dtype = _stored_dtype(config, arranged.tensors if arranged else None)
    return Needs(
        config.text("model_type"),
        NATIVE,
        gguf.stored_dtype(config, stored_dtype) if options.on_gpu else stored_dtype,
        whole.context_length,
        whole.can_exceed_context,
        whole.vocabulary.size,
        max(matrix.size for matrix in count_matrices(whole)) // options.shards,
        shares,
        faults,
        notes,
        quantization=whole.quantization,
        can_quantize=not formats.stored_format(config),
        uses_mtp=uses_mtp,
        awaits_values=_awaits_values(config, stored),
    )


def _awaits_values(config: Config, stored: Mapping[str, Tensor] | None) -> bool:
    return any(tensor.source is None for tensor in (stored or {}).values()) and bool(formats.stored_format(config))


def _share(part: Decoder) -> Share:
    matrices = count_matrices(part).items()
    held = ((own, copies) for one, copies in matrices for own in (one.parts if isinstance(one.form, Mixed) else [one]))
    floats = [(matrix, copies) for matrix, copies in held if isinstance(matrix.form, Floats)]
    return Share(
        sum(copies * matrix.size for matrix, copies in floats),
        part.cache_specs(),
        sum(copies * matrix.nbytes(float_bytes=0) for matrix, copies in matrices),
        part.needs_float32,
        sum(copies * matrix.size for matrix, copies in floats if matrix.form != matrix.stored_form),
        sum(copies * matrix.size for matrix, copies in floats if matrix.exact),
    )


def _through_transformers(
    config: Config, stored: Mapping[str, Tensor] | None, ranks: int, *, trust_remote_code: bool
) -> Needs:
    from text_gen.backends.fallback.source import Source
    from text_gen.backends.fallback.survey import Survey, survey

    source = Source.find(config.path.parent, trust_remote_code=trust_remote_code)
    stored_dtype, awaits_values = _stored_dtype(config, stored), _awaits_values(config, stored)
    stored = None if stored is None or awaits_values else source.as_floats(stored)

    @cache
    def surveyed(ranks: int) -> Survey:
        return survey(source, stored or {}, ranks)

    def shares(ranks: int, _: Quantize | None) -> list[Share]:
        facts = surveyed(ranks)
        return list(map(Share, facts.parameters_by_rank, facts.cache_by_rank))

    facts, faults = surveyed(ranks), []
    if stored is not None and facts.faults:
        faults = [weights_mismatch(facts.faults)]
        if prefix := layout.wrapper_prefix(stored):
            why = "transformers, which runs this model, does not know them by those names"
            remedy = "Unwrap the model from torch.compile or DistributedDataParallel, and save it again"
            faults = [Failure(f"Every tensor's name starts with `{prefix}`", why, remedy)]
    elif stored is not None:
        text = replace(config, fields=config.fields | config.within("text_config").fields)
        # AutoGPTQ gave every layer a bias.
        biases = (name for name in facts.unread if source.schemes and name.endswith(".bias") and name in stored)
        zeros = {name for name in biases if not stored[name].read().any()}
        faults = list(weights.surplus(text, facts.read, [name for name in facts.unread if name not in zeros]))
    attention = f"its own cache, because {facts.why_not_paged}" if facts.why_not_paged else "paged attention"
    return Needs(
        config.text("model_type", "custom"),
        f"transformers with {attention}",
        stored_dtype,
        facts.context_length,
        facts.can_exceed_context,
        facts.vocab_size,
        facts.parameters,
        shares,
        faults,
        keeps_own_cache=facts.why_not_paged is not None,
        narrow_share=facts.narrow_parameters / facts.parameters,
        limits=[_DEQUANTIZED] * bool(source.schemes) + facts.limits(),
        awaits_values=awaits_values,
        is_dequantized=bool(source.schemes),
    )


def _stored_dtype(config: Config, stored: Mapping[str, Tensor] | None) -> str:
    """The type of most of the values, scales aside."""
    values: Counter[str] = Counter()
    for name, tensor in (stored or {}).items():
        if tensor.dtype in FLOATS and not name.endswith(("_scale", "_scale_inv", ".absmax")):
            values[tensor.dtype] += math.prod(tensor.shape)
    declared = str(config.fields.get("dtype") or config.fields.get("torch_dtype"))
    return values.most_common(1)[0][0] if values else declared if declared in FLOATS else "float32"
