"""Random adapters, each with the model that it stands for. A host need not have peft, so they are merged here."""

import copy
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import save_file

from text_gen.layers.lora import Adapter, LoraLayer


class Tuned(NamedTuple):
    adapter: Adapter
    merged: Any


def random_adapter(model: Any, rank: int, *, dora: bool = False) -> Tuned:
    """For every linear layer and the embedding, which must not be tied. The rank is its seed too."""
    merged, random = copy.deepcopy(model), np.random.default_rng(rank)
    linears: dict[str, LoraLayer] = {}
    embeddings: dict[str, LoraLayer] = {}
    for name, module in merged.named_modules():
        is_table = isinstance(module, torch.nn.Embedding)
        if not (is_table or isinstance(module, torch.nn.Linear)):
            continue
        outputs, inputs = module.weight.shape
        layer = random_layer(random, outputs, inputs, rank)
        module.weight += torch.from_numpy(layer.b @ layer.a)
        # A slot has no room for DoRA on the keys of latent attention.
        if dora and not name.endswith("kv_b_proj"):
            lengths = module.weight.norm(dim=int(not is_table), keepdim=True)
            scales = torch.from_numpy(random.uniform(0.7, 1.3, lengths.shape).astype(np.float32))
            module.weight *= scales
            layer = LoraLayer(layer.a, layer.b, (lengths * scales).flatten().numpy())
        (embeddings if is_table else linears)[name] = layer
    return Tuned(Adapter(linears, embeddings), merged)


def random_layer(random: np.random.Generator, outputs: int, inputs: int, rank: int) -> LoraLayer:
    """It changes a product by about a third."""

    def values(rows: int, columns: int) -> NDArray[np.float32]:
        return random.standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)

    return LoraLayer(values(rank, inputs), values(outputs, rank) / np.float32(3))


def save_adapter(folder: Path, adapter: Adapter) -> None:
    """As peft does, for an adapter without DoRA."""
    tensors: dict[str, NDArray[np.float32]] = {}
    layers = {**adapter.linears, **adapter.embeddings}
    for name, layer in adapter.linears.items():
        tensors |= {f"{name}.lora_A.weight": layer.a, f"{name}.lora_B.weight": layer.b}
    for name, layer in adapter.embeddings.items():
        tensors |= {f"{name}.lora_embedding_A": layer.b.T.copy(), f"{name}.lora_embedding_B": layer.a.T.copy()}
    rank = max(len(layer.a) for layer in layers.values())
    folder.mkdir()
    save_file({f"base_model.model.{name}": own for name, own in tensors.items()}, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(layers)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
