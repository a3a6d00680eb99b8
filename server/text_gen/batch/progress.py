"""What a job shows on standard error: a bar on a terminal, and elsewhere a line now and then, which suits a log."""

import sys
import time

from tqdm import tqdm

from text_gen.batch.results import Result

_LOG_SECONDS = 10
# The output has them all.
MOST_REPORTS = 100


def say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


class Faults:
    """Reports lines by their number."""

    def __init__(self) -> None:
        self.count = 0

    def report(self, number: int, message: str) -> None:
        self.count += 1
        if self.count <= MOST_REPORTS:
            # A message can quote a request, which must not reach the terminal as commands.
            say(f"Line {number}: " + "".join(one if one.isprintable() else ascii(one)[1:-1] for one in message[:1000]))
        elif self.count == MOST_REPORTS + 1:
            say("More lines have failed. Each is in the output, with its error")


class Progress:
    def __init__(self, done: int, total: int) -> None:
        self._bar = tqdm(initial=done, total=total, unit=" requests", smoothing=0, leave=False, disable=None)
        self._first, self._done, self._total = done, done, total
        self._began = self._logged = time.monotonic()
        self._generated = self._prompt = self._cached = 0

    def close(self) -> None:
        self._bar.close()

    def count(self, result: Result) -> None:
        body = result.reply.body if result.reply else None
        usage = (body.get("usage") if isinstance(body, dict) else None) or {}
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        self._generated += usage.get("completion_tokens") or usage.get("output_tokens") or 0
        self._prompt += usage.get("prompt_tokens") or usage.get("input_tokens") or 0
        self._cached += details.get("cached_tokens") or 0
        self._done += 1
        now = time.monotonic()
        rate = f"{self._generated / (now - self._began):,.0f} tokens/s"
        if not self._bar.disable:
            self._bar.set_postfix_str(rate, refresh=False)
            self._bar.update()
        elif now - self._logged >= _LOG_SECONDS:
            self._logged = now
            left = tqdm.format_interval((now - self._began) / (self._done - self._first) * (self._total - self._done))
            say(f"{self._done:,} of {self._total:,} requests are done, at {rate}. About {left} is left")

    def summary(self) -> str:
        return (
            f"Generated {self._generated:,} tokens in {tqdm.format_interval(time.monotonic() - self._began)}. "
            f"The prefix cache had {self._cached:,} of the {self._prompt:,} prompt tokens"
        )
