"""The tensors that an adapter saves whole, put in the base model's place when no other adapter shares that model.

So a resized embedding and trained norms can be served, and a trained output head costs nothing at each step.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from text_gen.adapters.base_model import BaseModel, Target
from text_gen.adapters.keys import by_module
from text_gen.adapters.matching import saved_tables
from text_gen.adapters.stored import Array, StoredAdapter
from text_gen.checkpoint import files
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.find import Found
from text_gen.checkpoint.overlay import overlay
from text_gen.checkpoint.tensors import FLOATS, Tensor
from text_gen.checkpoint.wrappers import text_section
from text_gen.errors import Failure
from text_gen.layers import layout

_INDEX = "adapted.safetensors.index.json"
# Files are read in the order of their names, and a later one's tensor wins.
_FILE = "~adapted.safetensors"


@dataclass(frozen=True)
class Replacements:
    config: Config
    # By the names that they have in the base model's files.
    tensors: dict[str, Tensor]

    def laid_over(self, model: Found, scratch: Path) -> Found:
        """A folder of links to the model, with one more file of weights."""
        index = {"weight_map": {name: name for name in [*model.weight_files(), _FILE]}}
        contents = {_INDEX: index, files.CONFIG: self.config.fields | {"transformers_weights": _INDEX}}
        changes = {name: json.dumps(content).encode() for name, content in contents.items()}
        folder = overlay(model.folder, scratch / "adapted", changes)
        try:
            save_file({name: np.ascontiguousarray(one.read()) for name, one in self.tensors.items()}, folder / _FILE)
        except (OSError, SafetensorError) as error:
            remedy = "Make room there, or set TMPDIR to another folder"
            raise Failure(f"Cannot write to {folder}", str(error), remedy) from None
        return Found(model.id, folder, files.list_folder(folder), model.sha)


def find_replacements(
    adapter: StoredAdapter, base: BaseModel, config: Config, stored: Mapping[str, Tensor]
) -> Replacements | None:
    """Only tensors that the model stores as floats are replaced. `matching` deals with any others."""
    if config.has(files.GGUF_FILES):
        return None
    stored_names = {id(tensor): name for name, tensor in stored.items()}
    names = {
        name: stored_names[id(tensor)]
        for name, tensor in base.tensors.items()
        if id(tensor) in stored_names and tensor.dtype in FLOATS
    }
    modules, tensors = by_module(adapter), {}
    for module in modules:
        if base.target(module.name) in (base.embedding, base.head):
            continue
        saved = module.tensors
        for end, values in (("weight", saved.get("copy", saved.get("weight"))), ("bias", saved.get("bias"))):
            name = base.own_name(f"{module.name}.{end}")
            if values is not None and name in names and values.shape == base.tensors[name].shape:
                tensors[names[name]] = _as_tensor(values)

    tables = {target: _as_tensor(values) for target, values in saved_tables(modules, base).items()}
    config, by_name = _with_tables(config, tables, base, names, layout.wrapper_prefix(stored))
    return Replacements(config, tensors | by_name) if tensors or by_name else None


def _with_tables(
    config: Config, tables: Mapping[Target, Tensor], base: BaseModel, names: Mapping[str, str], prefix: str
) -> tuple[Config, dict[str, Tensor]]:
    """`names` are the stored ones by the family's. The vocabulary may change its size, and the head come untied."""
    own = {target: f"{target.name}.weight" for target in (base.embedding, base.head)}
    if not tables or not names.keys() >= {*own.values()} or names[own[base.embedding]].endswith("lm_head.weight"):
        return config, {}
    embedding, head = (tables.get(target, base.tensors[name]) for target, name in own.items())
    if embedding.shape != head.shape or head.shape[1:] != base.tensors[own[base.head]].shape[1:]:
        return config, {}
    config = _with_fields(config, vocab_size=head.shape[0])
    if not base.is_tied:
        return config, {names[own[target]]: table for target, table in tables.items()}
    tensors = {names[own[base.embedding]]: embedding} if base.embedding in tables else {}
    spare = next((names.get(name) for name in layout.spare_head(base.model, base.tensors)), None)
    if len(tables) == 2 and np.array_equal(embedding.source, head.source):
        return config, tensors | ({spare: head} if spare else {})
    untied = layout.untied(_with_fields(config, tie_word_embeddings=False))
    head_name = "embed_out" if base.embedding.name.endswith("embed_in") else "lm_head"
    return untied, tensors | {spare or f"{prefix}{head_name}.weight": head}


def _as_tensor(values: Array) -> Tensor:
    return Tensor(values.dtype.name, values.shape, values)


def _with_fields(config: Config, **fields: object) -> Config:
    """In the config of the text model."""
    section = text_section(config)
    return replace(config, fields=config.fields | ({section: config.fields[section] | fields} if section else fields))
