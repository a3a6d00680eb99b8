"""Gives the reference its adapter, with peft."""

import importlib.util
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from text_gen.backends.fallback.source import explained
from text_gen.checkpoint import files
from text_gen.checkpoint.tensors import read_header
from text_gen.errors import Failure


class Applied(NamedTuple):
    folder: Path
    # What requests call it. None if it applies to all of them.
    name: str | None

    def apply_to(self, reference: Any) -> None:
        """Changes the model in place."""
        table = reference.get_input_embeddings()
        name = next(name for name, module in reference.named_modules() if module is table)
        saved = read_header(self.folder / str(files.adapter_weights(files.list_folder(self.folder))))
        with explained("peft cannot load the adapter"):
            # peft expects the embedding to have been resized, as it was before training.
            for key, tensor in saved.items():
                if f"{name}." in key and key.endswith(".weight") and tensor.shape[0] != table.num_embeddings:
                    table = reference.resize_token_embeddings(tensor.shape[0], mean_resizing=False)
            import_module("peft").PeftModel.from_pretrained(reference, str(self.folder), torch_device="cpu")


def require_peft() -> None:
    if importlib.util.find_spec("peft") is None:
        why = "peft is the reference for adapters, and it is not installed"
        raise Failure("Cannot verify an adapter", why, "Run: pip install peft")
