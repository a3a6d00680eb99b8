"""Servers that are started and found from Python."""

import os
import secrets
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from text_gen.scratch import Scratch
from text_gen.sdk import records
from text_gen.sdk.clients import Client
from text_gen.sdk.errors import DeploymentNotFoundError, StartError, refusal
from text_gen.sdk.images import Images
from text_gen.sdk.launching import Launch
from text_gen.sdk.messages import Arguments, FinishReason, Message, Response, Responses
from text_gen.sdk.options import DEFAULT_PORT, Options, Plan, default_name, merged, plan
from text_gen.sdk.retries import MAX_WAIT_SECONDS

_Model = str | os.PathLike[str]


def serve(
    model_name_or_path: _Model | None = None,
    model_config: Mapping[str, Any] | None = None,
    mii_config: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Client:
    """Starts a server that outlives this script, and returns when it is ready."""
    planned = plan(model_name_or_path, merged(mii_config, model_config, options))
    with records.claim(planned.name):
        log = records.path_of(planned.name, ".log")
        records.rotate_log(planned.name)
        launch = _launch_on_a_port(planned, log)
        try:
            records.write(records.Record(planned.name, planned.model, launch.url, str(log), launch.process))
        except BaseException:
            launch.stop()
            raise
        launch.detach()
    key = planned.variables.get("API_KEY", os.environ.get("API_KEY"))
    return Client(launch.url, api_key=key, stop=launch.process.stop, owns=True)


def client(
    model_or_deployment_name: _Model, *, api_key: str | None = None, max_wait: float = MAX_WAIT_SECONDS
) -> Client:
    """Finds a server that `serve` started, from any process of this user, or any server by its URL.

    `API_KEY` stands in for `api_key` only in the first case, since a URL can be anybody's.
    """
    name = os.fspath(model_or_deployment_name)
    if name.startswith(("http://", "https://")):
        return Client(name, api_key=api_key, max_wait=max_wait)
    for one in (name, default_name(name)):
        if record := records.read(one):
            key = os.environ.get("API_KEY") if api_key is None else api_key
            return Client(record.url, api_key=key, max_wait=max_wait, stop=record.process.stop)
    logs = [log for one in (name, default_name(name)) if (log := records.path_of(one, ".log")).exists()]
    hint = f"The log of the last one is {logs[0]}" if logs else "Start one with text_gen.serve"
    raise DeploymentNotFoundError(f"No deployment of {name!r} is running. {hint}")


class Pipeline(Client):
    """A client with a private server, which ends with it or with this process."""

    def __init__(self, planned: Plan) -> None:
        key = planned.variables.get("API_KEY") or secrets.token_urlsafe()
        folder = Scratch()
        self.log = folder.path / "log"
        try:
            keyed = replace(planned, variables=planned.variables | {"API_KEY": key})
            launch = Launch(keyed, planned.port or 0, self.log)
        except BaseException:
            folder.remove()
            raise
        finalizer = weakref.finalize(self, _end, launch, folder, os.getpid())
        super().__init__(launch.url, api_key=key, stop=lambda: finalizer(), owns=True)

    def destroy(self) -> None:
        self.terminate_server()


class _OtherRank(Pipeline):
    """MII runs a script once for each rank, and gives results only to the first. Its server has all the shards."""

    def __init__(self) -> None:
        Client.__init__(self, "", stop=lambda: None)

    async def agenerate(
        self, prompts: str | Iterable[str], *, progress: bool = True, **arguments: Unpack[Arguments]
    ) -> Responses:
        return Responses()

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        pass

    def unload_adapter(self, name: str) -> None:
        pass

    async def achat(
        self, messages: str | Sequence[Message], *, images: Images = (), **arguments: Unpack[Arguments]
    ) -> Response:
        return Response("", 0, 0, FinishReason.NONE)

    def stream(
        self, prompt: str | Sequence[Message], *, images: Images = (), **arguments: Unpack[Arguments]
    ) -> Generator[Response, None, None]:
        yield from ()

    async def astream(
        self, prompt: str | Sequence[Message], *, images: Images = (), **arguments: Unpack[Arguments]
    ) -> AsyncGenerator[Response, None]:
        for piece in self.stream(prompt):
            yield piece


def pipeline(
    model_name_or_path: _Model | None = None,
    model_config: Mapping[str, Any] | None = None,
    all_rank_output: bool = False,
    **options: Unpack[Options],
) -> Pipeline:
    """Starts a server for this process alone, and returns when it is ready."""
    planned = plan(model_name_or_path, merged(model_config, options))
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if all_rank_output:
            remedy = "Run the script once, with plain python, and pass tensor_parallel"
            raise refusal("all_rank_output is not supported", "only the first rank talks to the shards", remedy)
        if os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) != "0":
            return _OtherRank()
    return Pipeline(planned)


def _launch_on_a_port(planned: Plan, log: Path) -> Launch:
    try:
        return Launch(planned, DEFAULT_PORT if planned.port is None else planned.port, log)
    except StartError as error:
        if planned.port is not None or not error.failures[0].what.startswith("Cannot listen"):
            raise
    return Launch(planned, 0, log)


def _end(launch: Launch, folder: Scratch, owner: int) -> None:
    # A forked process has a copy of the pipeline, but the server is not its to end.
    if os.getpid() == owner:
        launch.stop()
        folder.remove()
