"""Matches the tensors that a checkpoint has to those that a native family asks for. Check and loader share this."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import Tensor
from text_gen.layers.decoder import Decoder
from text_gen.layers.stacked_experts import unstack

# What torch.compile and DistributedDataParallel put before every name.
_WRAPPERS = ("_orig_mod.", "module.")
_HEADS = ("lm_head.weight", "embed_out.weight")
_HEAD_SCALES = tuple(f"lm_head.{end}" for end in ("scales", "weight_scale", "weight_scale_inv", "weight.absmax", "SCB"))
# Where a model that also takes images or sound keeps its text model. A plain `model.` is also transformers' name for
# what Nemotron publishes as `backbone.`.
_TEXT_MODEL = re.compile(r"(\w+\.)*(language_model|text_model|llm)\.(\w+\.)?|(model\.){1,2}")


@dataclass(frozen=True)
class Layout:
    # Under the family's names.
    tensors: dict[str, Tensor]
    # What was adjusted, in words.
    notes: list[str]


def wrapper_prefix(tensors: Mapping[str, Tensor]) -> str:
    prefix = ""
    while tensors:
        wrapper = next((word for word in _WRAPPERS if all(name.startswith(prefix + word) for name in tensors)), None)
        if wrapper is None:
            break
        prefix += wrapper
    return prefix


def arrange(model: Decoder, stored: Mapping[str, Tensor]) -> Layout:
    """Reads no values."""
    wrapper, embedding = wrapper_prefix(stored), _embedding_name(model)
    notes = [f"Dropping the prefix `{wrapper}` from the tensors' names"] if wrapper else []
    tensors = {name.removeprefix(wrapper): tensor for name, tensor in stored.items()}
    base = embedding.partition(".")[0] + "."
    tensors = _text_model(tensors, base, embedding.removeprefix(base).removesuffix("weight"))
    # A model saved without its output head lacks the first part of every name.
    if not any(name.startswith(base) for name in tensors) and embedding.removeprefix(base) in tensors:
        notes.append(f"Adding the prefix `{base}` to the tensors' names")
        tensors = {name if name in _HEADS else base + name: tensor for name, tensor in tensors.items()}
    # In memory, transformers has `model.` for Nemotron-H's `backbone.`, and it can save a model that way.
    elif embedding not in tensors and "model." + embedding.removeprefix(base) in tensors:
        tensors = {re.sub(r"^model\.", base, name): tensor for name, tensor in tensors.items()}
    if _is_tied(model) and embedding not in tensors and (head := _stored_head(tensors)):
        tensors[embedding] = head
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(model.ignored)}
    return Layout(unstack(model, tensors), notes)


def untied_if_needed(config: Config, model: Decoder, tensors: Mapping[str, Tensor]) -> Config | None:
    """As in transformers, a stored head that differs from the embedding overrules the config. Reads both."""
    if has_quantized_head(model, tensors):
        return untied(config)
    head, embedding = _stored_head(tensors), tensors.get(_embedding_name(model))
    if not _is_tied(model) or head is None or embedding is None or _same_values(head, embedding):
        return None
    return untied(config)


def has_quantized_head(model: Decoder, tensors: Mapping[str, Tensor]) -> bool:
    """Whether a model that ties its head has one stored that cannot be the embedding, since it has scales."""
    return _is_tied(model) and any(name.endswith(_HEAD_SCALES) for name in tensors)


def untied(config: Config) -> Config:
    # The second is LFM2's spelling, which overrules the first.
    return replace(config, fields=config.fields | {"tie_word_embeddings": False, "tie_embedding": False})


def spare_head(model: Decoder, tensors: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    """The name of a head that is stored although the model ties it, and the shape that it must have."""
    names = [name for name in _HEADS if name in tensors and _is_tied(model)]
    return dict.fromkeys(names[:1], model.tensors()[_embedding_name(model)]) if names else {}


def _text_model(tensors: dict[str, Tensor], base: str, embedding: str) -> dict[str, Tensor]:
    """Only the tensors of a wrapper's text model, named as they would be without the wrapper."""
    prefixes = {name.partition(embedding)[0] for name in tensors if embedding in name}
    prefix = min(filter(_TEXT_MODEL.fullmatch, prefixes), key=len, default=None)
    if prefix is None or base in prefixes:
        return tensors
    # The output head and the layers for multi-token prediction lie beside the text model, or further out.
    outside = ["".join(f"{part}." for part in prefix.split(".")[:depth]) for depth in range(prefix.count(".") + 1)]
    renames = {outer + name: name for outer in outside for name in ("lm_head.", "mtp.")}
    # transformers saves the layers of Kimi and Qianfan-OCR under the names of their vision towers' layers.
    renames |= dict.fromkeys((f"{prefix}blocks.", f"{prefix}encoder.layers."), f"{base}layers.") | {prefix: base}
    starts = re.compile("|".join(map(re.escape, renames)))
    return {renames[at[0]] + name[at.end() :]: tensor for name, tensor in tensors.items() if (at := starts.match(name))}


def _embedding_name(model: Decoder) -> str:
    return f"{model.vocabulary.embedding.pieces[0].linear.name}.weight"


def _is_tied(model: Decoder) -> bool:
    return model.vocabulary.embedding.pieces[0].linear.name == model.vocabulary.head.pieces[0].linear.name


def _stored_head(tensors: Mapping[str, Tensor]) -> Tensor | None:
    return next((tensors[name] for name in _HEADS if name in tensors), None)


def _same_values(one: Tensor, other: Tensor) -> bool:
    if one == other or one.shape != other.shape:
        return one == other
    rows, columns = map(range, one.shape)
    stretches = (rows[start : start + 256] for start in rows[::256])
    return all(
        one.read(part, columns).astype("float32").tobytes() == other.read(part, columns).astype("float32").tobytes()
        for part in stretches
    )
