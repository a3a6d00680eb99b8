"""Checkpoints of any size that take no room on disk, since their values are all a hole in the file."""

import json
import math

from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from text_gen import models
from text_gen.checkpoint.config import Config
from text_gen.layers.split import Rank

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "vocab_size": 128256,
}


def save_sparse(folder, fields, dtype="BF16"):
    (folder / "config.json").write_text(json.dumps(fields))
    Tokenizer(WordLevel({"w0": 0}, unk_token="w0")).save(str(folder / "tokenizer.json"))
    entries, end = {}, 0
    for name, shape in models.describe(Config.read(folder), Rank()).tensors().items():
        start, end = end, end + math.prod(shape) * int(dtype[-2:]) // 8
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    return folder
