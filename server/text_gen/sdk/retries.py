"""When to send a request again that found the server full or not yet ready, and when to give up."""

import random
import time
from email.utils import mktime_tz, parsedate_tz

import httpx

from text_gen.sdk import wire

MAX_WAIT_SECONDS = 120.0
# For a `Retry-After` that is missing, unreadable or lower.
_LEAST_PAUSE_SECONDS = 1.0
# The most that is added to a pause, as a share of it, so that clients refused together do not come back together.
_JITTER = 0.25


class Retries:
    """The time that one request may spend being refused."""

    def __init__(self, max_wait: float) -> None:
        self._max_wait = max_wait
        self._since: float | None = None
        self.has_given_up = False

    def pause_after(self, reply: httpx.Response) -> float:
        """The seconds to wait after a failure that has been read. Raises its error if there is to be no other try."""
        error, header = wire.failure(reply), reply.headers.get("retry-after", "")
        is_passing = reply.status_code == httpx.codes.SERVICE_UNAVAILABLE and header
        if reply.status_code != httpx.codes.TOO_MANY_REQUESTS and not is_passing:
            raise error
        now, pause = time.monotonic(), max(_seconds(header), _LEAST_PAUSE_SECONDS)
        self._since = now if self._since is None else self._since
        if now + pause - self._since > self._max_wait:
            self.has_given_up = True
            error.add_note(f"Another try in {pause:g} s would pass max_wait, which is {self._max_wait:g} s.")
            raise error
        return pause * random.uniform(1, 1 + _JITTER)


def _seconds(retry_after: str) -> float:
    """A proxy may give a date."""
    if retry_after.isdecimal():
        return float(retry_after)
    date = parsedate_tz(retry_after)
    return mktime_tz(date) - time.time() if date else 0
