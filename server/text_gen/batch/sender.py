"""Keeps a server full of requests, and tries again where that can help.

Each open request has a thread and a connection of http.client, which costs a small part of what httpx does.
"""

import json
import resource
import socket
import threading
import time
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from queue import SimpleQueue
from urllib.parse import urlsplit

from text_gen.batch.lines import Request
from text_gen.batch.results import Reply
from text_gen.private_server import Address

# The router's `Retry-After` for a 429.
PAUSE_SECONDS = 1.0
# For how many pauses a request may be turned away while the server works on no other.
_IDLE_PAUSES = 120
_TRIES = 2
_OPEN_BYTES = 64 << 20
_TURNED_AWAY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)

Outcome = tuple[Request, Reply | str]


class ServerLost(Exception):
    """The server has gone. The requests that were open have no outcome."""


class Sender:
    def __init__(self, address: Address) -> None:
        self._host = urlsplit(address.url).netloc
        self._headers = address.headers | {"Content-Type": "application/json", "Connection": "close"}
        self._is_stopping = threading.Event()
        # Each with the time at which it was opened.
        self._sockets = dict[socket.socket, float]()
        self._last_success = time.monotonic()

    def send_all(self, requests: Iterable[Request]) -> Generator[Outcome]:
        """Yields each request as it ends, with its reply or why it has none. Closing this cancels the open ones."""
        permits, ended = self._permits(), SimpleQueue[Future[Outcome]]()
        sequences = size = 0

        def take() -> Outcome:
            nonlocal sequences, size
            request, reply = ended.get().result()
            sequences, size = sequences - request.sequences, size - len(request.body)
            return request, reply

        with ThreadPoolExecutor(permits) as pool:
            try:
                for request in requests:
                    while sequences and (sequences + request.sequences > permits or size > _OPEN_BYTES):
                        yield take()
                    sequences, size = sequences + request.sequences, size + len(request.body)
                    pool.submit(self._send, request).add_done_callback(ended.put)
                    while not ended.empty():
                        yield take()
                while sequences:
                    yield take()
            finally:
                self._is_stopping.set()
                for connection in self._sockets.copy():
                    with suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)

    def _permits(self) -> int:
        info = self._call("GET", "/info")
        if isinstance(info, str) or info.status != HTTPStatus.OK:
            raise ServerLost
        permits = int(info.body["max_concurrent_requests"])
        # Each takes a socket.
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return permits if files == resource.RLIM_INFINITY else min(permits, files // 2)

    def _send(self, request: Request) -> Outcome:
        failures = idle_pauses = 0
        while True:
            reply = self._call("POST", request.route, request.body)
            if isinstance(reply, Reply) and reply.status in _TURNED_AWAY:
                idle_pauses = 0 if self._is_working() else idle_pauses + 1
                if idle_pauses > _IDLE_PAUSES:
                    return request, reply
            elif isinstance(reply, Reply) and reply.status != HTTPStatus.FAILED_DEPENDENCY and reply.status < 500:
                self._last_success = time.monotonic()
                return request, reply
            # A server that is going down fails its open requests, which is no fault of theirs.
            elif isinstance(self._call("GET", "/live"), str):
                raise ServerLost
            elif (failures := failures + 1) == _TRIES:
                return request, reply
            if self._is_stopping.wait(PAUSE_SECONDS):
                raise ServerLost

    def _is_working(self) -> bool:
        """A refusal comes at once, so a request that has been open for a whole pause is being served."""
        before = time.monotonic() - PAUSE_SECONDS
        return self._last_success > before or any(opened < before for opened in self._sockets.copy().values())

    def _call(self, method: str, path: str, body: bytes | None = None) -> Reply | str:
        """There is no time limit: the server ends a request that it cannot finish."""
        try:
            with closing(HTTPConnection(self._host)) as connection:
                connection.connect()
                own = connection.sock
                self._sockets[own] = time.monotonic()
                try:
                    if self._is_stopping.is_set():
                        raise ServerLost
                    connection.request(method, path, body, self._headers)
                    with connection.getresponse() as response:
                        content = json.loads(response.read() or "null")
                        return Reply(response.status, response.getheader("X-Request-Id", ""), content)
                finally:
                    del self._sockets[own]
        except (OSError, HTTPException, ValueError) as error:
            return f"The server gave no whole reply: {error!r}"
