"""What the Hub client leaves undone in its cache, where a model has `blobs`, `refs` and `snapshots` side by side."""

import json
import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, get_cached_repo_tree
from huggingface_hub.file_download import repo_folder_name

from text_gen.checkpoint.wanted import Wanted

# A download that has written nothing for this long has no process any more.
_ABANDONED_SECONDS = 600


def snapshot_folder(model: str, commit: str, cache: Path) -> Path:
    return cache / repo_folder_name(repo_id=model, repo_type="model") / "snapshots" / commit


def find_snapshot(model: str, revision: str, cache: Path, wanted: Wanted) -> tuple[Path, Path | None]:
    """The cache to use, and the snapshot that the revision last meant there, whether or not that is complete."""
    own = _snapshot(model, revision, cache)
    if own and not wanted.lacking(own, None):
        return cache, own
    # In one volume, TGI kept models at the top up to 2.2, and under hub/ from then on.
    other = cache.parent if cache.name == "hub" else cache / "hub"
    with suppress(OSError):
        if (found := _snapshot(model, revision, other)) and not wanted.lacking(found, None):
            return other, found
    return cache, own


def _snapshot(model: str, revision: str, cache: Path) -> Path | None:
    snapshot = snapshot_folder(model, revision, cache)
    if (ref := snapshot.parents[1] / "refs" / revision).is_file():
        snapshot = snapshot_folder(model, ref.read_text().strip(), cache)
    return snapshot if snapshot.parent.name == "snapshots" and snapshot.is_dir() else None


def newest_whole(snapshots: Path) -> Path | None:
    """Of a model's snapshots, the last one that was downloaded with its weights, under whatever revision."""
    whole = [snapshot for snapshot in snapshots.glob("*/") if not Wanted().lacking(snapshot, None)]
    return max(whole, key=lambda snapshot: snapshot.stat().st_mtime_ns, default=None)


def read_listing(model: str, snapshot: Path) -> list[str] | None:
    """The names of all the commit's files, if `write_listing` or the client's `snapshot_download` has kept them."""
    with suppress(OSError, ValueError):
        return list(json.loads(_listing_path(snapshot).read_bytes()))
    with suppress(errors.CachedRepoTreeNotFoundError):
        tree = get_cached_repo_tree(model, revision=snapshot.name, cache_dir=snapshot.parents[2])
        return [file.path for file in tree]
    return None


def write_listing(snapshot: Path, names: Collection[str]) -> None:
    """Without it, a file that was never fetched looks like one that the commit does not have."""
    _write(_listing_path(snapshot), json.dumps(sorted(names)))


def _listing_path(snapshot: Path) -> Path:
    return snapshot.parents[1] / "listings" / f"{snapshot.name}.json"


def point(revision: str, snapshot: Path) -> None:
    """Makes a branch or tag mean this snapshot. The client would ask the Hub again, which may have moved on."""
    if revision != snapshot.name:
        _write(snapshot.parents[1] / "refs" / revision, snapshot.name)


def _write(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")
    # The snapshot serves this start also from a cache that is read-only.
    with suppress(OSError):
        if not path.exists() or path.read_bytes() != text.encode():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(text)
            draft.replace(path)


def remove_abandoned(snapshot: Path) -> None:
    """The client never resumes a killed download, and names each try anew, so restarts would fill the disk."""
    for part in (snapshot.parents[1] / "blobs").glob("*.????????.incomplete"):
        with suppress(OSError):
            if time.time() - part.stat().st_mtime > _ABANDONED_SECONDS:
                part.unlink()
