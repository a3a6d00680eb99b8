"""Generates text on a server that is running."""

import asyncio
import json
import os
import resource
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Self, TypeVar, Unpack, overload

import httpx
from anyio.from_thread import start_blocking_portal
from tqdm import tqdm

from text_gen.sdk import wire
from text_gen.sdk.errors import RequestError
from text_gen.sdk.images import Images, image_parts
from text_gen.sdk.messages import Arguments, Message, Response, Responses, conversation, listed
from text_gen.sdk.retries import MAX_WAIT_SECONDS, Retries

_T = TypeVar("_T")
_Callback = Callable[[Responses], object]
# A list that takes less time than this gets no progress bar.
_QUIET_SECONDS = 2


class Client:
    """Safe to share between threads. As a context manager, it stops a server that `serve` started for it."""

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        max_wait: float = MAX_WAIT_SECONDS,
        stop: Callable[[], None] | None = None,
        owns: bool = False,
    ) -> None:
        self.url = url.rstrip("/")
        # The seconds for which a call tries again while the server is full or not ready.
        self.max_wait = max_wait
        # Only a server on this machine can be stopped.
        self._settings = wire.settings(self.url, api_key, is_local=stop is not None)
        self._stop, self._owns = stop, owns

    @overload
    def generate(
        self,
        prompts: str | Iterable[str],
        streaming_fn: None = None,
        *,
        progress: bool = True,
        **arguments: Unpack[Arguments],
    ) -> Responses: ...
    @overload
    def generate(
        self, prompts: str | Iterable[str], streaming_fn: _Callback, **arguments: Unpack[Arguments]
    ) -> None: ...
    def generate(
        self,
        prompts: str | Iterable[str],
        streaming_fn: _Callback | None = None,
        *,
        progress: bool = True,
        **arguments: Unpack[Arguments],
    ) -> Responses | None:
        """One response for each prompt, in order. With `streaming_fn`, that gets each piece of one prompt's instead."""
        if streaming_fn is None:
            return _wait(partial(self.agenerate, listed(prompts), progress=progress, **arguments))
        if len(texts := listed(prompts)) != 1:
            raise ValueError(f"streaming_fn takes one prompt, and there are {len(texts)}")
        for piece in self.stream(texts[0], **arguments):
            streaming_fn(Responses([piece]))
        return None

    __call__ = generate

    async def agenerate(
        self, prompts: str | Iterable[str], *, progress: bool = True, **arguments: Unpack[Arguments]
    ) -> Responses:
        """As `generate`. However many prompts there are, no more are open than the server admits."""
        texts, done = listed(prompts), dict[int, Response]()
        jobs = deque(enumerate(texts))
        concurrency = min(len(texts), await self._max_concurrency()) if len(texts) > 1 else len(texts)

        async def work(advance: Callable[[], object]) -> None:
            nonlocal concurrency
            # One connection each, since httpx's pool is slow to search.
            async with httpx.AsyncClient(**self._settings) as http:
                while jobs:
                    (index, text), retries = jobs.popleft(), Retries(self.max_wait)
                    try:
                        done[index] = await self._ask(http, wire.body(arguments, prompts=text), retries)
                    except RequestError as error:
                        # The list's own prompts may be what fills the server. This one can follow one of them.
                        if retries.has_given_up and concurrency > 1:
                            jobs.appendleft((index, text))
                            break
                        error.add_note(f"This was prompt {index} of {len(texts)}.")
                        raise
                    advance()
                concurrency -= 1

        with tqdm(total=len(texts), unit="prompt", delay=_QUIET_SECONDS, disable=not progress or len(texts) < 2) as bar:
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(concurrency):
                        workers.create_task(work(bar.update))
            except ExceptionGroup as group:
                raise group.exceptions[0] from group.exceptions[0].__cause__
        return Responses(done[index] for index in range(len(texts)))

    def chat(
        self, messages: str | Sequence[Message], *, images: Images = (), **arguments: Unpack[Arguments]
    ) -> Response:
        """The answer to a conversation, or to one question, through the model's chat template.

        `images` come before the text of the last message from the user.
        """
        return _wait(partial(self.achat, messages, images=images, **arguments))

    async def achat(
        self, messages: str | Sequence[Message], *, images: Images = (), **arguments: Unpack[Arguments]
    ) -> Response:
        content = wire.body(arguments, messages=conversation(messages, image_parts(images)))
        async with httpx.AsyncClient(**self._settings) as http:
            return await self._ask(http, content, Retries(self.max_wait))

    def stream(
        self, prompt: str | Sequence[Message], *, images: Images = (), **arguments: Unpack[Arguments]
    ) -> Generator[Response, None, None]:
        """The pieces of the output, and then an empty one with the reason. Closing it cancels the request.

        With `images`, a prompt is a question as in `chat`.
        """
        content, events, retries = _stream_body(prompt, images, arguments), wire.Events(), Retries(self.max_wait)
        with wire.reaching(self.url), httpx.Client(**self._settings) as http:
            while True:
                with http.stream("POST", wire.ROUTE, content=content) as reply:
                    if reply.is_success:
                        for chunk in reply.iter_bytes():
                            yield from events.feed(chunk)
                        return events.close()
                    reply.read()
                time.sleep(retries.pause_after(reply))

    async def astream(
        self, prompt: str | Sequence[Message], *, images: Images = (), **arguments: Unpack[Arguments]
    ) -> AsyncGenerator[Response, None]:
        content, events = _stream_body(prompt, images, arguments), wire.Events()
        with wire.reaching(self.url):
            async with httpx.AsyncClient(**self._settings) as http:
                reply = await _send(http, "POST", wire.ROUTE, content, Retries(self.max_wait))
                async for chunk in reply.aiter_bytes():
                    for piece in events.feed(chunk):
                        yield piece
        events.close()

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Makes a LoRA adapter available as `adapter_id=name`. `path` lies in the server's `--lora-directory`."""
        _wait(partial(self._post, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": os.fspath(path)}))

    def unload_adapter(self, name: str) -> None:
        _wait(partial(self._post, "/v1/unload_lora_adapter", {"lora_name": name}))

    def terminate_server(self) -> None:
        """Lets open requests finish, and returns when the server has gone."""
        if self._stop is None:
            raise RuntimeError(f"The server at {self.url} was found by its address, so it cannot be stopped from here")
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._owns:
            self.terminate_server()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.__exit__)

    async def _max_concurrency(self) -> int:
        with wire.reaching(self.url):
            async with httpx.AsyncClient(**self._settings) as http:
                reply = await _send(http, "GET", "/info", None, Retries(self.max_wait))
                await reply.aread()
        concurrency = int(wire.read(reply)["max_concurrent_requests"])
        # Each takes a socket, and the program needs files of its own.
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return concurrency if files == resource.RLIM_INFINITY else min(concurrency, files // 2)

    async def _post(self, path: str, fields: dict[str, str]) -> None:
        with wire.reaching(self.url):
            async with httpx.AsyncClient(**self._settings) as http:
                reply = await _send(http, "POST", path, json.dumps(fields).encode(), Retries(self.max_wait))
                await reply.aread()

    async def _ask(self, http: httpx.AsyncClient, content: bytes, retries: Retries) -> Response:
        with wire.reaching(self.url):
            reply = await _send(http, "POST", wire.ROUTE, content, retries)
            await reply.aread()
        return Response.from_msg_dict(wire.read(reply)[0])


async def _send(
    http: httpx.AsyncClient, method: str, path: str, content: bytes | None, retries: Retries
) -> httpx.Response:
    """A reply that has begun well."""
    while not (reply := await http.send(http.build_request(method, path, content=content), stream=True)).is_success:
        await reply.aread()
        await asyncio.sleep(retries.pause_after(reply))
    return reply


def _stream_body(prompt: str | Sequence[Message], images: Images, arguments: Arguments) -> bytes:
    parts = image_parts(images)
    if isinstance(prompt, str) and not parts:
        return wire.body(arguments, prompts=prompt, stream=True)
    return wire.body(arguments, messages=conversation(prompt, parts), stream=True)


def _wait(work: Callable[[], Awaitable[_T]]) -> _T:
    """On a thread of its own, since the caller's may be running a loop, as in a notebook. Ctrl-C cancels the work."""
    with start_blocking_portal() as portal:
        return portal.call(work)
