"""GGUF files with random weights, written by the `gguf` library, and a start's way through them."""

import gguf
import numpy as np
from checkpoints import VOCABULARY, random_ids
from driving import complete, in_group, load_backend, start_engine

from text_gen.check.memory import Machine
from text_gen.check.run import Refusal, check
from text_gen.checkpoint.find import locate
from text_gen.checkpoint.gguf.folder import unpacked
from text_gen.errors import Failure
from text_gen.options import CheckOptions

Type = gguf.GGMLQuantizationType
# Longer than the windows and than a chunk.
PROMPT = random_ids(50)
# Where a block has its floats of 16 bits, if that is not one at its start.
_HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2)}
_HALVES |= {"Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)}

LLAMA = {
    "block_count": 2,
    "context_length": 256,
    "embedding_length": 256,
    "feed_forward_length": 768,
    "attention.head_count": 8,
    "attention.head_count_kv": 4,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 1e4,
    "rope.dimension_count": 32,
    "vocab_size": VOCABULARY,
}
TOKENIZER = {
    "model": "gpt2",
    "pre": "gpt-2",
    "tokens": ["<|endoftext|>", "ab", *(chr(code) for code in range(33, 33 + VOCABULARY - 2))],
    "token_type": [3] + [1] * (VOCABULARY - 1),
    "merges": ["a b"],
    "bos_token_id": 0,
    "eos_token_id": 0,
}


def random_blocks(kind, shape, rng, size=None):
    """Random bytes with finite scales, since the library writes no K or IQ type. `size` is that of a weight."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // block, block_bytes), np.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = rng.integers(119, 123, blocks.shape[:-1])
    elif kind == "IQ1_M":
        blocks[..., 55] &= 0x2F
    else:
        halves = [blocks[..., at : at + 2].view(np.float16) for at in _HALVES.get(kind, (0,))]
        signs = rng.choice([-1, 1], halves[0].shape)
        for half in halves:
            half[:] = signs * rng.uniform(0.5, 1, half.shape)
        factor = size / gguf.dequantize(blocks, Type[kind]).std() if size else 0.01
        for half in halves:
            half *= factor
    return blocks.reshape(*shape[:-1], -1)


def llama_tensors(kind="Q8_0", **kinds):
    """By name, the shape and the type of each. `kinds` has the layers that are not of `kind`."""
    shapes = {"attn_q": (256, 256), "attn_k": (128, 256), "attn_v": (128, 256), "attn_output": (256, 256)}
    shapes |= {"ffn_gate": (768, 256), "ffn_up": (768, 256), "ffn_down": (256, 768)}
    block = {f"{name}.weight": (shape, kinds.get(name, kind)) for name, shape in shapes.items()}
    block |= dict.fromkeys(("attn_norm.weight", "ffn_norm.weight"), ((256,), "F32"))
    outer = {"token_embd.weight": ((VOCABULARY, 256), kinds.get("token_embd", kind))}
    outer |= {"output_norm.weight": ((256,), "F32")}
    return outer | {f"blk.{index}.{name}": own for index in range(2) for name, own in block.items()}


def write(path, tensors=None, settings=LLAMA, architecture="llama", *, tokenizer=TOKENIZER, others=None, **options):
    """A tensor is given as its values, or as its shape and its type. `options` go to the library's writer."""
    writer, rng = gguf.GGUFWriter(path, architecture, **options), np.random.default_rng(0)
    keys = {f"{architecture}.{key}": value for key, value in settings.items()}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()} | (others or {})
    for key, value in keys.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, own in (llama_tensors() if tensors is None else tensors).items():
        if isinstance(own, np.ndarray):
            writer.add_tensor(name, own)
        elif own[1] in ("F32", "F16", "BF16"):
            values = rng.normal(1, 0.2, own[0]) if len(own[0]) == 1 else rng.normal(0, 0.08, own[0])
            writer.add_tensor(name, gguf.quantize(values.astype(np.float32), Type[own[1]]), raw_dtype=Type[own[1]])
        else:
            writer.add_tensor(name, random_blocks(own[1], own[0], rng, 0.08), raw_dtype=Type[own[1]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def unpack(model, scratch):
    return unpacked(locate(str(model)), scratch / "unpacked")


def checked(model, scratch, **flags):
    """The folder that shards get, and the plan."""
    found = unpack(model, scratch)
    return found, check(found, CheckOptions(model=str(model), **flags), Machine(1 << 34), scratch).plan


def refusal_of(model, scratch, **flags):
    try:
        checked(model, scratch, **flags)
    except Refusal as refusal:
        return "\n".join(map(str, refusal.faults))
    except Failure as failure:
        return str(failure)
    raise AssertionError(f"{model} was accepted")


def answer_of(found, ranks=1, kind="cpu", dtype="float32"):
    """The prompt with its continuation, and their logprobs."""

    def run(rank, group):
        backend = load_backend(found.folder, kind, rank, group if kind == "cpu" else None, dtype)
        return complete(start_engine(backend, is_driver=rank.index == 0), PROMPT, 3)

    return in_group(ranks, run)[0]
