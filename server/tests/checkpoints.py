"""Tiny random checkpoints, written as transformers writes them, and what transformers makes of them."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 211
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
# No size is a multiple of a panel, and neither heads nor vocabulary split evenly in two.
LLAMA = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 512,
}

transformers.logging.disable_progress_bar()
# torch's threads spin, which takes minutes on cores that servers under test are using too.
torch.set_num_threads(1)


def save_tiny(folder, model_type="llama", *, dtype=torch.float32, words=VOCABULARY, shard_size="1GB", **fields):
    """Biases and norms are random too, since transformers starts them at values that hide mistakes."""
    if "text_config" in fields:
        fields["text_config"] = TOKENS | {"pad_token_id": 0} | fields["text_config"]
    else:
        fields = TOKENS | fields
    config = transformers.AutoConfig.for_model(model_type, **((LLAMA if model_type == "llama" else {}) | fields))
    torch.manual_seed(0)
    model = _auto_class(fields).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
            else:
                parameter.normal_(std=0.15)
        stored = model.state_dict()
        for name, buffer in model.named_buffers():
            if name in stored and buffer.dim() == 1 and buffer.is_floating_point() and "inv_freq" not in name:
                buffer.add_(torch.randn_like(buffer), alpha=0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(words)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def edit_json(path, **fields):
    """A value of `...` removes the field."""
    merged = json.loads(path.read_text()) | fields
    path.write_text(json.dumps({name: value for name, value in merged.items() if value is not ...}))


def random_ids(length, seed=0):
    return torch.randint(VOCABULARY, [length], generator=torch.Generator().manual_seed(seed)).tolist()


def as_text(ids):
    """What the tiny tokenizer turns into these ids."""
    return " ".join(f"w{index}" for index in ids)


def load_reference(folder):
    auto_class = _auto_class(json.loads((Path(folder) / "config.json").read_bytes()) if Path(folder).is_dir() else {})
    return auto_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def _auto_class(fields):
    is_wrapper = "text_config" in fields or "vision_config" in fields
    return transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM


@torch.no_grad()
def reference_logprobs(model, ids):
    """Row p is the distribution of the token that follows position p."""
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def assert_matches(folder, tokens, logprobs, tolerance=2e-4):
    """`logprobs` are those of every token but the first."""
    expected = reference_logprobs(load_reference(folder), tokens)[:-1]
    np.testing.assert_allclose(logprobs, expected[range(len(expected)), tokens[1:]], atol=tolerance)
