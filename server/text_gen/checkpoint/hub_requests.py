"""How long to wait for the Hub, and what its failures mean. None of it depends on what the cache holds."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from text_gen.errors import Failure

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

# Seconds before each further try, unless the Hub says how long to wait.
_PAUSES = (1, 2)
# The Hub counts requests over five minutes, so a wait that it asks for can be that long.
_MOST_ADVISED_SECONDS = 330
_MOST_ADVISED_TRIES = 5


def retried(request: Callable[[float], Result]) -> Result:
    """`request` is given its timeout. The client itself tries only once for a model's list of files."""
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    pauses, advised, has_timed_out = list(_PAUSES), list[float](), False
    while True:
        try:
            return request(3 * timeout if has_timed_out else timeout)
        except (httpx.TransportError, errors.HfHubHTTPError) as error:
            is_timeout = isinstance(error, httpx.TimeoutException)
            if not (is_unreachable(error) or _status(error) == 429) or (is_timeout and has_timed_out):
                raise
            has_timed_out |= is_timeout
            if (pause := _advised_pause(error)) is not None:
                advised.append(pause)
                if len(advised) > _MOST_ADVISED_TRIES or sum(advised) > _MOST_ADVISED_SECONDS:
                    raise
            elif pauses:
                pause = pauses.pop(0)
            else:
                raise
            cause = f"status {_status(error)}" if _status(error) else type(error).__name__
            # A short pause is not worth a line, but the user must learn why a start takes long.
            level = logging.WARNING if is_timeout or pause > max(_PAUSES) else logging.DEBUG
            logger.log(level, "A request to the Hub failed (%s). Trying again in %.0f s", cause, pause)
        time.sleep(pause)


def is_unreachable(error: BaseException) -> bool:
    """True if no working Hub answered. One that refuses, or asks us to slow down, has been reached."""
    error = _cause(error)
    if status := _status(error):
        return status >= 500 or status == 408
    # A proxy or a network's login page may answer in the Hub's place, with a page that is not JSON.
    return isinstance(error, httpx.TransportError | ConnectionError | TimeoutError | json.JSONDecodeError)


def _advised_pause(error: BaseException) -> float | None:
    if not isinstance(error, errors.HfHubHTTPError):
        return None
    headers = error.response.headers
    if (after := headers.get("Retry-After", "").strip()).isdecimal():
        return float(after)
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(after).timestamp() - time.time())
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else None


def _cause(error: BaseException) -> BaseException:
    """The client words a failed request for a file as a miss in the cache."""
    return error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def explain(error: BaseException, model: str, revision: str, cache: Path, named: str | None = None) -> Failure:
    """`named` is the model with its GGUF type, if it has one."""
    error = _cause(error)
    status = _status(error)
    if isinstance(error, errors.OfflineModeIsEnabled):
        why = f"it is not a folder, {cache} has no complete copy of its revision {revision}, and HF_HUB_OFFLINE is set"
        remedy = (
            f"Unset HF_HUB_OFFLINE, or fill the cache first with: text-gen-server download-weights {named or model}"
        )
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
