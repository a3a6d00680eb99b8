"""Fetches a model from the Hugging Face Hub, or finds it in the cache when the Hub cannot be reached."""

import io
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from text_gen.checkpoint import files, hub_cache, ranges, remote_code
from text_gen.checkpoint.gguf.container import File, LocalFile
from text_gen.checkpoint.hub_requests import explain, is_unreachable, retried
from text_gen.checkpoint.tensors import Tensor, read_header
from text_gen.checkpoint.wanted import Wanted
from text_gen.errors import Failure

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Download:
    """One commit of a model, of which the cache has the small files."""

    model: str
    revision: str
    cache: Path
    progress: Callable[[str, int, int], None] | None
    # Its name is the commit.
    snapshot: Path
    # Of all the commit's files. Zero where the Hub does not say.
    sizes: dict[str, int]
    # A complete snapshot to fall back on.
    cached: Path | None

    def missing_bytes(self, names: list[str]) -> int:
        """Call `read_header` on each first, which finds those that the cache has from another commit."""
        return sum(self.sizes[name] for name in names if not (self.snapshot / name).exists())

    def read_header(self, name: str) -> dict[str, Tensor] | None:
        """None if that takes downloading the whole file."""
        if not (self.snapshot / name).exists():
            self._look_up(name)
        if (self.snapshot / name).exists():
            return read_header(self.snapshot / name)
        return ranges.read_header(self.model, self.snapshot.name, name, self.sizes[name]) if self.sizes[name] else None

    def open_gguf(self, name: str) -> File:
        """It and its reads raise `NoRanges` if they take downloading the whole file."""
        if not (self.snapshot / name).exists():
            self._look_up(name)
        if (self.snapshot / name).exists():
            return LocalFile(self.snapshot / name)
        if not self.sizes[name]:
            raise ranges.NoRanges
        return ranges.HubFile(self.model, self.snapshot.name, name, self.sizes[name])

    def finish(self, names: list[str]) -> Path:
        """Fetches these files too, and returns a complete snapshot."""
        try:
            if missing := [name for name in names if not (self.snapshot / name).exists()]:
                logger.info("Downloading %s to %s", self.model, self.cache)
            for name in missing:
                self.fetch(name)
        except Exception as error:
            return _fall_back(self.cached, error, explain(error, self.model, self.revision, self.cache), self.model)
        # It comes last, so a broken-off update leaves the old copy in use.
        if not self.cached or self.cached.name != self.snapshot.name:
            hub_cache.point(self.revision, self.snapshot)
        return self.snapshot

    def fetch(self, name: str) -> None:
        bar = _reporter(f"Downloading {name}", self.progress) if self.progress else None
        commit = self.snapshot.name
        retried(lambda _: hf_hub_download(self.model, name, revision=commit, cache_dir=self.cache, tqdm_class=bar))

    def _look_up(self, name: str) -> None:
        """Links the file if the cache has its content, and learns its size, which mirrors leave out of their list."""
        # Whatever stops this request, the download will explain.
        with suppress(Exception):
            file = hf_hub_download(self.model, name, revision=self.snapshot.name, cache_dir=self.cache, dry_run=True)
            self.sizes[name] = self.sizes[name] or file.file_size or 0
            if file.is_cached:
                self.fetch(name)


