"""Random adapters for every layer that takes one, and the weights that merging them gives."""

import numpy as np

from text_gen.backends.torch.adapter_layout import layers_without_room
from text_gen.checkpoint.tensors import Tensor
from text_gen.layers.lora import Adaptable, Adapter, LoraLayer
from text_gen.layers.weights import linears

HIGHEST_RANK = 9


def random_adapter(model, seed, *, dora=False, share=1.0, for_gpu=False):
    """`model` is whole. Ranks differ from layer to layer, and only a `share` of the layers change."""
    rng, adaptable = np.random.default_rng(seed), Adaptable.of(model)
    multiplied, tables = ({own.name: own for own in linears(tuple(matrices))} for matrices in adaptable)

    left_out = layers_without_room(model) if for_gpu else {}

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def layer(linear):
        rank, is_table = int(rng.integers(HIGHEST_RANK + 1)), linear.name in tables
        # One merged matrix cannot have both its rows and its columns scaled.
        is_scaled, width = dora and not (is_table and linear.name in multiplied), linear.inputs**0.5
        is_scaled &= not (for_gpu and linear.name.endswith("kv_b_proj"))
        magnitude = (1 + 0.2 * normal(linear.inputs if is_table else linear.outputs)) * 0.1 * width
        biases = [0.2 * normal(linear.outputs) if linear.bias and rng.random() < 0.7 else None for _ in range(2)]
        a, b = 0.3 * normal(rank, linear.inputs) / width, 0.5 * normal(linear.outputs, rank)
        return LoraLayer(a, b, magnitude if is_scaled else None, *biases)

    chosen = [own for name, own in (multiplied | tables).items() if rng.random() < share and name not in left_out]
    layers = {linear.name: layer(linear) for linear in chosen}
    return Adapter(*({name: layers[name] for name in own if name in layers} for own in (multiplied, tables)))


def merged(model, tensors, adapter):
    """The `tensors` of a dense model, with the adapter in them."""
    changed = {}
    for linear in linears(model):
        if layer := adapter.linears.get(linear.name) or adapter.embeddings.get(linear.name):
            weight = tensors[f"{linear.name}.weight"].read().astype(np.float32)
            weight, scales = (weight.T if linear.transposed else weight) + layer.b @ layer.a, 1
            if layer.magnitude is not None:
                axis = int(linear.name in adapter.linears)
                scales = layer.magnitude / np.linalg.norm(weight, axis=axis)
                weight = weight * np.expand_dims(scales, axis)
            changed[f"{linear.name}.weight"] = np.ascontiguousarray(weight.T if linear.transposed else weight)
            if linear.bias:
                bias = tensors[f"{linear.name}.bias"].read().astype(np.float32) if layer.bias is None else layer.bias
                changed[f"{linear.name}.bias"] = bias if layer.lora_bias is None else bias + scales * layer.lora_bias
    return tensors | {name: Tensor("float32", values.shape, values) for name, values in changed.items()}
