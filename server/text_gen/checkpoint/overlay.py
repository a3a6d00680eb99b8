"""A model with some of its files replaced, as a folder of links. The model's own folder is never written to."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from text_gen.checkpoint import files
from text_gen.checkpoint.find import Found, list_or_refuse
from text_gen.errors import Failure

_TENSOR_SUFFIXES = (".safetensors", ".bin")


def overlay(source: Path | None, target: Path, changes: Mapping[str, bytes | Path | None]) -> Path:
    """Makes `target` afresh. A change is a file's content, the file to link to, or None to leave it out."""
    entries: dict[str, bytes | Path | None] = {path.name: path for path in source.iterdir()} if source else {}
    try:
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        for name, entry in (entries | dict(changes)).items():
            if isinstance(entry, bytes):
                (target / name).parent.mkdir(exist_ok=True)
                (target / name).write_bytes(entry)
            elif entry:
                (target / name).symlink_to(entry)
    except OSError as error:
        remedy = "Make room there, or set TMPDIR to another folder"
        raise Failure(f"Cannot write to {target}", error.strerror or str(error), remedy) from None
    return target


def with_weights_from(found: Found, folder: Path, scratch: Path) -> Found:
    """The model's index of weight files is used if `folder` has none. Its own tensors never are."""
    if found.gguf_files:
        why = f"{found.id} is a GGUF model, whose config and weights are in the same file"
        raise Failure("--weights-cache-override cannot be used", why, "Leave it out, and give --model-id that file")
    folder = folder.absolute()
    given = list_or_refuse(folder, "Give --weights-cache-override a folder that holds the weight files")
    if files.ADAPTER_CONFIG in given:
        why, remedy = "that flag takes only the model's own weights", "Give it as --model-id, or in --lora-adapters"
        raise Failure(f"{folder} (--weights-cache-override) holds a PEFT adapter", why, remedy)
    own_index = () if files.has_weights(given) else files.small_files(found.present)
    changes: dict[str, Path | None] = {name: None for name in found.present if _is_weights(name)}
    changes |= {name: found.folder / name for name in own_index if _is_weights(name)}
    changes |= {name: folder / name for name in given if _is_weights(name) and "/" not in name}
    merged = overlay(found.folder, scratch / "weights", changes)
    at_top = {name for name in given if "/" not in name} | set(filter(_is_weights, own_index))
    files.weight_files(f"{folder} (--weights-cache-override)", at_top, merged)
    return Found(found.id, merged, files.list_folder(merged), found.sha)


def _is_weights(name: str) -> bool:
    return name.removesuffix(".index.json").endswith(_TENSOR_SUFFIXES)
