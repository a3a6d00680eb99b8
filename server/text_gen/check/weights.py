"""Compares the stored tensors with those that the config asks for, and names the field that asks."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from text_gen.check import gguf
from text_gen.check.unused import unaccounted
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.files import GGUF_FILES, some
from text_gen.checkpoint.tensors import FLOATS, Tensor
from text_gen.errors import Failure

_LAYER = re.compile(r".*?\.\d+\.")
_EXPERT = re.compile(r".*\.experts\.\d+\.")
_HEAD_NORM = re.compile(r"\.[qk]_(layer)?norm\.")
_SIZE_FIELD = re.compile(r"size|dim|n_embd|n_inner|n_positions|max_position_embeddings")
_SAME_MODEL = "Correct the config, or check that it and the weights come from the same model"


def faults(
    config: Config,
    needed: Mapping[str, tuple[int, ...]],
    dtypes: Mapping[str, tuple[str, ...]],
    stored: Mapping[str, Tensor],
) -> Iterator[Failure]:
    """A tensor that is not in `dtypes` may be of any float type."""
    if config.has(GGUF_FILES):
        yield from gguf.tensor_faults(config, needed, dtypes, stored)
        return
    groups = _groups(stored)
    missing, misshapen, mistyped = defaultdict(list), [], []
    for name, shape in needed.items():
        if name not in stored:
            missing[_asking_field(config, name, groups)].append(f"`{name}`")
        elif stored[name].dtype not in dtypes.get(name, FLOATS):
            mistyped.append(f"`{name}` is {stored[name].dtype}")
        elif stored[name].shape != shape:
            misshapen.append(name)

    if len(needed) == sum(map(len, missing.values())):
        why = f"{_quote(config, 'model_type')} asks for names like `{next(iter(needed))}`, but they are like "
        why += some([f"`{name}`" for name in stored], 2) or "nothing: there are none"
        yield Failure("None of the tensors has the name it should", why, "Save the model with save_pretrained")
        return
    for field, names in missing.items():
        why = f"{_quote(config, field)} in config.json asks for {some(names, 3)}"
        yield Failure(f"The weights lack {_count(names)}", why, _SAME_MODEL)
    if misshapen:
        name = misshapen[0]
        why = f"`{name}` is {list(stored[name].shape)}, but config.json makes it {list(needed[name])}"
        sizes = [size for size in needed[name] if size not in stored[name].shape]
        fields = [field for field, value in config.fields.items() if _SIZE_FIELD.search(field) and value in sizes]
        why += f" with {' and '.join(_quote(config, field) for field in fields)}" if fields else ""
        why += f"; likewise {some([f'`{name}`' for name in misshapen[1:]], 2)}" if misshapen[1:] else ""
        yield Failure(f"The weights have {_count(misshapen)} of the wrong shape", why, _SAME_MODEL)
    if mistyped:
        remedy = f"Save the model in one of {', '.join(FLOATS)}, or in a quantized format from docs/quantization.md"
        yield Failure(f"The weights have {_count(mistyped)} of an unsupported type", some(mistyped, 3), remedy)
    yield from surplus(config, needed, [name for name in stored if name not in needed])


def surplus(config: Config, needed: Collection[str], unread: Collection[str]) -> Iterator[Failure]:
    """A model that leaves out some of what it was trained with still answers, but wrongly."""
    groups, by_field = _groups(needed), defaultdict(list)
    for name in unaccounted(config, unread):
        candidates = _deciding_fields(name, groups)
        if candidates and candidates[0].endswith("_bias") and not any(map(config.has, candidates)):
            field = candidates[0]
        else:
            # A flag that is already on is not what keeps a tensor out.
            off = (field for field in candidates if config.has(field) and config.fields[field] is not True)
            field = next(off, "model_type")
        by_field[field].append(f"`{name}`")
    for field, names in by_field.items():
        why = f"{_quote(config, field)} in config.json leaves no place for {some(names, 3)}"
        remedy = f"{_SAME_MODEL}. If the model is meant to run without them, save it again with save_pretrained"
        yield Failure(f"The weights have {_count(names)} that the model would not use", why, remedy)


def _asking_field(config: Config, name: str, stored_groups: set[str]) -> str:
    candidates = _deciding_fields(name, stored_groups)
    return next((field for field in candidates if config.has(field) or field == "tie_word_embeddings"), "model_type")


def _groups(names: Iterable[str]) -> set[str]:
    """The layers and the experts that these tensors belong to."""
    return {match[0] for name in names for pattern in (_LAYER, _EXPERT) if (match := pattern.match(name))}


def _deciding_fields(name: str, shared_groups: set[str]) -> list[str]:
    """The fields that may decide whether there is such a tensor. Config and weights agree on the `shared_groups`."""
    layer, expert = _LAYER.match(name), _EXPERT.match(name)
    if name.startswith(("lm_head.weight", "embed_out.weight")):
        return ["tie_word_embeddings"]
    if not layer:
        return []
    if layer[0] not in shared_groups:
        decoder = ["num_decoder_layers", "decoder_layers"] if "decoder." in layer[0] else []
        return [*decoder, "num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers"]
    if expert and expert[0] not in shared_groups:
        return ["num_local_experts", "num_experts", "n_routed_experts"]
    if _HEAD_NORM.search(name):
        return ["qk_layernorm", "use_qk_norm"]
    if name.endswith(".bias") and "norm" not in name:
        return ["mlp_bias" if ".mlp." in name else "attention_bias", "enable_bias", "use_bias", "bias"]
    return []


def _quote(config: Config, field: str) -> str:
    return f"`{field}` = {str(config.fields.get(field, False)).lower()}"


def _count(names: list[str]) -> str:
    return f"{len(names)} tensor{'s' * (len(names) > 1)}"
