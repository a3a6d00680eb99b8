"""Fetches a model from the Hugging Face Hub, or finds it in the cache when the Hub cannot be asked."""

import io
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import tqdm

from text_gen.checkpoint import files, hub_cache, ranges
from text_gen.checkpoint.tensors import Tensor, parse_header, read_header
from text_gen.errors import Failure

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

# Seconds to wait for the Hub's first answer. With a copy in the cache, it only says whether there is a newer one.
_PATIENCE = 15
_PATIENCE_WITH_COPY = 3
# Seconds before each further try.
_PAUSES = (1, 2)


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
        return sum(self._size(name) for name in names if not (self.snapshot / name).exists())

    def read_header(self, name: str) -> dict[str, Tensor] | None:
        """None if that takes downloading the whole file."""
        if (self.snapshot / name).exists():
            return read_header(self.snapshot / name)
        if not (size := self._size(name)):
            return None
        try:
            with ranges.open_url(self._url(name), size) as stream:
                return parse_header(Path(self.model, name), stream)
        except ranges.NoRanges:
            return None

    def finish(self, names: list[str]) -> Path:
        """Fetches these files too, and returns a complete snapshot."""
        try:
            if missing := [name for name in names if not (self.snapshot / name).exists()]:
                logger.info("Downloading %s to %s", self.model, self.cache)
            for name in missing:
                self.fetch(name)
        except Exception as error:
            return _fall_back(self.cached, _explain(error, self.model, self.revision, self.cache), self.model)
        # It comes last, so a broken-off update leaves the old copy in use.
        if not self.cached or self.cached.name != self.snapshot.name:
            hub_cache.point(self.revision, self.snapshot)
        return self.snapshot

    def fetch(self, name: str) -> Path:
        """Returns the snapshot that has the file."""
        bar = _reporter(f"Downloading {name}", self.progress) if self.progress else None
        commit = self.snapshot.name
        path = _retried(
            lambda: hf_hub_download(self.model, name, revision=commit, cache_dir=self.cache, tqdm_class=bar)
        )
        return Path(path).parents[name.count("/")]

    def _url(self, name: str) -> str:
        return hf_hub_url(self.model, name, revision=self.snapshot.name)

    def _size(self, name: str) -> int:
        """Mirrors list files without their sizes. Whatever stops this request, the download will explain."""
        if not self.sizes[name]:
            with suppress(Exception):
                self.sizes[name] = get_hf_file_metadata(self._url(name), timeout=_PATIENCE).size or 0
        return self.sizes[name]


def begin(
    model: str,
    revision: str | None,
    cache: Path | None,
    progress: Callable[[str, int, int], None] | None,
    *,
    tokenizer_only: bool = False,
) -> Download | Path:
    """Fetches the small files. Returns a snapshot instead if that has all that is needed."""
    cache = Path(cache or constants.HF_HUB_CACHE).expanduser().absolute()
    revision = revision or constants.DEFAULT_REVISION
    cached = None
    # Else the client tells the Hub what is installed here, and which tool started it.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    # TGI's own name for the token wins over the two that the client reads.
    if token := os.environ.get("HF_API_TOKEN"):
        os.environ["HF_TOKEN"] = token
    # What goes wrong here is the network, the Hub or the disk, and the client raises many unrelated types for them.
    try:
        cached = _cached(model, revision, cache, tokenizer_only=tokenizer_only)
        # In one volume, TGI kept models at the top up to 2.2, and under hub/ from then on.
        other = cache.parent if cache.name == "hub" else cache / "hub"
        with suppress(OSError):
            if not cached and (cached := _cached(model, revision, other, tokenizer_only=tokenizer_only)):
                cache = other
        is_pinned = cached and cached.name == revision and files.has_tokenizer(files.list_folder(cached))
        if cached and (constants.HF_HUB_OFFLINE or is_pinned):
            return cached
        ask = partial(HfApi().model_info, model, revision=revision, files_metadata=True)
        info = ask(timeout=_PATIENCE_WITH_COPY) if cached else _retried(lambda: ask(timeout=_PATIENCE))
        sizes, commit = {file.rfilename: file.size or 0 for file in info.siblings or []}, str(info.sha)
        download = Download(model, revision, cache, progress, cache / commit, sizes, cached)
        for name in files.small_files(sizes):
            download = replace(download, snapshot=download.fetch(name))
        if files.small_files(sizes):
            hub_cache.remove_abandoned(download.snapshot)
    except Exception as error:
        return _fall_back(cached, _explain(error, model, revision, cache), model)
    return download.finish([]) if tokenizer_only and files.has_tokenizer(sizes) else download


