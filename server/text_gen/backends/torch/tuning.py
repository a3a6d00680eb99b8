"""Autotuning: times the candidates for a kernel on this GPU during a start, and remembers the fastest on disk."""

import hashlib
import logging
import math
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import torch

from text_gen import host
from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.kernel_cache import kernel_cache

logger = logging.getLogger(__name__)

Candidate = TypeVar("Candidate")

_REPEATS = 7
# A later candidate must be this much faster, so that noise seldom decides.
_MARGIN = 0.98
# About the most that a GPU reads.
_BYTES_A_SECOND = 5e12

_chosen: dict[Hashable, Any] = {}
_is_finished = _is_postponed = False


def fastest(
    specs: Specs, key: Hashable, candidates: Sequence[Candidate], run: Callable[[Candidate], object]
) -> Candidate:
    """The candidate with which `run` takes the GPU the least time. `key` names the kernel and its shapes.

    `run` is called many times, from several threads, so it must only write its own output. The `repr` of the key and
    of each candidate must be the same in every process. The first candidate must work on every GPU: it is the choice
    where nothing can be timed. Any other is passed over if it does not compile or fit.
    """
    if key in _chosen:
        return _chosen[key]  # type: ignore[no-any-return]
    if len(candidates) == 1 or not specs.can_time or _is_finished or torch.cuda.is_current_stream_capturing():
        return candidates[0]
    with suppress(KeyError):
        _chosen[key] = best = {repr(own): own for own in candidates}[recall(specs, (key, candidates))]
        return best
    best, least, usable = candidates[0], math.inf, _compiled(candidates, run)
    if _is_postponed:
        return best
    for candidate in usable:
        if (seconds := gpu_seconds(partial(run, candidate))) < least * _MARGIN:
            best, least = candidate, seconds
    logger.debug("For %s the fastest is %s, at %.1f microseconds", key, best, least * 1e6)
    remember(specs, (key, candidates), repr(best))
    _chosen[key] = best
    return best


def recall(specs: Specs, key: object) -> str:
    """What an earlier start remembered on this GPU and with this software, or else nothing."""
    try:
        return _file(specs, key).read_text()
    except (OSError, UnicodeError):
        return ""


def remember(specs: Specs, key: object, choice: str) -> None:
    # A file that is cut short names no candidate, and only costs the timing again.
    with suppress(OSError):
        (file := _file(specs, key)).parent.mkdir(exist_ok=True)
        file.write_text(choice)


@contextmanager
def postponed() -> Iterator[None]:
    """Candidates are compiled but not timed, since other threads would disturb that."""
    global _is_postponed
    _is_postponed = True
    try:
        yield
    finally:
        _is_postponed = False


def finish() -> None:
    """Nothing is timed from now on, since a step must never wait for that."""
    global _is_finished
    _is_finished = True


def gpu_seconds(work: Callable[[], object]) -> float:
    """The median, with a cold L2 cache as in a real step, and without the host's time for the launches."""
    began = time.perf_counter()
    work()
    launching = time.perf_counter() - began
    # Reading it empties the cache, and keeps the GPU busy until all of `work` is queued behind it.
    filler = torch.empty(torch.cuda.get_device_properties(None).L2_cache_size, device="cuda")
    reads = 1 + min(math.ceil(launching * _BYTES_A_SECOND / filler.nbytes), 32)
    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPEATS)]  # type: ignore[no-untyped-call]
    for before, after in marks:
        for _ in range(reads):
            filler.sum()
        before.record()
        work()
        after.record()
    torch.cuda.synchronize()
    return statistics.median(float(before.elapsed_time(after)) for before, after in marks) / 1e3


def _compiled(candidates: Sequence[Candidate], run: Callable[[Candidate], object]) -> list[Candidate]:
    """Those that run. Compiling takes far longer than timing, and most of it can go on side by side."""
    stream = torch.cuda.current_stream()

    def attempt(index: int) -> bool:
        torch.cuda.set_stream(stream)
        try:
            run(candidates[index])
        except Exception as error:
            if index == 0 or isinstance(error, torch.AcceleratorError):
                raise
            logger.debug("Passing over %s: %s", candidates[index], error)
            return False
        return True

    with ThreadPoolExecutor(min(len(candidates), host.available_cpus())) as pool:
        works = list(pool.map(attempt, range(len(candidates))))
    return [candidate for candidate, is_usable in zip(candidates, works, strict=True) if is_usable]


def _file(specs: Specs, key: object) -> Path:
    name = hashlib.sha256(repr((specs, _software(), key)).encode()).hexdigest()[:32]
    return kernel_cache() / "text-gen-tuning" / name


@cache
def _software() -> tuple[str, ...]:
    """A choice holds until a library or one of our kernels changes."""
    sources = sorted(Path(__file__).with_name("kernels").glob("*.py"))
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    return torch.__version__, *(own.version for own in metadata.distributions(name="triton")), digest
