"""docs/guides/gguf.md works as it is written, with a smaller model in a folder in place of the Hub's."""

import json

import gguf
import pytest
from gguf_files import write
from harness import SMOL
from pages import run_page

from text_gen.checkpoint.find import find
from text_gen.checkpoint.tensors import read_tensors

pytestmark = pytest.mark.thorough


def convert(folder, path):
    """A Llama with SmolLM2's tokenizer, in F16."""
    config, tokenizer, settings = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]), {}
    for name, tensor in read_tensors(folder).items():
        values = tensor.read().astype("float16" if len(tensor.shape) == 2 else "float32")
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring channels, and transformers the two halves of a head.
            values = values.reshape(-1, 2, head_dim // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        tensors[names.get_name(name, [".weight"])] = values
    model = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(config["rope_theta"]),
    }
    ids, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    vocabulary = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": [3 if token in special else 1 for token in tokens],
        "merges": tokenizer["model"]["merges"],
        "eos_token_id": config["eos_token_id"],
    }
    write(path, tensors, model, tokenizer=vocabulary, others={"tokenizer.chat_template": settings["chat_template"]})


def test_a_file_is_checked_served_and_given_a_smaller_cache_without_torch(tmp_path):
    convert(find(SMOL).folder, tmp_path / "smol-F16.gguf")
    # This stands for the install without PyTorch, which `make test-install` covers.
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")
    printed = run_page(
        "docs/guides/gguf.md",
        tmp_path,
        skip=["make run TORCH=none"],
        replace={"HuggingFaceTB/SmolLM2-1.7B-Instruct-GGUF:Q4_K_M": f"{tmp_path}:F16"},
        before=f"export PYTHONPATH={tmp_path}",
    )
    assert "llama, native" in printed
    assert "The capital of France is Paris." in printed
    assert printed.splitlines()[-1] == "4096"
