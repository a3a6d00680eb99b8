"""Undoes what llama.cpp's converter does to tensors.

Each step changes the views of one block, by their names in the file. A step leaves a tensor of the wrong shape as it
is, and the check then names it.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from text_gen.checkpoint.gguf.views import View

Views = dict[str, View]
# Is given the config too.
Step = Callable[[Views, Mapping[str, Any]], None]
_SUFFIXES = (".weight", ".bias")


def separate_qkv(views: Views, config: Mapping[str, Any]) -> None:
    if (output := views.get("attn_output.weight")) and (fused := views.get("attn_qkv.weight")) and output.row_shape:
        # Beside a delta net, each query comes with its gate.
        queries = output.row_shape[0] * (2 if "linear_num_key_heads" in config else 1)
        keys = (len(fused.rows) - queries) // 2
        _cut(views, "attn_qkv", attn_q=queries, attn_k=keys, attn_v=keys)


def fuse_qkv(views: Views, config: Mapping[str, Any]) -> None:
    _join(views, "attn_qkv.weight", "attn_q.weight", "attn_k.weight", "attn_v.weight")


def unpermute_queries_and_keys(views: Views, config: Mapping[str, Any]) -> None:
    """llama.cpp rotates neighbouring rows together, and transformers those half a head apart."""
    for name in ("attn_q", "attn_k"):
        _reorder(views, name, lambda rows: _swapped(rows, config["head_dim"] // 2, 2, 1))


def group_qkv(views: Views, config: Mapping[str, Any]) -> None:
    """Megatron keeps each key and value after the queries that use them."""
    heads = config["num_attention_heads"]
    groups, size = config.get("num_kv_heads", heads), config["hidden_size"] // heads
    _reorder(views, "attn_qkv", lambda rows: _interleaved(rows, groups, heads // groups * size, size, size))


def transpose_layers(views: Views, config: Mapping[str, Any]) -> None:
    for name in {f"{layer}.weight" for layer in ("attn_qkv", "attn_output", "ffn_up", "ffn_down")} & views.keys():
        views[name] = replace(views[name], is_transposed=True)


def subtract_one_from_norms(views: Views, config: Mapping[str, Any]) -> None:
    for name in [name for name in views if name.endswith("norm.weight") and name != "ssm_norm.weight"]:
        views[name] = replace(views[name], change=lambda values: values - 1)


def restore_small_tensors(views: Views, config: Mapping[str, Any]) -> None:
    """Those of convolutions, scans and a shared expert's gate, whose dimensions of size 1 come and go."""
    for name in {"ssm_a", "ssm_d", "ssm_norm.weight"} & views.keys():
        views[name] = replace(View.flat(views[name].sources[0]), change=_log_of_minus if name == "ssm_a" else None)
    for name in {"ssm_conv1d.weight", "shortconv.conv.weight"} & views.keys():
        views[name] = replace(views[name], row_shape=(1, *views[name].row_shape))
    if (gate := views.get("ffn_gate_inp_shexp.weight")) and not gate.row_shape:
        views["ffn_gate_inp_shexp.weight"] = View.of(gate.sources[0]._replace(shape=(1, len(gate.rows))))


def separate_experts(views: Views, config: Mapping[str, Any]) -> None:
    """`ffn_up_exps.weight` becomes `ffn_up_exps.0.weight` and so on."""
    count = next((config[key] for key in ("num_local_experts", "num_experts", "n_routed_experts") if key in config), 0)
    for name in [name for name in views if name.endswith(("_exps.weight", "_exps.bias"))]:
        (stem, _, suffix), view = name.partition("."), views[name]
        parts = ("ffn_gate_exps", "ffn_up_exps") if stem == "ffn_gate_up_exps" else (stem,)
        if count and len(view.rows) % (count * len(parts)) == 0:
            size = len(views.pop(name).rows) // (count * len(parts))
            names = (f"{part}.{expert}.{suffix}" for expert in range(count) for part in parts)
            for index, own in enumerate(names):
                views[own] = View(view.sources, range(index * size, (index + 1) * size), view.row_shape)


def fuse_shared_mlp(views: Views, config: Mapping[str, Any]) -> None:
    """Granite 4 has one whether or not it has experts, and llama.cpp calls it shared only if it does."""
    ending = "_shexp.weight" if config["num_local_experts"] else ".weight"
    _join(views, "ffn_up_shexp.weight", f"ffn_gate{ending}", f"ffn_up{ending}")
    _join(views, "ffn_down_shexp.weight", f"ffn_down{ending}")


