"""Splits a transformers model among ranks by its own tensor-parallel plan, unevenly where it must.

A module is split when the plan makes it column-wise layers that feed one row-wise layer, and it holds nothing else
that depends on their width. Every rank keeps all of any other module.
"""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from text_gen.backends.fallback.traits import text_config
from text_gen.backends.torch.collectives import Collectives
from text_gen.layers.split import Rank


@dataclass(frozen=True)
class Cut:
    """One rank's share of one module."""

    module: nn.Module
    outputs: dict[str, range]
    summed: str
    inputs: range
    # For attention: how many of this rank's queries share a key.
    group: int | None = None
    # And the KV heads of this rank, and of the whole layer.
    num_kv_heads: int | None = None
    total_kv_heads: int | None = None


def plan_cuts(model: Any, rank: Rank) -> list[Cut]:
    plan: dict[str, str] = (getattr(model, "tp_plan", None) or {}) if rank.count > 1 else {}
    cuts = []
    for path, module in model.named_modules():
        styles = {
            name: next((style for pattern, style in plan.items() if fnmatchcase(f"{path}.{name}", pattern)), None)
            for name, child in module.named_children()
            if type(child) is nn.Linear
        }
        spread = [name for name, style in styles.items() if style == "colwise"]
        summed = [name for name, style in styles.items() if style == "rowwise"]
        if spread and len(summed) == 1 and len(spread) + 1 == len(styles):
            others = [value for name, value in module.named_parameters() if name.split(".")[0] not in styles]
            cut = _cut(module, spread, summed[0], others, getattr(text_config(model), "num_attention_heads", 0), rank)
            cuts += [cut] if cut else []
    return cuts


def _cut(
    module: Any, spread: list[str], summed: str, others: list[nn.Parameter], queries: int, rank: Rank
) -> Cut | None:
    widths, inner = {name: getattr(module, name).out_features for name in spread}, getattr(module, summed).in_features
    if not hasattr(module, "head_dim"):
        is_plain = not others and set(widths.values()) == {inner} and inner >= rank.count
        return Cut(module, dict.fromkeys(spread, rank.share(inner)), summed, rank.share(inner)) if is_plain else None
    size, kv_width = module.head_dim, widths.get("k_proj", 0)
    is_plain = widths == {"q_proj": inner, "k_proj": kv_width, "v_proj": kv_width} and inner == queries * size
    # Norms over one head are the same for every head. Every rank needs a head, or its layers would be empty.
    if not is_plain or any(value.shape != (size,) for value in others) or queries < rank.count:
        return None
    own_queries, own_keys = rank.heads(queries, kv_width // size)
    query_rows, key_rows = (range(own.start * size, own.stop * size) for own in (own_queries, own_keys))
    outputs = {"q_proj": query_rows, "k_proj": key_rows, "v_proj": key_rows}
    return Cut(module, outputs, summed, query_rows, len(own_queries) // len(own_keys), len(own_keys), kv_width // size)


def apply_cuts(cuts: list[Cut], rank: Rank) -> None:
    """Afterwards each module yields this rank's term of its output, until `sum_over_ranks`."""
    for cut in cuts:
        for name, rows in cut.outputs.items():
            linear = getattr(cut.module, name)
            linear.weight, linear.out_features = _own(linear.weight[rows.start : rows.stop]), len(rows)
            linear.bias = None if linear.bias is None else _own(linear.bias[rows.start : rows.stop])
        linear = getattr(cut.module, cut.summed)
        linear.weight, linear.in_features = _own(linear.weight[:, cut.inputs.start : cut.inputs.stop]), len(cut.inputs)
        linear.bias = linear.bias if rank.index == 0 else None
        if cut.group:
            setattr(cut.module, "num_key_value_groups", cut.group)  # noqa: B010


def sum_over_ranks(cuts: list[Cut], collectives: Collectives) -> None:
    for cut in cuts:
        getattr(cut.module, cut.summed).register_forward_hook(lambda _, __, term: collectives.all_reduce(term))


def _own(part: torch.Tensor) -> nn.Parameter:
    """A copy, since a view would keep the whole tensor alive."""
    return nn.Parameter(part.clone(memory_format=torch.contiguous_format), requires_grad=False)
