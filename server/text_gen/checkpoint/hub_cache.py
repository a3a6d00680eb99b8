"""What the Hub client leaves undone in its cache, where a model has `blobs`, `refs` and `snapshots` side by side."""

import os
import time
from contextlib import suppress
from pathlib import Path

# A download that has written nothing for this long has no process any more.
_ABANDONED_SECONDS = 600


def point(revision: str, snapshot: Path) -> None:
    """Makes a branch or tag mean this snapshot. The client would ask the Hub again, which may have moved on."""
    if revision == snapshot.name:
        return
    ref = snapshot.parents[1] / "refs" / revision
    draft = ref.with_name(f"{ref.name}.{os.urandom(4).hex()}.tmp")
    # The snapshot serves this start also from a cache that is read-only.
    with suppress(OSError):
        ref.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(snapshot.name)
        draft.replace(ref)


def remove_abandoned(snapshot: Path) -> None:
    """The client never resumes a killed download, and names each try anew, so restarts would fill the disk."""
    for part in (snapshot.parents[1] / "blobs").glob("*.????????.incomplete"):
        with suppress(OSError):
            if time.time() - part.stat().st_mtime > _ABANDONED_SECONDS:
                part.unlink()