def begin(
    model: str,
    revision: str | None,
    cache: Path | None,
    progress: Callable[[str, int, int], None] | None,
    wanted: Wanted,
) -> Download | Path:
    """Fetches the small files. Returns a snapshot instead if that has all that is needed."""
    cache = Path(cache or constants.HF_HUB_CACHE).expanduser().absolute()
    is_chosen, revision = bool(revision), revision or constants.DEFAULT_REVISION
    cached, snapshot = None, None
    named = f"{model}:{wanted.gguf_type}" if wanted.gguf_type else model
    # Else the client tells the Hub what is installed here, and which tool started it.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    # TGI's own name for the token wins over the two that the client reads.
    if token := os.environ.get("HF_API_TOKEN"):
        os.environ["HF_TOKEN"] = token
    # What goes wrong here is the network, the Hub or the disk, and the client raises many unrelated types for them.
    try:
        cache, last = hub_cache.find_snapshot(model, revision, cache, wanted)
        listing = hub_cache.read_listing(model, last) if last else None
        lacking = wanted.lacking(last, listing) if last else []
        cached = None if lacking else last
        # A commit never changes, so once its list of files is known, the Hub has nothing to add.
        if cached and (constants.HF_HUB_OFFLINE or (cached.name == revision and listing)):
            return cached
        if last and constants.HF_HUB_OFFLINE:
            # This names the types that there are, if the one that is wanted is not among them.
            if listing:
                wanted.gguf_files(model, listing)
            raise _partial(named, last, lacking)
        info = retried(lambda wait: HfApi().model_info(model, revision=revision, files_metadata=True, timeout=wait))
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        snapshot = hub_cache.snapshot_folder(model, str(info.sha), cache)
        if cached == snapshot and wanted.lacking(snapshot, sizes):
            cached = None
        hub_cache.write_listing(snapshot, sizes)
        download = Download(model, revision, cache, progress, snapshot, sizes, cached)
        if wanted.takes_gguf(sizes):
            hub_cache.remove_abandoned(snapshot)
            # A cache that is read-only is reported when something has to be written.
            with suppress(OSError):
                snapshot.mkdir(parents=True, exist_ok=True)
            return download
        for name in wanted.small_files(sizes):
            download.fetch(name)
        hub_cache.remove_abandoned(snapshot)
        if not is_chosen and wanted.runs_code(sizes) and (known := last or hub_cache.newest_whole(snapshot.parent)):
            remote_code.require_unchanged(model, known, snapshot, is_borrowed=not wanted.tokenizer)
    except Failure:
        raise
    except Exception as error:
        # The Hub has confirmed this commit, and what could not be fetched is not needed for this start.
        if cached and cached == snapshot:
            return cached
        return _fall_back(cached, error, explain(error, model, revision, cache, named), model)
    is_whole = not wanted.weights and (files.has_tokenizer(sizes) or not wanted.tokenizer)
    return download.finish([]) if is_whole and snapshot.exists() else download


def _fall_back(cached: Path | None, error: Exception, failure: Failure, model: str) -> Path:
    if cached is None:
        raise failure
    if not is_unreachable(error):
        remedy = f"{failure.remedy}. To serve the cached commit {cached.name} as it is, set HF_HUB_OFFLINE=1"
        raise Failure(failure.what, failure.why, remedy)
    logger.warning(
        "The Hub cannot be reached, so the cached commit %s of %s is used, which may be out of date: %s",
        *(cached.name, model, failure.why.removeprefix("it is not a folder, and ")),
    )
    return cached


def _partial(model: str, snapshot: Path, lacking: list[str]) -> Failure:
    failure = explain(errors.OfflineModeIsEnabled(), model, snapshot.name, snapshot.parents[2])
    why = f"the cached copy of its commit {snapshot.name} lacks {files.some(lacking)}, and HF_HUB_OFFLINE is set"
    return Failure(failure.what, why, f"{failure.remedy} --revision {snapshot.name}")


def _reporter(task: str, progress: Callable[[str, int, int], None]) -> type[tqdm]:
    """A progress bar that reports in place of drawing."""

    class Reporter(tqdm):
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": False, "file": io.StringIO()})  # type: ignore[no-untyped-call]

        def display(self, *_: object, **__: object) -> None:
            if self.total:
                progress(task, int(self.n), int(self.total))

        # Without these two, a Xet download opens a second bar for the bytes on the wire.
        def update_transfer(self, *_: object) -> None: ...

        def set_transfer_postfix_str(self, *_: object, **__: object) -> None: ...

    return Reporter
