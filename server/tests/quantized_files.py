"""Writes checkpoints in the formats whose own tools are too heavy for the default tests, a bit at a time.

`format_tools_check.py` holds the readers against the files of those tools. Each writer here takes a matrix, and returns
the tensors that stand for it and the weights that those mean.
"""

import json
import re
import shutil

import numpy as np
import torch
from checkpoints import edit_json
from driving import arranged, describe
from safetensors.torch import load_file, save_file

from text_gen.layers.split import Rank
from text_gen.layers.weights import Dense, Matrix, find_all

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def save_quantized(original, folder, settings, writers):
    """`writers` are by a pattern for the layers' names. Returns the quantized checkpoint and one in float32."""
    torch.manual_seed(0)
    tensors = load_file(original / "model.safetensors")
    exact = {name: tensor.float() for name, tensor in tensors.items()}
    for name, weight in list(exact.items()):
        layer = name.removesuffix(".weight")
        write = next((write for pattern, write in writers.items() if re.search(pattern, layer)), None)
        if write and weight.dim() > 1 and not name.endswith("bias"):
            del tensors[name]
            own, exact[name] = write(weight)
            tensors |= {layer + end: tensor for end, tensor in own.items()}
    packed, widened = folder / "packed", folder / "widened"
    for target, contents in ((packed, tensors), (widened, exact)):
        shutil.copytree(original, target, ignore=shutil.ignore_patterns("*.safetensors"))
        contents = {name: one.contiguous().clone() for name, one in contents.items()}
        save_file(contents, target / "model.safetensors", {"format": "pt"})
    edit_json(packed / "config.json", quantization_config=settings)
    edit_json(widened / "config.json", dtype="float32")
    return packed, widened


def assert_read_exactly(packed, widened, shard_counts=(1,), tolerance=3e-7):
    """Every quantized piece of every rank. The tolerance is for the order of two products in float32."""
    tensors, expected, count = arranged(packed), arranged(widened), 0
    for rank in (Rank(index, shards) for shards in shard_counts for index in range(shards)):
        pieces = [piece for matrix in find_all(Matrix, describe(packed, rank)) for piece in matrix.pieces]
        for piece in (piece for piece in pieces if piece.linear.weight != Dense()):
            rows, count = piece.linear.weight.read(piece, tensors, "float32"), count + 1
            assert getattr(rows, "form", piece.form) == piece.form
            np.testing.assert_allclose(rows.widened(), Dense().read(piece, expected, "float32"), tolerance)
    assert count


def gptq(bits=4, group=32, *, sym=False, act_order=False, version=1, bias=False):
    def write(weight):
        outputs, inputs = weight.shape
        groups = (torch.randperm(inputs) if act_order else torch.arange(inputs)) // (group if group > 0 else inputs)
        codes, zeros, scales = _random_integers(bits, inputs, int(groups.max()) + 1, outputs, sym)
        less = torch.full_like(zeros, int(version == 1))
        # As GPTQModel does. Where no code crosses a word, it subtracts whole words, and so a zero borrows.
        stored = _words(zeros - less, bits) if 32 % bits else _words(zeros, bits) - _words(less, bits)
        tensors = {".qweight": _words(codes.T, bits).T, ".qzeros": stored}
        tensors |= {".scales": scales, ".g_idx": groups.int()} | ({".bias": torch.zeros(outputs)} if bias else {})
        return tensors, ((codes - zeros[groups]) * scales[groups].float()).T

    return write


