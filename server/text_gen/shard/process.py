"""From a model's folder to a listening shard."""

import sys
import time
from pathlib import Path
from typing import NoReturn

from text_gen import events, host
from text_gen.backends.loading import Progress
from text_gen.checkpoint.config import Config, end_of_sequence_ids
from text_gen.layers.split import Rank
from text_gen.options import GpuOptions, Quantize
from text_gen.shard.backend import Place, load_backend
from text_gen.shard.service import Service


def serve(
    folder: Path,
    *,
    rank: int,
    world_size: int,
    socket: Path | None,
    ip: str | None,
    meeting_file: Path,
    device: str,
    dtype: str | None,
    shared_memory_fd: int | None,
    gpu: GpuOptions,
    quantize: Quantize | None = None,
    trust_remote_code: bool = False,
) -> NoReturn:
    """Listens on `ip` if there is no `socket`, for callers with the secret that comes on standard input."""
    config = Config.read(folder)
    end_ids = end_of_sequence_ids(config)
    place = Place(Rank(rank, world_size), host.uses_gpu(device), shared_memory_fd, meeting_file, gpu)
    backend = load_backend(
        config, place, dtype, _progress_events(), quantize=quantize, trust_remote_code=trust_remote_code
    )

    service = Service(backend, end_ids, leads=rank == 0)
    address = service.listen(socket) if socket else service.listen_on_tcp(str(ip), sys.stdin.read().strip())
    events.emit("listening", address=address)
    service.wait()


def _progress_events() -> Progress:
    last = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal last
        if done == total or time.monotonic() - last > 0.1:
            last = time.monotonic()
            events.progress("Loading weights", done, total)

    return report
