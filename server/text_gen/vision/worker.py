"""The image encoder's process. It has a thread for each connection to its shard, and the first runs the tower."""

import os
import time
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Lock, Thread
from typing import TYPE_CHECKING, Any, NoReturn

from PIL import Image

from text_gen.errors import Failure
from text_gen.vision.decoding import decode
from text_gen.vision.messages import Encoded, NotEncoded, Request, Setup, StillWorking
from text_gen.vision.support import without_folder

if TYPE_CHECKING:
    from text_gen.vision.model import Embedder, Processor

_SECONDS_BETWEEN_REPORTS = 0.25


def serve(descriptors: list[int]) -> NoReturn:
    # When memory runs out, the kernel should take this process and not the shard.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    connections: list[Connection[Any, Any]] = [Connection(descriptor) for descriptor in descriptors]
    first, *others = connections
    worker = _Worker(first.recv(), first)
    for connection in others:
        Thread(target=worker.answer, args=[connection], daemon=True).start()
    worker.answer(first)


class _Worker:
    def __init__(self, setup: Setup, tower_connection: Connection) -> None:
        self._setup, self._tower_connection = setup, tower_connection
        self._importing, self._reported = Lock(), 0.0
        self._processor: Processor | None = None
        self._embedder: Embedder | None = None
        # Pillow has a guard of its own, for the frames that it allocates while it opens an animation.
        Image.MAX_IMAGE_PIXELS = setup.most_pixels
        # Clients' files must not fill the log.
        warnings.filterwarnings("ignore", module=r"PIL\.")

    def answer(self, connection: Connection) -> NoReturn:
        try:
            while True:
                try:
                    encoded, rows = self._encode(connection.recv())
                except (EOFError, ConnectionError):
                    os._exit(0)
                except NotEncoded as refusal:
                    connection.send(refusal)
                except Exception as error:
                    connection.send(NotEncoded(without_folder(_explain(error), self._setup.tower.config)))
                else:
                    connection.send(encoded)
                    connection.send_bytes(rows)
                    del rows
        finally:
            os._exit(1)

    def _encode(self, request: Request) -> tuple[Encoded, memoryview]:
        # Before the imports, which take seconds, so that a bad image is refused at once.
        image = decode(request.data, self._setup.most_pixels)
        processor = self._load_processor()
        encoded, inputs = processor.process(image, only_tokens=request.only_tokens)
        if request.only_tokens:
            return encoded, memoryview(b"")
        from text_gen.vision.model import Embedder

        setup = self._setup
        self._embedder = self._embedder or Embedder(
            setup.tower, processor.config, setup.device, setup.dtype, self._report
        )
        return encoded, self._embedder.embed(inputs).data.cast("B")

    def _load_processor(self) -> "Processor":
        with self._importing:
            if self._processor is None:
                from text_gen.vision.model import Processor

                self._processor = Processor(self._setup.tower)
            return self._processor

    def _report(self) -> None:
        if time.monotonic() - self._reported > _SECONDS_BETWEEN_REPORTS:
            self._reported = time.monotonic()
            self._tower_connection.send(StillWorking())
            if not self._tower_connection.recv():
                raise NotEncoded("its request has ended.")


def _explain(error: Exception) -> str:
    if isinstance(error, Failure):
        return str(error)
    if isinstance(error, MemoryError) or "out of memory" in str(error) or "can't allocate memory" in str(error):
        return "the server ran out of memory. Send a smaller image, or restart with a smaller cache."
    traceback.print_exception(error)
    first_line = str(error).partition("\n")[0][:200].rstrip(".")
    return f"{type(error).__name__}: {first_line}. The server's log has the traceback."
