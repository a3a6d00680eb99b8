"""Finds out from a model's config, tokenizer and tensor headers whether it can be served, and how.

`run` goes through the parts and gathers their faults. `weights` compares the tensors with the config, `needs` sizes the
model, `memory` fits it to the machine, and `plan` words the outcome. Only models that go to transformers import torch.
"""
