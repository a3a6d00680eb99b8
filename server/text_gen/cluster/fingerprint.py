"""Tells whether two hosts hold the same model, by hashing every byte that shards read."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from text_gen import host
from text_gen.checkpoint import files
from text_gen.checkpoint.find import Progress
from text_gen.checkpoint.text import cannot_read
from text_gen.errors import Failure

# Pieces are hashed apart, so that one large file keeps several cores busy.
_PIECE_BYTES = 64 << 20
_READ_BYTES = 1 << 20
_MOST_THREADS = 16


def fingerprints(folder: Path, progress: Progress | None = None) -> dict[str, str]:
    """By file name. Reading the weights also brings them into the page cache, where the shards find them."""
    present = files.list_folder(folder)
    tokenizer = (files.TOKENIZER, *files.OLDER_TOKENIZER, *files.TOKENIZER_SETTINGS)
    names = [name for name in files.small_files(present) if name not in tokenizer]
    sizes = {name: _size(folder / name) for name in names + files.weight_files(str(folder), present, folder)}
    pieces = [(name, start) for name, size in sizes.items() for start in range(0, size, _PIECE_BYTES)]
    digests, done, total = {name: hashlib.sha256() for name in sizes}, 0, sum(sizes.values())
    with ThreadPoolExecutor(min(host.available_cpus(), _MOST_THREADS)) as pool:
        hashes = pool.map(lambda piece: _hash_piece(folder / piece[0], piece[1]), pieces)
        for (name, start), piece_hash in zip(pieces, hashes, strict=True):
            digests[name].update(piece_hash)
            done += min(_PIECE_BYTES, sizes[name] - start)
            if progress and total > _PIECE_BYTES:
                progress("Hashing the model's files", done, total)
    return {name: digest.hexdigest() for name, digest in digests.items()}


def require_same(folder: Path, first: dict[str, str], progress: Progress | None = None) -> None:
    found = fingerprints(folder, progress)
    if changed := sorted(name for name in first | found if first.get(name) != found.get(name)):
        raise Failure(
            "The model is not the one that the server started with",
            f"{folder} differs in {files.some(changed)}, and a request must get the same answer from every replica",
            "Give every host the same files. To serve new ones, start the server again",
        )


def require_same_adapters(found: Sequence[dict[str, str] | None], first: Sequence[dict[str, str] | None]) -> None:
    pairs = zip(found, first, strict=True)
    if changed := [own["name"] for own, other in pairs if own and other and own["fingerprint"] != other["fingerprint"]]:
        raise Failure(
            "The adapters are not those that the server started with",
            f"the files of {files.some(changed)} differ, and a request must get the same answer from every replica",
            "Give every host the same files. To serve new ones, start the server again",
        )


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise cannot_read(path, error) from None


def _hash_piece(path: Path, start: int) -> bytes:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            file.seek(start)
            for _ in range(_PIECE_BYTES // _READ_BYTES):
                digest.update(file.read(_READ_BYTES))
    except OSError as error:
        raise cannot_read(path, error) from None
    return digest.digest()