def fuse_latent_expansions(views: Views, config: Mapping[str, Any]) -> None:
    """Newer files have the keys' part of `attn_kv_b` transposed, and the values' part beside it."""
    heads, keys, values = config["num_attention_heads"], config["qk_nope_head_dim"], config["v_head_dim"]
    shapes = {"attn_k_b.weight": (config["kv_lora_rank"], keys), "attn_v_b.weight": (values, config["kv_lora_rank"])}
    if all(name in views and views[name].sources[0].shape == (heads, *shape) for name, shape in shapes.items()):
        sources = tuple(views.pop(name).sources[0] for name in shapes)
        rows = np.asarray(_interleaved(heads * (keys + values), heads, keys, values))
        views["attn_kv_b.weight"] = View(sources, rows, (config["kv_lora_rank"],), first_is_transposed=True)


def group_delta_inputs(views: Views, config: Mapping[str, Any]) -> None:
    """Qwen3-Next keeps q, k, v and z together for each key head."""
    groups, key_dim, per_group, value_dim = _delta_sizes(config)
    if _join(views, "ssm_in.weight", "attn_qkv.weight", "attn_gate.weight"):
        sizes = key_dim, key_dim, per_group * value_dim, per_group * value_dim
        _reorder(views, "ssm_in", lambda rows: _interleaved(rows, groups, *sizes))


def group_value_heads(views: Views, config: Mapping[str, Any]) -> None:
    """In Qwen3.5's files, value heads take the key heads in turn. In transformers, neighbours share one."""
    groups, key_dim, per_group, value_dim = _delta_sizes(config)
    keys, heads = 2 * groups * key_dim, groups * per_group
    _cut(views, "attn_qkv_gate", attn_qkv=keys + heads * value_dim, attn_gate=heads * value_dim)
    _cut(views, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
    if per_group == 1:
        return

    def grouped(before: int, size: int) -> Callable[[int], NDArray[np.intp] | None]:
        def order(rows: int) -> NDArray[np.intp] | None:
            own = _swapped(rows - before, per_group, groups, size) if rows == before + heads * size else None
            return None if own is None else np.concatenate([np.arange(before), before + own])

        return order

    orders = dict.fromkeys(("attn_qkv", "ssm_conv1d"), grouped(keys, value_dim)) | {"attn_gate": grouped(0, value_dim)}
    orders |= dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), grouped(0, 1))
    for name, order in orders.items():
        _reorder(views, name, order)
    if (output := views.get("ssm_out.weight")) and output.row_shape:
        columns = grouped(0, value_dim)(output.row_shape[0])
        views["ssm_out.weight"] = replace(output, columns=columns, column_run=value_dim)


def _delta_sizes(config: Mapping[str, Any]) -> tuple[int, int, int, int]:
    groups, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    return groups, config["linear_key_head_dim"], heads // groups, config["linear_value_head_dim"]


def _log_of_minus(values: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.log(-values))


def _swapped(rows: int, outer: int, inner: int, size: int) -> NDArray[np.intp] | None:
    """The order that turns `(any, outer, inner, size)` into `(any, inner, outer, size)`."""
    if not outer * inner or rows % (outer * inner * size):
        return None
    return np.arange(rows).reshape(-1, outer, inner, size).swapaxes(1, 2).reshape(-1)


def _interleaved(rows: int, groups: int, *sizes: int) -> NDArray[np.intp] | None:
    """The order that takes these many rows of each part in turn, where the parts are stored one after another."""
    if rows != groups * sum(sizes):
        return None
    parts = np.split(np.arange(rows), groups * np.cumsum(sizes[:-1]))
    return np.concatenate([part.reshape(groups, -1) for part in parts], axis=1).reshape(-1)


def _reorder(views: Views, stem: str, order_of: Callable[[int], NDArray[np.intp] | None]) -> None:
    for name in {stem + suffix for suffix in ("", *_SUFFIXES)} & views.keys():
        if (order := order_of(len(views[name].rows))) is not None:
            views[name] = views[name].take(order)


def _cut(views: Views, stem: str, **sizes: int) -> None:
    for suffix in _SUFFIXES:
        fits = stem + suffix in views and len(views[stem + suffix].rows) == sum(sizes.values())
        if fits and min(sizes.values()) > 0 and not any(name + suffix in views for name in sizes):
            fused, start = views.pop(stem + suffix), 0
            for name, size in sizes.items():
                views[name + suffix], start = fused.take(range(start, start + size)), start + size


def _join(views: Views, joined: str, *names: str) -> bool:
    """They must be as they are stored."""
    if not all(name in views for name in names) or len({views[name].row_shape for name in names}) > 1:
        return False
    if joined in views and joined not in names:
        return False
    parts = [views.pop(name) for name in names]
    rows = range(sum(len(part.rows) for part in parts))
    views[joined] = View(tuple(part.sources[0] for part in parts), rows, parts[0].row_shape)
    return True
