"""What can be known of a transformers model without its weights."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from text_gen.backends.fallback import splitting, traits
from text_gen.backends.fallback.paged import Unfit, find_layers
from text_gen.backends.fallback.source import Source, tensor_faults
from text_gen.backends.fallback.widening import Storage
from text_gen.checkpoint.tensors import Tensor
from text_gen.layers.cache import AttentionSpec, KvSpec
from text_gen.layers.ops import Heads
from text_gen.layers.split import Rank


@dataclass(frozen=True)
class Survey:
    # None if paged attention will be tried.
    why_not_paged: str | None
    # Every shard loads all of them, and then drops those of the others.
    parameters: int
    # Those that can stay in the 16-bit type that they are stored in.
    narrow_parameters: int
    parameters_by_rank: tuple[int, ...]
    cache_by_rank: tuple[list[AttentionSpec], ...]
    context_length: int
    can_exceed_context: bool
    vocab_size: int
    # Tensors that are missing or misshapen, in words.
    faults: list[str]
    # The tensors that the model has, and the stored ones that it neither has nor lists as safe to ignore.
    read: list[str]
    unread: list[str]
    # Whether the route is known. If not, only the loaded model can show that its attention can be paged.
    is_traced: bool

    def limits(self) -> list[str]:
        """What this route cannot do that a native family can."""
        limits = ["no --quantize, and no CUDA graphs"]
        if self.why_not_paged:
            limits += [
                "no batching: requests are computed one after another",
                "no prefix cache, and no speculation",
                "a prompt is computed whole, unless a probe of the loaded model shows that it takes chunks",
                "each step computes the whole sequence again, if that probe shows that its cache cannot be used",
            ]
        else:
            limits.append("results are not the same to the bit from batch to batch")
        if not self.is_traced:
            limits.append("it keeps its own cache instead, if a probe of the loaded model rules paged attention out")
        if len(self.parameters_by_rank) > 1 and min(self.parameters_by_rank) == self.parameters:
            limits.append("no splitting: every shard holds and runs the whole model")
        return limits


def survey(source: Source, stored: Mapping[str, Tensor], ranks: int) -> Survey:
    """Loads tensors of the stored names and shapes that take no memory, so transformers' own renaming applies."""
    empty = {name: torch.empty(one.shape, device="meta") for name, one in stored.items()}
    storage = Storage.of(stored) if stored else None if source.schemes else Storage.declared(source.config)
    bare = source.bare()
    with source.explained("transformers cannot build the model"):
        # The class may be that of the text model alone, and then has only its part of the config.
        options = source.options() | {"config": bare.config, "dtype": torch.float32}
        with source.narrowing(storage):
            whole, report = type(bare).from_pretrained(None, state_dict=empty, device_map="meta", **options)
        model = traits.text_part(whole)
        parameters = sum(one.numel() for one in model.parameters())
        narrow = sum(one.numel() for one in model.parameters() if one.itemsize == 2)
        vocab_size, (reason, layers) = len(model.get_input_embeddings().weight), _trace(model)
    cuts_by_rank = [[] if reason else splitting.plan_cuts(model, Rank(index, ranks)) for index in range(ranks)]

    def kept(cuts: list[splitting.Cut]) -> int:
        dropped = 0
        for cut in cuts:
            spread, summed = [getattr(cut.module, name) for name in cut.outputs], getattr(cut.module, cut.summed)
            rows = sum(linear.out_features for linear in spread) - sum(map(len, cut.outputs.values()))
            dropped += rows * spread[0].in_features
            dropped += (summed.in_features - len(cut.inputs)) * summed.out_features
        return int(parameters - dropped)

    def cache(cuts: list[splitting.Cut]) -> list[AttentionSpec]:
        specs = [heads.cache for heads in layers.values()] or traits.kv_specs(model, paged=reason is None)
        by_module = {cut.module: cut.num_kv_heads for cut in cuts if cut.num_kv_heads}
        counts = [by_module.get(module) for module in layers] or [next(iter(by_module.values()), None)] * len(specs)
        return [
            replace(spec, num_kv_heads=own, total_kv_heads=spec.num_kv_heads)
            if own and isinstance(spec, KvSpec)
            else spec
            for spec, own in zip(specs, counts, strict=True)
        ]

    # A buffer that is not loaded is computed from the config.
    buffers = {name for name, _ in whole.named_buffers(remove_duplicate=False)}
    unread = [name for name in report["unexpected_keys"] if not source.is_outside(name, stored)]
    return Survey(
        reason,
        parameters,
        narrow,
        tuple(map(kept, cuts_by_rank)),
        tuple(map(cache, cuts_by_rank)),
        *traits.context_length(model),
        vocab_size,
        tensor_faults(report),
        list(whole.state_dict()),
        sorted(name for name in unread if not {name, f"{whole.base_model_prefix}.{name}"} & buffers),
        bool(reason or layers),
    )


def _trace(model: Any) -> tuple[str | None, dict[torch.nn.Module, Heads]]:
    """Why the attention cannot be paged, or else its layers, as far as a forward pass without values shows them."""
    if reason := traits.why_not_paged(model):
        return reason, {}
    # The usual ways through experts look at the values. Not every class has this one.
    with suppress(ValueError):
        model.set_experts_implementation("batched_mm")
    try:
        return None, find_layers(model.float())
    except Unfit as unfit:
        return str(unfit), {}
    except Exception:
        # The model's own code looks at values too.
        return None, {}
