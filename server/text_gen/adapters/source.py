"""From what the user called an adapter to a folder that holds it."""

import os
from pathlib import Path
from typing import NamedTuple

from text_gen.checkpoint import files
from text_gen.checkpoint.find import Found, Progress, locate
from text_gen.checkpoint.wanted import ONLY_ADAPTER
from text_gen.errors import Failure


class AdapterSource(NamedTuple):
    folder: Path
    # The path or the Hub id, as it was given.
    id: str
    sha: str | None

    @staticmethod
    def of(found: Found) -> "AdapterSource":
        return AdapterSource(found.folder, found.id, found.sha)

    @property
    def portable(self) -> str:
        """What names the same files on another host."""
        return f"{self.id}@{self.sha}" if self.sha else self.id


def find_adapter(source: str, cache: Path | None = None, progress: Progress | None = None) -> AdapterSource:
    """`source` is a folder, or a Hub id that may end in `@revision`. What the cache lacks is downloaded."""
    place, revision = source, ""
    if "@" in source and not os.path.lexists(os.path.expanduser(source)):  # noqa: PTH111
        place, _, revision = source.rpartition("@")
    path = Path(os.path.expanduser(place))  # noqa: PTH111
    if path.name in (files.ADAPTER_CONFIG, *files.ADAPTER_WEIGHTS):
        place = str(path.parent.absolute())
    elif place.lower().endswith(files.GGUF):
        why = "only adapters in peft's format are read, and they work on GGUF models too"
        raise Failure(f"{place} is a GGUF file", why, "Give the folder or the Hub id that it was converted from")
    try:
        return AdapterSource.of(locate(place, revision or None, cache, progress, wanted=ONLY_ADAPTER))
    except Failure as failure:
        remedy = failure.remedy.replace("Check --revision", "Check what follows the @")
        if failure.what.startswith("Cannot open the folder"):
            remedy = "Give the folder that peft's save_pretrained wrote, or a Hub id of the form owner/name"
        raise Failure(failure.what.replace("the model", "the adapter"), failure.why, remedy) from None
