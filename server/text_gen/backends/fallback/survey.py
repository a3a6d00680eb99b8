"""What can be known of a transformers model without its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from text_gen.backends.fallback import splitting, traits
from text_gen.backends.fallback.source import Source, tensor_faults
from text_gen.layers.cache import KvSpec
from text_gen.layers.split import Rank


@dataclass(frozen=True)
class Survey:
    # None if paged attention will be tried.
    why_not_paged: str | None
    # Every shard loads all of them, and then drops those of the others.
    parameters: int
    parameters_by_rank: tuple[int, ...]
    cache_by_rank: tuple[list[KvSpec], ...]
    context_length: int
    can_exceed_context: bool
    vocab_size: int
    # Tensors that are missing or misshapen, in words.
    faults: list[str]
    # The tensors that the model has, and the stored ones that it neither has nor lists as safe to ignore.
    read: list[str]
    unread: list[str]


def survey(source: Source, shapes: Mapping[str, tuple[int, ...]], ranks: int) -> Survey:
    """Loads tensors of the stored names and shapes that take no memory, so transformers' own renaming applies."""
    empty = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    with source.explained("transformers cannot build the model"):
        with torch.device("meta"):
            model_class = type(source.auto_class.from_config(source.config, trust_remote_code=source.trust_remote_code))
        model, report = model_class.from_pretrained(None, state_dict=empty, device_map="meta", **source.options())
    reason, parameters = traits.why_not_paged(model), sum(parameter.numel() for parameter in model.parameters())

    cuts_by_rank = [[] if reason else splitting.plan_cuts(model, Rank(index, ranks)) for index in range(ranks)]

    def kept(cuts: list[splitting.Cut]) -> int:
        dropped = 0
        for cut in cuts:
            spread, summed = [getattr(cut.module, name) for name in cut.outputs], getattr(cut.module, cut.summed)
            rows = sum(linear.out_features for linear in spread) - sum(map(len, cut.outputs.values()))
            dropped += rows * spread[0].in_features
            dropped += (summed.in_features - len(cut.inputs)) * summed.out_features
        return int(parameters - dropped)

    def cache(cuts: list[splitting.Cut]) -> list[KvSpec]:
        specs = traits.kv_specs(model, paged=reason is None)
        own = next((cut.num_kv_heads for cut in cuts if cut.num_kv_heads), None)
        return [replace(spec, num_kv_heads=own, total_kv_heads=spec.num_kv_heads) if own else spec for spec in specs]

    # A buffer that is not loaded is computed from the config.
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    return Survey(
        reason,
        parameters,
        tuple(map(kept, cuts_by_rank)),
        tuple(map(cache, cuts_by_rank)),
        *traits.context_length(model),
        len(model.get_input_embeddings().weight),
        tensor_faults(report),
        list(model.state_dict()),
        sorted(name for name in report["unexpected_keys"] if not {name, f"{model.base_model_prefix}.{name}"} & buffers),
    )