def _retried(request: Callable[[], Result]) -> Result:
    """The client tries only once for a model's list of files, and for a file's content after a server's error."""
    for pause in _PAUSES:
        try:
            return request()
        except errors.HfHubHTTPError as error:
            if error.response.status_code < 500:
                raise
        time.sleep(pause)
    return request()


def _fall_back(cached: Path | None, failure: Failure, model: str) -> Path:
    if cached is None:
        raise failure
    logger.warning("Using the cached copy of %s, which may be out of date: %s", model, failure.why)
    return cached


def _cached(model: str, revision: str, cache: Path, *, tokenizer_only: bool) -> Path | None:
    """The cache's snapshot of a revision, if it is complete."""
    names = (files.TOKENIZER, *files.OLDER_TOKENIZER) if tokenizer_only else (files.CONFIG,)
    hits = (try_to_load_from_cache(model, name, cache_dir=cache, revision=revision) for name in names)
    snapshot = next((Path(hit).parent for hit in hits if isinstance(hit, str)), None)
    if snapshot and not tokenizer_only:
        try:
            files.weight_files(model, files.list_folder(snapshot), snapshot)
        except Failure:
            return None
    return snapshot


def _explain(error: BaseException, model: str, revision: str, cache: Path) -> Failure:
    # The client words a failed request for a file as a miss in the cache.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.OfflineModeIsEnabled):
        why = f"it is not a folder, {cache} has no complete copy of its revision {revision}, and HF_HUB_OFFLINE is set"
        remedy = f"Unset HF_HUB_OFFLINE, or fill the cache first with: text-gen-server download-weights {model}"
    elif isinstance(error, errors.HFValidationError):
        why, remedy = "it is neither a folder nor a valid Hub id", "Check the spelling"
    elif isinstance(error, errors.RevisionNotFoundError):
        why, remedy = f"it has no branch, tag or commit {revision}", "Check --revision"
    elif isinstance(error, errors.GatedRepoError):
        why = "the model is gated, and " + ("needs a valid token" if status == 401 else "access has not been granted")
        remedy = f"Ask for access at {constants.ENDPOINT}/{model}, and set HF_TOKEN to a token of that account"
    elif status == 401:
        # Without a token the Hub does not say whether a model is private or does not exist.
        why = "it is not a folder, and the Hub either has no such model or needs a valid token for it"
        remedy = "Check the spelling; for a private model, set HF_TOKEN"
    elif status == 403:
        why, remedy = "it is not a folder, and the Hub has not granted access", "Check the name and HF_TOKEN's rights"
    elif status == 404:
        why, remedy = "it is not a folder, and the Hub has no such model", "Check the spelling"
    elif status == 429:
        why = "the Hub has had too many requests from this account or address"
        remedy = "Try again later. With HF_TOKEN set, its limits are higher"
    elif status is not None:
        why, remedy = f"the Hub answered with status {status}", "Try again later"
    elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        why = f"the cache {cache} cannot be used ({error.strerror})"
        remedy = "Make room or allow writing there, or choose another with --huggingface-hub-cache"
    else:
        why = f"it is not a folder, and the request to {constants.ENDPOINT} failed ({type(error).__name__}: {error})"
        remedy = "Check the network and proxy settings, or give a folder that holds the model"
    return Failure(f"Cannot get the model {model}", why, remedy)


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
