"""From what the user called the model to a folder that holds it."""

import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from text_gen.checkpoint import files
from text_gen.errors import Failure

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Found:
    id: str
    """The name that clients see."""
    folder: Path
    sha: str | None = None
    """The Hub commit, where there is one."""

    @property
    def tokenizer(self) -> Path:
        return self.folder / files.TOKENIZER


def find(
    model: str,
    revision: str | None = None,
    cache: Path | None = None,
    progress: Callable[[str, int, int], None] | None = None,
) -> Found:
    """Takes `model` as a folder if there is one, else as a Hub id, and downloads what the cache lacks.

    `progress` is given a task and its bytes done and in all. Without it, the Hub client draws its own bars.
    """
    name = model.rstrip("/") or model
    # Unlike pathlib's, these two raise nothing for an unknown user or a forbidden parent.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.lexists(path) or not _HUB_ID.fullmatch(name):
        if revision is not None:
            logger.warning("Ignoring --revision, since %s is a path and not a Hub id", name)
        return Found(name, _local(path.absolute()))

    # The Hub client takes longer to import than a small model does to load.
    from text_gen.checkpoint import hub

    snapshot = hub.fetch(name, revision, cache, progress)
    return Found(name, snapshot, sha=snapshot.name)


def _local(folder: Path) -> Path:
    try:
        present = files.list_folder(folder)
    except OSError as error:
        remedy = "Give a folder that holds a model, or a Hub id of the form owner/name"
        raise Failure(f"Cannot open the folder {folder}", (error.strerror or str(error)).lower(), remedy) from error
    files.descriptive_files(str(folder), present)
    files.weight_files(str(folder), present, folder)
    return folder
