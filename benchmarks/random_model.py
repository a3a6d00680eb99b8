"""Writes a model with random weights: `python -m benchmarks.random_model FOLDER [SHAPE]`."""

import argparse
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from text_gen import models
from text_gen.checkpoint.config import Config
from text_gen.layers.split import Rank

# The layers of Llama 3.2 3B, with the vocabulary of SmolLM2.
_THREE_BILLION = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
# Qwen3-30B-A3B at half its widths and a sixth of its depth. A token meets 165 of its 1,297 million parameters.
_MOE = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 1024,
    "moe_intermediate_size": 384,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
# Qwen3.5's heads and its three gated delta nets to one attention layer. It has 548 million parameters.
_HYBRID = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
SHAPES: dict[str, Mapping[str, Any]] = {"3b": _THREE_BILLION, "moe": _MOE, "hybrid": _HYBRID}
_COMMON = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save(folder: Path, sizes: Mapping[str, Any], file: str = "model.safetensors") -> None:
    (folder / "config.json").write_text(json.dumps({**_COMMON, **sizes}))
    save_tokenizer(folder, sizes["vocab_size"])
    shapes = models.describe(Config.read(folder), Rank()).tensors()
    # Drawing billions of numbers takes a minute, so tensors are cut from one stock.
    largest = max(torch.Size(shape).numel() for shape in shapes.values())
    stock = (torch.randn(largest + len(shapes), generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()
    tensors = {
        name: stock[start : start + torch.Size(shape).numel()].view(shape) + float(len(shape) == 1)
        for start, (name, shape) in enumerate(shapes.items())
    }
    if file.endswith(".bin"):
        torch.save(tensors, folder / file)
    else:
        save_file(tensors, folder / file, {"format": "pt"})


def save_tokenizer(folder: Path, size: int) -> None:
    """It knows the words `w0`, `w1` and so on."""
    model = {"type": "WordLevel", "vocab": {f"w{index}": index for index in range(size)}, "unk_token": "w0"}
    (folder / "tokenizer.json").write_text(json.dumps({"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}))


if __name__ == "__main__":
    # Only here, since a host that runs the GPU kit may lack the Hub's client.
    from text_gen.checkpoint.find import find

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("shape", nargs="?", choices=SHAPES, default="3b")
    arguments = parser.parse_args()
    target = arguments.folder
    target.mkdir(parents=True)
    save(target, SHAPES[arguments.shape])
    for path in find("HuggingFaceTB/SmolLM2-135M-Instruct").folder.glob("tokenizer*.json"):
        shutil.copyfile(path, target / path.name)
