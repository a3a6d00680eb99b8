"""What the names of an adapter's tensors say: which module each belongs to, and as what."""

import re
from collections import defaultdict
from typing import Literal, NamedTuple

from text_gen.adapters.config import MERGE
from text_gen.adapters.stored import Array, StoredAdapter
from text_gen.checkpoint.files import some
from text_gen.errors import Failure

# "weight" and "bias" are loaded into the model's own parameters, which may be tied. A "copy" is the module's alone.
Role = Literal["a", "b", "embedding_a", "embedding_b", "lora_bias", "magnitude", "tokens", "weight", "bias", "copy"]

_ROLES: dict[str, Role] = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "lora_bias",
    "lora_embedding_A": "embedding_a",
    "lora_embedding_B": "embedding_b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "token_adapter.trainable_tokens_delta": "tokens",
    "token_adapter.base_layer.weight": "weight",
    "base_layer.weight": "weight",
    "original_module.weight": "weight",
    "modules_to_save.weight": "copy",
    "modules_to_save.default.weight": "copy",
    "weight": "weight",
    "base_layer.bias": "bias",
    "modules_to_save.bias": "bias",
    "bias": "bias",
}
_WRAPPERS = r"(?:(?:base_model\.model|_orig_mod|module)\.)*"
_KEY = re.compile(rf"{_WRAPPERS}(?P<module>.+?)\.(?P<end>{'|'.join(map(re.escape, _ROLES))})")
# VeLoRA's and MonteCLoRA's state, which only training reads, and the bias that a module's copy has replaced.
_UNUSED = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b|\.original_module\.bias$")
_OF_PEFT = re.compile(r"(^|\.)(lora_\w+|modules_to_save|token_adapter)(\.|$)")
_NESTING = ".base_layer"


class Module(NamedTuple):
    """What is saved for one module."""

    # As transformers called it in memory.
    name: str
    # peft wraps a module once for each of its parameters in `target_parameters`. The outermost wrapper is 0.
    depth: int
    tensors: dict[Role, Array]


def by_module(adapter: StoredAdapter) -> list[Module]:
    modules: dict[str, dict[Role, Array]] = defaultdict(dict)
    unknown = []
    for key, values in adapter.tensors.items():
        if _UNUSED.search(key):
            continue
        if (parts := _KEY.fullmatch(key)) is None or _OF_PEFT.search(parts["module"]):
            unknown.append(f"`{key}`")
            continue
        is_copy = parts["end"] == "weight" and adapter.config.copies(parts["module"])
        modules[parts["module"]]["copy" if is_copy else _ROLES[parts["end"]]] = values
    if unknown:
        why = f"it has {some(unknown, 2)}, which text-gen does not know how to apply"
        raise Failure(f"Cannot serve the adapter in {adapter.folder}", why, MERGE)
    return [Module(name.replace(_NESTING, ""), name.count(_NESTING), tensors) for name, tensors in modules.items()]
