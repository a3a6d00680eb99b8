"""Writes a Llama with random weights: `python -m benchmarks.random_model FOLDER` gives one of 3 billion parameters."""

import json
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file

from text_gen import models
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.find import find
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


def save(folder: Path, sizes: Mapping[str, int], file: str = "model.safetensors") -> None:
    """The tokenizer knows the words `w0`, `w1` and so on."""
    (folder / "config.json").write_text(json.dumps({**_COMMON, **sizes}))
    words = {f"w{index}": index for index in range(sizes["vocab_size"])}
    tokenizer = {"model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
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


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    target = Path(sys.argv[1])
    target.mkdir(parents=True)
    save(target, _THREE_BILLION)
    for path in find("HuggingFaceTB/SmolLM2-135M-Instruct").folder.glob("tokenizer*.json"):
        shutil.copyfile(path, target / path.name)
