"""Encodes a shard's images in a child process, which starts with the first of them.

So a shard on a CPU never imports torch, its steps never wait for the GIL, and a decoder that crashes or hangs, or a
lack of memory, fails only that image.
"""

import logging
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Lock

from text_gen import host
from text_gen.vision.messages import Encoded, NotEncoded, Request, Setup, StillWorking

logger = logging.getLogger(__name__)

# The tower reports between its layers, so this bounds an import, the decoding of a file, or one layer.
SILENT_SECONDS = 120
# Each may hold the largest image's pixels a few times over.
_MOST_DECODERS = 4


class _Ended(Exception):
    """The process ended during a call, or before it."""


def _pipe() -> tuple[Connection, Connection]:
    """A photo is larger than a socket's buffer. So the first end raises `BlockingIOError` if a message stalls."""
    ours, theirs = socket.socketpair()
    for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
        ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(int(SILENT_SECONDS * 1e6), 10**6)))
    return Connection(ours.detach()), Connection(theirs.detach())


class _Process:
    def __init__(self, setup: Setup, connections: int) -> None:
        self.connections, theirs = zip(*(_pipe() for _ in range(connections)), strict=True)
        descriptors = [one.fileno() for one in theirs]
        environment = {
            "TEXT_GEN_PARENT": str(os.getpid()),
            "OMP_NUM_THREADS": str(host.available_cpus()),
            # Threads that spin would keep the cores from the shard's.
            "OMP_WAIT_POLICY": "PASSIVE",
            # Some images turn TF32 on, which would leave float32 with 10 bits.
            "NVIDIA_TF32_OVERRIDE": "0",
            # malloc gives blocks this large back to the system, so a huge image leaves nothing behind.
            "PILLOW_BLOCK_SIZE": "64m",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "TRANSFORMERS_VERBOSITY": "error",
        }
        self.child = subprocess.Popen(
            [sys.executable, "-P", "-m", "text_gen", "encode-images", *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            # The shard's own output is its events.
            stdout=subprocess.DEVNULL,
            pass_fds=descriptors,
            env=os.environ | environment,
        )
        for one in theirs:
            one.close()
        with suppress(OSError):
            self.connections[0].send(setup)

    def end(self) -> str:
        """Returns how it ended."""
        self.child.kill()
        status = self.child.wait()
        return signal.strsignal(-status) or f"signal {-status}" if status < 0 else f"exit status {status}"


class Encoder:
    """Any thread may call it. One image at a time goes through the tower, and a few are measured beside that."""

    def __init__(self, setup: Setup, row_width: int) -> None:
        self._setup, self._row_width = setup, row_width
        self._process: _Process | None = None
        self._starting, self._retrying = Lock(), Lock()
        # The kernel kills a child when the thread that started it ends, so that thread must last.
        self._parent = ThreadPoolExecutor(1, "parent of the image encoder")
        self._connections = 1 + min(_MOST_DECODERS, host.available_cpus())
        # The numbers of the idle connections, by `only_tokens`.
        self._idle: dict[bool, SimpleQueue[int]] = {False: SimpleQueue(), True: SimpleQueue()}
        for number in range(self._connections):
            self._idle[number > 0].put(number)

    def encode(self, data: bytes, *, only_tokens: bool, is_wanted: Callable[[], bool] = lambda: True) -> Encoded:
        """Raises `BadImage`, or `NotEncoded` if the fault is not the image's. The next call may succeed."""
        request, number = Request(data, only_tokens), self._idle[only_tokens].get()
        try:
            if not is_wanted():
                raise NotEncoded("its request has ended.")
            with suppress(_Ended):
                return self._call(number, request, is_wanted)
            # Another image may have been the cause, so those that were open try again one by one.
            with self._retrying:
                return self._call(number, request, is_wanted)
        except _Ended as ended:
            why = f"the encoder's process ended on it twice ({ended})"
            raise NotEncoded(f"{why}. Save it again or smaller, or free some memory.") from None
        finally:
            self._idle[only_tokens].put(number)

    def close(self) -> None:
        if self._process:
            self._process.end()

    def _call(self, number: int, request: Request, is_wanted: Callable[[], bool]) -> Encoded:
        process = self._running()
        connection = process.connections[number]
        try:
            connection.send(request)
            while connection.poll(SILENT_SECONDS):
                match connection.recv():
                    case StillWorking():
                        connection.send(is_wanted())
                    case Encoded() as encoded:
                        return self._checked(encoded._replace(embeddings=connection.recv_bytes()))
                    case failure:
                        raise failure
        except BlockingIOError:
            logger.debug("A message to or from the image encoder has stalled")
        except (EOFError, OSError):
            logger.warning("The image encoder's process has ended (%s)", how := process.end())
            raise _Ended(how) from None
        process.end()
        why = f"the encoder made no progress on it for {SILENT_SECONDS} s"
        raise NotEncoded(f"{why}. Save it again or smaller.")

    def _checked(self, encoded: Encoded) -> Encoded:
        if (values := len(encoded.embeddings) // 4) not in (0, encoded.rows * self._row_width):
            why = f"the tower gave {values} values for {encoded.rows} tokens of {self._row_width}"
            raise NotEncoded(f"{why}. Check that config.json and the processor's settings come from the same model.")
        return encoded

    def _running(self) -> _Process:
        with self._starting:
            if self._process is None or self._process.child.poll() is not None:
                logger.info("Starting the image encoder, in %s on %s", self._setup.dtype, self._setup.device)
                try:
                    self._process = self._parent.submit(_Process, self._setup, self._connections).result()
                except OSError as error:
                    raise NotEncoded(
                        f"the encoder's process cannot start ({error}). Check the host's limits."
                    ) from None
            return self._process
