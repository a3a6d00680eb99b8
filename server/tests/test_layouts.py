"""Checkpoints as people save them pass the check, and load to give what transformers gives."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from checkpoints import assert_matches, edit_json, load_reference, random_ids, save_tiny
from driving import complete, start_engine
from families import save_case
from safetensors.torch import load_file, save_file

from text_gen import models
from text_gen.backends.loading import Loader
from text_gen.check.memory import Machine
from text_gen.check.run import check
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.find import find
from text_gen.checkpoint.tensors import FLOATS, read_tensors
from text_gen.errors import Failure
from text_gen.layers.split import Rank
from text_gen.options import CheckOptions, ShardOptions
from text_gen.shard.backend import load_backend

GPT2 = {"n_embd": 48, "n_head": 4, "n_layer": 2}
EMBEDDING = "model.embed_tokens.weight"


def assert_serves(folder, reference):
    check(find(str(folder)), CheckOptions(model=str(folder)), Machine(1 << 34), folder)
    options = ShardOptions(folder=folder, rendezvous_file=folder / "rendezvous", dtype="float32")
    backend = load_backend(Config.read(folder), options, lambda *_: None)
    assert_matches(reference, *complete(start_engine(backend), random_ids(20), 3))


def without_weights(tmp_path, *arguments, **options):
    """A checkpoint, a copy that lacks the weights, and the weights."""
    original = save_tiny(tmp_path / "original", *arguments, **options)
    copy = shutil.copytree(original, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    return original, copy, load_file(original / "model.safetensors")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bin_file_is_mapped_whatever_views_it_holds(tmp_path, zipped, dtype):
    original, copy, tensors = without_weights(tmp_path, dtype=dtype)
    tensors["lm_head.weight"] = tensors["lm_head.weight"].T.contiguous().T
    tensors[EMBEDDING] = torch.cat([tensors[EMBEDDING] + 1, tensors[EMBEDDING]], 1).chunk(2, 1)[1]
    tensors["model.norm.weight"] = torch.nn.Parameter(tensors["model.norm.weight"])
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(3, dtype=torch.bool)
    torch.save(tensors, copy / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_serves(copy, original)


def test_indexed_bin_files_load(tmp_path):
    original, copy, tensors = without_weights(tmp_path)
    places = {name: f"part-{index % 2}.bin" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        torch.save({name: tensors[name] for name in tensors if places[name] == file}, copy / file)
    (index := copy / "pytorch_model.bin.index.json").write_text("{}")
    edit_json(index, weight_map=places)
    assert_serves(copy, original)


def test_files_outside_the_index_are_not_read(tmp_path):
    save_tiny(tmp_path, shard_size="250KB")
    (tmp_path / "consolidated.safetensors").write_text("not even a header")
    assert_serves(tmp_path, tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_bin_file_is_not_run(tmp_path, zipped):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"a": torch.ones(1), "b": Code()}, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    with pytest.raises(Failure, match=r"would call `posix\.mkdir`"):
        read_tensors(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_a_file_that_is_cut_short_anywhere_is_called_damaged(tmp_path, kind):
    tensors, path = {"a": torch.ones(30), "b": torch.ones(5, 4)}, tmp_path / "pytorch_model.bin"
    if kind == "safetensors":
        save_file(tensors, path := tmp_path / "model.safetensors")
    else:
        torch.save(tensors, path, _use_new_zipfile_serialization=kind == "zip")
    for length in range(path.stat().st_size - 1, -1, -7):
        os.truncate(path, length)
        with pytest.raises(Failure, match=f"{path.name} is damaged"):
            read_tensors(tmp_path)


def test_a_file_that_cannot_be_opened_is_not_called_missing(tmp_path):
    (tmp_path / "model.safetensors").mkdir()
    with pytest.raises(Failure, match=r"Cannot read .*: Is a directory"):
        read_tensors(tmp_path)


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", FLOATS)
def test_weights_are_converted_as_torch_converts_them(tmp_path, source, target):
    _, copy, tensors = without_weights(tmp_path, dtype=getattr(torch, source), vocab_size=300)
    tensors[EMBEDDING][0, :7] = torch.tensor([0, torch.inf, -torch.inf, 1e38, 1e-40, 1 + 2**-8, 1 + 3 * 2**-8])
    save_file(tensors, copy / "model.safetensors")
    model = models.describe(Config.read(copy), Rank())
    [table] = dict(Loader(model, read_tensors(copy)).matrices(target))[model.vocabulary.embedding].parts
    dtype = getattr(torch, target)
    assert torch.equal(torch.from_numpy(table.copy()).view(dtype), tensors[EMBEDDING].to(dtype))


def test_the_checkpoint_is_not_left_mapped_once_it_is_loaded(tmp_path):
    options = ShardOptions(folder=save_tiny(tmp_path), rendezvous_file=tmp_path / "rendezvous")
    is_mapped = []

    def look(*_):
        is_mapped.append(str(tmp_path / "model.safetensors") in Path("/proc/self/maps").read_text())

    backend = load_backend(Config.read(tmp_path), options, look)
    look()
    assert backend.info and is_mapped[0] and not is_mapped[-1]


def test_what_has_been_read_does_not_stay_resident_and_a_replaced_file_is_not_mixed_in(tmp_path, monkeypatch):
    monkeypatch.setattr("text_gen.checkpoint.tensors._BYTES_BETWEEN_MAPPINGS", 1 << 20)
    save_file({"a": torch.ones(4, 1 << 19)}, path := tmp_path / "model.safetensors")
    tensor = read_tensors(tmp_path)["a"]
    assert tensor.read().all()
    mapping = Path("/proc/self/smaps").read_text().partition(str(path))[2]
    assert int(re.search(r"Rss: +(\d+) kB", mapping)[1]) < 4096

    save_file({"a": torch.zeros(4, 1 << 19)}, tmp_path / "other")
    (tmp_path / "other").replace(path)
    assert tensor.read().all() and tensor.read().all()


@pytest.mark.parametrize(
    ("family", "rename"),
    [
        ("llama", lambda name: f"_orig_mod.{name}"),
        ("llama", lambda name: f"module._orig_mod.{name}"),
        ("llama", lambda name: name.removeprefix("model.")),
        ("gpt2", lambda name: name.removeprefix("transformer.")),
        ("gpt2", lambda name: name.replace("transformer.wte", "lm_head")),
    ],
    ids=["compiled", "distributed", "no model", "no transformer", "tied under the head's name"],
)
def test_known_namings_load(tmp_path, family, rename):
    original, copy, tensors = without_weights(tmp_path, family, **(GPT2 if family == "gpt2" else {}))
    save_file({rename(name): tensor for name, tensor in tensors.items()}, copy / "model.safetensors")
    assert_serves(copy, original)


def test_a_family_that_transformers_renames_loads_under_its_names_in_memory(tmp_path):
    load_reference(save_case(tmp_path, "nemotron_h")).save_pretrained(tmp_path, save_original_format=False)
    assert "model.embeddings.weight" in read_tensors(tmp_path)
    assert_serves(tmp_path, tmp_path)


def test_a_head_that_differs_from_the_embedding_is_not_tied_to_it(tmp_path):
    original = save_tiny(tmp_path / "original")
    copy = shutil.copytree(original, tmp_path / "copy")
    edit_json(copy / "config.json", tie_word_embeddings=True)
    assert_serves(copy, original)