def awq(group=32):
    def words(values):
        return _words(values.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def write(weight):
        (outputs, inputs), groups = weight.shape, torch.arange(weight.shape[1]) // group
        codes, zeros, scales = _random_integers(4, inputs, inputs // group, outputs, False)
        tensors = {".qweight": words(codes), ".qzeros": words(zeros), ".scales": scales}
        return tensors, ((codes - zeros[groups]) * scales[groups].float()).T

    return write


def nvfp4(weight):
    codes, layer_scale = torch.randint(16, weight.shape), 0.001 * (1 + torch.rand(()))
    scales = (8 + 40 * torch.rand(*weight.shape[:-1], weight.shape[-1] // 16)).to(torch.float8_e4m3fn)
    tensors = {".weight": _bytes(codes), ".weight_scale": scales, ".weight_scale_2": layer_scale}
    exact = E2M1[codes] * scales.float().repeat_interleave(16, -1) * layer_scale
    return tensors | {".input_scale": torch.ones(())}, exact


def fp8(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {".weight": codes, ".weight_scale": scale, ".input_scale": torch.ones(())}, codes.float() * scale


def mxfp4(weight):
    codes = torch.randint(16, weight.shape)
    exponents = torch.randint(121, 124, (*weight.shape[:-1], weight.shape[-1] // 32), dtype=torch.uint8)
    exact = E2M1[codes] * (2.0 ** (exponents.int() - 127)).repeat_interleave(32, -1)
    return {".weight": _bytes(codes).view(torch.int8), ".scale": exponents.view(torch.float8_e8m0fnu)}, exact


def gpt_oss_mxfp4(stack):
    """`stack` is `(experts, inputs, outputs)`."""
    tensors, exact = mxfp4(stack.mT)
    blocks, scales = (tensors[name].view(torch.uint8) for name in (".weight", ".scale"))
    return {"_blocks": blocks.unflatten(-1, (-1, 16)), "_scales": scales}, exact.mT


def stacked(write):
    """As ModelOpt stores the experts of gpt-oss, which are transposed."""

    def write_stack(stack):
        tensors, exact = write(stack.mT)
        turned = {end: one.mT if one.dim() else one for end, one in tensors.items()}
        return {"" if end == ".weight" else end.replace(".", "_"): one for end, one in turned.items()}, exact.mT

    return write_stack


# bitsandbytes stores its table beside the codes, but dequantizes with the one that the type's name stands for.
_BITSANDBYTES_TABLES = {
    "nf4": torch.tensor(
        [
            *[-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0],
            *[0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0],
        ]
    ),
    "fp4": torch.tensor([sign * level for sign in (1, -1) for level in (0, 0.0625, 8, 12, 4, 6, 2, 3)]) / 12,
}


def bitsandbytes(kind="nf4", block=64, *, nested=False, storage=torch.uint8):
    table = _BITSANDBYTES_TABLES[kind]

    def write(weight):
        codes, blocks = torch.randint(16, [weight.numel()]), -(-weight.numel() // block)
        state = {"quant_type": kind, "blocksize": block, "dtype": "float32", "shape": weight.shape}
        scales = 0.2 + torch.rand(blocks) / 5
        tensors = {".weight.absmax": scales, ".weight.quant_map": table}
        if nested:
            inner, outer = torch.randint(256, [blocks]), torch.rand(-(-blocks // 256)) / 5
            levels = torch.linspace(-1, 1, 256)
            state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.3}
            scales = levels[inner] * outer.repeat_interleave(256)[:blocks] + 0.3
            tensors[".weight.absmax"] = inner.to(torch.uint8)
            tensors |= {".weight.nested_absmax": outer, ".weight.nested_quant_map": levels}
        tensors[".weight"] = _bytes(codes.view(-1, 2).flip(1).flatten()).view(storage)[:, None]
        tensors[f".weight.quant_state.bitsandbytes__{kind}"] = as_bytes(json.dumps(state))
        return tensors, (table[codes] * scales.repeat_interleave(block)[: len(codes)]).view(weight.shape)

    return write


def llm_int8(weight):
    largest = weight.abs().amax(1)
    codes = (weight / largest[:, None] * 127).round().to(torch.int8)
    tensors = {".weight": codes, ".SCB": largest, ".weight_format": torch.tensor(0, dtype=torch.uint8)}
    return tensors, codes * largest[:, None] / 127


def as_bytes(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def _random_integers(bits, inputs, groups, outputs, sym):
    zeros = torch.full((groups, outputs), 2 ** (bits - 1)) if sym else torch.randint(2**bits, (groups, outputs))
    scales = (0.2 + torch.rand(groups, outputs) / 5) / 2**bits
    return torch.randint(2**bits, (inputs, outputs)), zeros, scales.half()


def _words(values, bits):
    """Each row as a stream of bits, from the lowest up."""
    stream = ((values[..., None] >> torch.arange(bits)) & 1).flatten(1)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[1] % 32))
    return (stream.unflatten(1, (-1, 32)) << torch.arange(32)).sum(-1).int()


def _bytes(codes):
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
