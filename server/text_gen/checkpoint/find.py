"""From what the user called the model to a folder that holds it."""

import logging
import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from text_gen.checkpoint import files
from text_gen.checkpoint.gguf import file_names
from text_gen.checkpoint.gguf.container import MAGIC, OLDER_MAGICS
from text_gen.checkpoint.wanted import Wanted, list_snapshot
from text_gen.errors import Failure

if TYPE_CHECKING:
    from text_gen.checkpoint.hub import Download

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_WHOLE_MODEL = Wanted()
# Is given a task, and its bytes done and in all.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Found:
    id: str
    """The name that clients see."""
    folder: Path
    present: Collection[str]
    """The names of the model's files, downloaded or not."""
    sha: str | None = None
    """The Hub commit, where there is one."""
    download: "Download | None" = None
    """What is left to do, if the folder may have only the small files."""
    gguf_files: tuple[str, ...] = ()
    """If the model is a GGUF. `gguf.folder.unpacked` then gives it a config and a tokenizer."""
    wanted: Wanted = _WHOLE_MODEL

    @property
    def path(self) -> Path:
        """What names this model to `--model-id`."""
        return self.folder / self.gguf_files[0] if self.gguf_files else self.folder

    @property
    def tokenizer(self) -> Path:
        return self.folder / files.TOKENIZER

    def weight_files(self) -> list[str]:
        if self.gguf_files:
            return files.require_whole_set(self.id, self.present, list(self.gguf_files))
        return files.weight_files(self.id, self.present, self.folder)

    def completed(self) -> "Found":
        """With the weights in its folder. That is an older commit's if the Hub becomes unreachable."""
        if not self.download:
            return self
        is_whole = files.is_only_adapter(self.present) and not self.gguf_files
        return _in_cache(self.id, self.download.finish([] if is_whole else self.weight_files()), self.wanted)


def find(
    model: str, revision: str | None = None, cache: Path | None = None, *, trust_remote_code: bool = False
) -> Found:
    """`locate`, and then the weights too."""
    return with_weights(locate(model, revision, cache, wanted=Wanted(trust_remote_code=trust_remote_code)))


def with_weights(found: Found) -> Found:
    if not found.gguf_files:
        files.require_config(found.id, found.present)
    found.weight_files()
    return found.completed()


def locate(
    model: str,
    revision: str | None = None,
    cache: Path | None = None,
    progress: Progress | None = None,
    *,
    wanted: Wanted = _WHOLE_MODEL,
) -> Found:
    """Takes `model` as a path if there is one, else as a Hub id, and downloads the small files that the cache lacks.

    `:TYPE` after a folder or a Hub id chooses among its GGUF files. Without `progress`, the Hub client draws its
    own bars.
    """
    name = place = model.rstrip("/") or model
    # Unlike pathlib's, these two raise nothing for an unknown user or a forbidden parent.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    before, _, after = name.rpartition(":")
    if not os.path.lexists(path) and before and after:
        folder = Path(os.path.expanduser(before))  # noqa: PTH111
        if os.path.isdir(folder) or _HUB_ID.fullmatch(before):  # noqa: PTH112
            place, path, wanted = before, folder, replace(wanted, gguf_type=after)
    if os.path.lexists(path) or not _HUB_ID.fullmatch(place) or _is_missing_file(place, path):
        if revision is not None:
            logger.warning("Ignoring --revision, since %s is a path and not a Hub id", name)
        if not wanted.weights and path.name == files.TOKENIZER:
            path = path.parent
        return _on_disk(name, place, path.absolute(), wanted)

    # The Hub client takes longer to import than a small model does to load.
    from text_gen.checkpoint import hub

    begun = hub.begin(place, revision, cache, progress, wanted)
    if isinstance(begun, Path):
        found = _in_cache(name, begun, wanted)
    else:
        names = begun.sizes.keys()
        found = Found(name, begun.snapshot, names, begun.snapshot.name, begun, wanted.gguf_files(place, names), wanted)
    if wanted.runs_code(found.present) and not found.gguf_files:
        logger.info("Trusting the code of %s at commit %s", name, found.sha)
    return found


def _is_missing_file(name: str, path: Path) -> bool:
    """`models/tiny.gguf` could be a Hub id too, but is not taken for one where there is a folder `models`."""
    return name.endswith(files.GGUF) and os.path.isdir(path.parent)  # noqa: PTH112


def _on_disk(name: str, place: str, path: Path, wanted: Wanted) -> Found:
    if not wanted.gguf_type and _is_gguf_file(path):
        names = file_names.split_set(path.name)
        present = {name for name in names if name == path.name or os.path.exists(path.with_name(name))}  # noqa: PTH110
        return Found(name, path.parent, present, gguf_files=tuple(names))
    present = list_or_refuse(path, "Give a folder that holds a model, a GGUF file, or a Hub id of the form owner/name")
    return Found(name, path, present, gguf_files=wanted.gguf_files(place, present, has_default=False))


def _is_gguf_file(path: Path) -> bool:
    """By its name, so that a damaged or a missing one is called that, or else by its first bytes."""
    with suppress(OSError):
        if path.suffix.lower() == files.GGUF:
            return not path.is_dir()
        if path.is_file():
            with path.open("rb") as stream:
                return stream.read(4) in (MAGIC, *OLDER_MAGICS)
    return False


def _in_cache(name: str, snapshot: Path, wanted: Wanted) -> Found:
    present = list_snapshot(snapshot)
    return Found(name, snapshot, present, snapshot.name, gguf_files=wanted.gguf_files(name, present))


def list_or_refuse(folder: Path, remedy: str) -> set[str]:
    try:
        return files.list_folder(folder)
    except OSError as error:
        raise Failure(f"Cannot open the folder {folder}", (error.strerror or str(error)).lower(), remedy) from error
