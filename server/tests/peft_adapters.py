"""Adapters that peft itself writes, and what peft makes of them."""

import warnings

import peft
import torch
from checkpoints import load_reference

PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def save_adapter(folder, base, seed=0, *, tokens=None, dtype=None, saving=None, **fields):
    """All that training could move is moved at random. `tokens` resizes the vocabulary first."""
    torch.manual_seed(seed)
    model = load_reference(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS} | fields)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = peft.get_peft_model(model, config)
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        adapted.to(dtype or torch.float32).save_pretrained(folder, **saving or {})
    return folder


def load_adapted(base, adapter, tokens=None):
    """From the files, so that it has only what peft saved."""
    model = load_reference(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(model, str(adapter)).eval()
