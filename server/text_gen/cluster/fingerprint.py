"""Tells whether two hosts hold the same model. Times differ between copies, and reading all weights takes minutes."""

import hashlib
from pathlib import Path

from text_gen.checkpoint import files
from text_gen.checkpoint.text import cannot_read
from text_gen.errors import Failure

_PIECES = 64
_PIECE_BYTES = 16 << 10


def fingerprints(folder: Path) -> dict[str, str]:
    """Of the files that shards read, by name."""
    present = files.list_folder(folder)
    small = [name for name in files.small_files(present) if name.endswith((".py", ".index.json"))]
    small += [name for name in (files.CONFIG, "generation_config.json") if name in present]
    return {name: _sample(folder / name) for name in small + files.weight_files(str(folder), present, folder)}


def require_same(folder: Path, first: dict[str, str]) -> None:
    found = fingerprints(folder)
    if changed := sorted(name for name in first | found if first.get(name) != found.get(name)):
        raise Failure(
            "The model is not the one that the server started with",
            f"{folder} differs in {files.some(changed)}, and a request must get the same answer from every replica",
            "Give every host the same files. To serve new ones, start the server again",
        )


def _sample(path: Path) -> str:
    """Covers the size, all of a file of up to 1 MiB, and that much of a larger one, in even steps."""
    try:
        size = path.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _PIECES, _PIECE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_PIECE_BYTES))
    except OSError as error:
        raise cannot_read(path, error) from None
    return digest.hexdigest()
