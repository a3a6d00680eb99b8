"""Compares the stored tensors with those that the config asks for, and names the field that asks."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.files import some
from text_gen.checkpoint.tensors import STORAGE, Tensor
from text_gen.errors import Failure

_LAYER = re.compile(r".*?\.\d+\.")
_EXPERT = re.compile(r".*\.experts\.\d+\.")
# Older releases of transformers stored these, though they follow from the config.
_BUFFERS = re.compile(r"\.(inv_freq|masked_bias|attn\.bias|attention\.bias)$")
_SIZE_FIELD = re.compile(r"size|dim|n_embd|n_inner|n_positions|max_position_embeddings")
_UNQUANTIZED = "Give the model that it was quantized from, in float32, float16 or bfloat16"
_SAME_MODEL = "Correct the config, or check that it and the weights come from the same model"


def refuse_quantized(config: Config) -> None:
    for field in ("quantization_config", "quantization"):
        if settings := config.fields.get(field):
            method = settings.get("quant_method") if isinstance(settings, dict) else settings
            why = f"config.json has `{field}`, and text-gen cannot read quantized weights"
            raise Failure(f"The model is quantized{f' with {method}' if method else ''}", why, _UNQUANTIZED)


def faults(config: Config, needed: Mapping[str, tuple[int, ...]], stored: Mapping[str, Tensor]) -> Iterator[Failure]:
    groups = {match[0] for name in stored for pattern in (_LAYER, _EXPERT) if (match := pattern.match(name))}
    missing, misshapen, mistyped = defaultdict(list), [], []
    for name, shape in needed.items():
        if name not in stored:
            missing[_asking_field(config, name, groups)].append(f"`{name}`")
        elif stored[name].dtype not in STORAGE:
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
        remedy = f"Save the model in one of {', '.join(STORAGE)}; quantized weights cannot be read"
        yield Failure(f"The weights have {_count(mistyped)} of an unsupported type", some(mistyped, 3), remedy)


def unused(needed: Mapping[str, tuple[int, ...]], stored: Mapping[str, Tensor]) -> list[str]:
    """Tensors of layers that nothing reads, which is the sign of a config with too few layers or no biases."""
    return [name for name in stored if name not in needed and _LAYER.match(name) and not _BUFFERS.search(name)]


def _asking_field(config: Config, name: str, stored_groups: set[str]) -> str:
    layer, expert = _LAYER.match(name), _EXPERT.match(name)
    if name.startswith(("lm_head.weight", "embed_out.")):
        return "tie_word_embeddings"
    if layer and layer[0] not in stored_groups:
        candidates = ["num_hidden_layers", "n_layer"]
    elif expert and expert[0] not in stored_groups:
        candidates = ["num_local_experts", "num_experts"]
    elif name.endswith(".bias") and "norm" not in name:
        candidates = ["mlp_bias" if ".mlp." in name else "attention_bias", "enable_bias", "bias"]
    else:
        candidates = []
    return next((field for field in candidates if config.has(field)), "model_type")


def _quote(config: Config, field: str) -> str:
    return f"`{field}` = {str(config.fields.get(field, False)).lower()}"


def _count(names: list[str]) -> str:
    return f"{len(names)} tensor{'s' * (len(names) > 1)}"
