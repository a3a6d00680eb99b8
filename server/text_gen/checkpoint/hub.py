"""Fetches a model from the Hugging Face Hub, or finds it in the cache when the Hub cannot be asked."""

import io
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import tqdm

from text_gen.checkpoint import files
from text_gen.errors import Failure

logger = logging.getLogger(__name__)

# Seconds to wait for the Hub's first answer. With a copy in the cache, it only says whether there is a newer one.
_PATIENCE = 15
_PATIENCE_WITH_COPY = 3


def fetch(
    model: str, revision: str | None, cache: Path | None, progress: Callable[[str, int, int], None] | None
) -> Path:
    """Returns a snapshot that holds every file needed. Its name is the commit."""
    cache = Path(cache or constants.HF_HUB_CACHE).expanduser().absolute()
    revision = revision or constants.DEFAULT_REVISION
    cached = None
    # What goes wrong here is the network, the Hub or the disk, and the client raises many unrelated types for them.
    try:
        cached = _cached(model, revision, cache)
        if cached and (constants.HF_HUB_OFFLINE or cached.name == revision):
            return cached
        info = HfApi().model_info(model, revision=revision, timeout=_PATIENCE_WITH_COPY if cached else _PATIENCE)
        present = {file.rfilename for file in info.siblings or []}

        def download(name: str, revision: str | None = info.sha) -> Path:
            bar = _reporter(f"Downloading {name}", progress) if progress else None
            return Path(hf_hub_download(model, name, revision=revision, cache_dir=cache, tqdm_class=bar))

        descriptive = files.descriptive_files(model, present)
        if up_to_date := cached is not None and cached.name == info.sha:
            logger.debug("The cache has the newest commit of %s", model)
        else:
            logger.info("Downloading %s to %s", model, cache)
        snapshot, *_ = (download(name).parent for name in descriptive)
        for name in files.weight_files(model, present, snapshot):
            download(name)
        if not up_to_date:
            # This points the branch at the commit. It comes last, so a broken-off update leaves the old copy in use.
            download(files.CONFIG, revision)
        return snapshot
    except Failure:
        raise
    except Exception as error:
        failure = _explain(error, model, revision, cache)
        if cached is None:
            raise failure from error
        logger.warning("Using the cached copy of %s, which may be out of date: %s", model, failure.why)
        return cached


def _cached(model: str, revision: str, cache: Path) -> Path | None:
    """The cache's snapshot of a revision, if it is complete."""
    config = try_to_load_from_cache(model, files.CONFIG, cache_dir=cache, revision=revision)
    if not isinstance(config, str):
        return None
    snapshot = Path(config).parent
    present = files.list_folder(snapshot)
    try:
        files.descriptive_files(model, present)
        files.weight_files(model, present, snapshot)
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
