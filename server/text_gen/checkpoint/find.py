"""From what the user called the model to a folder that holds it."""

import logging
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from text_gen.checkpoint import files
from text_gen.checkpoint.wanted import Wanted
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

    @property
    def tokenizer(self) -> Path:
        return self.folder / files.TOKENIZER

    def weight_files(self) -> list[str]:
        return files.weight_files(self.id, self.present, self.folder)

    def completed(self) -> "Found":
        """With the weights in its folder. That is an older commit's if the Hub becomes unreachable."""
        return _in_cache(self.id, self.download.finish(self.weight_files())) if self.download else self


def find(
    model: str, revision: str | None = None, cache: Path | None = None, *, trust_remote_code: bool = False
) -> Found:
    """`locate`, and then the weights too."""
    found = locate(model, revision, cache, wanted=Wanted(trust_remote_code=trust_remote_code))
    files.require_config(found.id, found.present, found.folder)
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
    """Takes `model` as a folder if there is one, else as a Hub id, and downloads the small files that the cache lacks.

    Without `progress`, the Hub client draws its own bars.
    """
    name = model.rstrip("/") or model
    # Unlike pathlib's, these two raise nothing for an unknown user or a forbidden parent.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.lexists(path) or not _HUB_ID.fullmatch(name):
        if revision is not None:
            logger.warning("Ignoring --revision, since %s is a path and not a Hub id", name)
        if not wanted.weights and path.name == files.TOKENIZER:
            path = path.parent
        remedy = "Give a folder that holds a model, or a Hub id of the form owner/name"
        return Found(name, path.absolute(), list_or_refuse(path.absolute(), remedy))

    # The Hub client takes longer to import than a small model does to load.
    from text_gen.checkpoint import hub

    begun = hub.begin(name, revision, cache, progress, wanted)
    if isinstance(begun, Path):
        found = _in_cache(name, begun)
    else:
        found = Found(name, begun.snapshot, begun.sizes.keys(), begun.snapshot.name, begun)
    if wanted.runs_code(found.present):
        logger.info("Trusting the code of %s at commit %s", name, found.sha)
    return found


def _in_cache(name: str, snapshot: Path) -> Found:
    return Found(name, snapshot, files.list_folder(snapshot), snapshot.name)


def list_or_refuse(folder: Path, remedy: str) -> set[str]:
    try:
        return files.list_folder(folder)
    except OSError as error:
        raise Failure(f"Cannot open the folder {folder}", (error.strerror or str(error)).lower(), remedy) from error
