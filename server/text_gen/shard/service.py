"""The gRPC service, which answers the router's calls."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import NoReturn, TypeVar
from urllib.parse import quote

import grpc

from text_gen import _native
from text_gen.backends.base import Backend
from text_gen.checkpoint.generation import GenerationConfig
from text_gen.engine.engine import Engine
from text_gen.engine.messages import StepResult
from text_gen.errors import Failure
from text_gen.proto import shard_pb2, shard_pb2_grpc
from text_gen.shard import tracing, wire
from text_gen.shard.adapters import Adapters
from text_gen.shard.images import Images
from text_gen.vision.messages import BadImage, NotEncoded
from text_gen.vision.support import TEXT_MODEL, NoImages

logger = logging.getLogger(__name__)

_Method = TypeVar("_Method")

# A step, when its launch began, and what waits for its result.
_InFlight = tuple[shard_pb2.Step, int, Callable[[], StepResult]]

_SERVER_OPTIONS = [
    # Masks, images and their embeddings can pass the default of 4 MiB.
    ("grpc.max_receive_message_length", -1),
    # Bandwidth probes would wake both ends once more at every step, so the window is large from the start.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 << 20),
    # Otherwise another process could share the port, and take the router's connection.
    ("grpc.so_reuseport", 0),
    # The router pings shards on other hosts every second, also while they have nothing to say.
    ("grpc.http2.max_ping_strikes", 0),
]


def _beside_steps(threads: int) -> Callable[[_Method], _Method]:
    """Gives a call threads of its own, so that it waits neither for the steps nor for calls of another kind."""

    def mark(method: _Method) -> _Method:
        vars(method)["experimental_thread_pool"] = ThreadPoolExecutor(threads, "beside the steps")
        return method

    return mark


class Service(shard_pb2_grpc.ShardServicer):
    def __init__(
        self,
        backend: Backend,
        generation: GenerationConfig,
        *,
        is_driver: bool,
        images: Images | NoImages = TEXT_MODEL,
        adapters: Adapters | None = None,
    ) -> None:
        self._backend, self._generation, self._is_driver = backend, generation, is_driver
        self._images, self._adapters = images, adapters
        self._faults: SimpleQueue[BaseException] = SimpleQueue()

    def listen(self, socket: Path) -> str:
        """In a folder that only the user can enter. Returns the address as the router takes it."""
        remedy = "Give --shard-uds-path a place where sockets can be made"
        self._listen(f"unix:{quote(str(socket))}", None, remedy)
        return f"unix://{socket}"

    def listen_on_tcp(self, ip: str, router_certificate: str) -> tuple[str, str]:
        """Returns the address, and the certificate of a key that never leaves this process."""
        key, certificate = _native.generate_identity()
        own = [(key.encode(), certificate.encode())]
        tls = grpc.ssl_server_credentials(own, router_certificate.encode(), require_client_auth=True)
        host = f"[{ip}]" if ":" in ip else ip
        port = self._listen(f"{host}:0", tls, "Check that the address is one of this machine's")
        return f"https://{host}:{port}", certificate

    def wait(self) -> NoReturn:
        """Serves until the launcher ends the process, or until a call fails, whose exception is raised here.

        The other ranks may then be waiting inside a collective, so the only way on is to end the process.
        """
        raise self._faults.get()

    def _listen(self, address: str, tls: grpc.ServerCredentials | None, remedy: str) -> int:
        # One thread runs `Start` and `Run`, since a GPU is chosen for a thread.
        self._server = grpc.server(ThreadPoolExecutor(1, "calls"), options=_SERVER_OPTIONS)
        shard_pb2_grpc.add_ShardServicer_to_server(self, self._server)
        try:
            port = self._server.add_secure_port(address, tls) if tls else self._server.add_insecure_port(address)
        except RuntimeError:
            raise Failure(f"Cannot listen on {address}", "gRPC has logged the system's reason", remedy) from None
        self._server.start()
        return port

    def Start(self, request: shard_pb2.StartRequest, context: grpc.ServicerContext) -> shard_pb2.StartResponse:
        end_ids = list(dict.fromkeys([*self._generation.end_ids, *request.tokenizer_eos_token_ids]))
        try:
            if request.version != _native.VERSION:
                why = f"the router is version {request.version} and the shard is version {_native.VERSION}"
                raise Failure("The installation is mixed", why, "Install text-gen again in a new environment")
            limits = wire.read_limits(request)
            if self._adapters:
                limits = replace(limits, adapter_slots=self._adapters.slots, max_lora_rank=self._adapters.max_rank)
            if isinstance(self._images, Images):
                limits = replace(limits, images=self._images.inputs)
                self._images.prepare(limits, self._backend.info.context_length)
            self._engine = Engine(self._backend, limits, end_ids, is_driver=self._is_driver)
            cache = self._engine.cache_layout, self._engine.pool_blocks
            started = wire.write_started(self._backend.info, end_ids, self._generation.sampling, *cache)
            started.MergeFrom(wire.write_abilities(limits.adapter_slots, self._images))
            return started
        except Failure as failure:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(failure))
        except BaseException as fault:
            self._faults.put(fault)
            context.abort(grpc.StatusCode.UNAVAILABLE, "The shard is ending")

    def Run(
        self, requests: Iterator[shard_pb2.RunRequest], context: grpc.ServicerContext
    ) -> Iterator[shard_pb2.StepResult]:
        launched = self._launch_each(requests)
        try:
            # The CPU's kernels take every core, so there a thread that read ahead would only interrupt them.
            for step, began, wait in _run_ahead(launched) if self._backend.is_asynchronous else launched:
                result = wait()
                tracing.record(step, began)
                if self._is_driver:
                    yield wire.write_result(step.id, result, time.perf_counter_ns() - began)
        except GeneratorExit:
            return
        except BaseException as fault:
            self._faults.put(fault)

    @_beside_steps(threads=2)
    def CheckAdapter(
        self, request: shard_pb2.CheckAdapterRequest, context: grpc.ServicerContext
    ) -> shard_pb2.CheckAdapterResponse:
        with _refusing(context, grpc.StatusCode.FAILED_PRECONDITION):
            return shard_pb2.CheckAdapterResponse(fingerprint=self._require_adapters().check(request.source))

    @_beside_steps(threads=2)
    def LoadAdapter(
        self, request: shard_pb2.LoadAdapterRequest, context: grpc.ServicerContext
    ) -> shard_pb2.LoadAdapterResponse:
        with _refusing(context, grpc.StatusCode.FAILED_PRECONDITION):
            self._require_adapters().load(request.slot, request.source, request.fingerprint, context.is_active)
            return shard_pb2.LoadAdapterResponse()

    # Most of these threads only wait for the encoder.
    @_beside_steps(threads=32)
    def EncodeImage(
        self, request: shard_pb2.EncodeImageRequest, context: grpc.ServicerContext
    ) -> shard_pb2.EncodeImageResponse:
        if isinstance(self._images, NoImages):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"This model takes no images: {self._images.reason}.")
        with _refusing(context, grpc.StatusCode.INTERNAL):
            encoded = self._images.encoder.encode(
                request.data, only_tokens=request.only_tokens, is_wanted=context.is_active
            )
            return shard_pb2.EncodeImageResponse(**encoded._asdict())

    def _require_adapters(self) -> Adapters:
        if self._adapters is None:
            remedy = "Start it with --lora-adapters or --lora-directory"
            raise Failure("No adapter can be loaded", "the server was started without room for any", remedy)
        return self._adapters

    def _launch_each(self, requests: Iterator[shard_pb2.RunRequest]) -> Iterator[_InFlight]:
        try:
            for request in requests:
                began = time.perf_counter_ns()
                wait = self._engine.launch(wire.read_step(request.step), lambda: next(requests).masks.allowed)
                yield request.step, began, wait
        except (grpc.RpcError, StopIteration, GeneratorExit):
            # The router has left, perhaps between a step and its masks.
            return
        except BaseException as fault:
            self._faults.put(fault)


@contextmanager
def _refusing(context: grpc.ServicerContext, code: grpc.StatusCode) -> Iterator[None]:
    """For calls that use no collective, so that the shard can go on whatever they raise."""
    try:
        yield
    except (Failure, NotEncoded) as failure:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT if isinstance(failure, BadImage) else code, str(failure))
    except Exception as error:
        logger.exception("text-gen has a bug. Please report it, with this traceback")
        context.abort(code, f"text-gen has a bug ({type(error).__name__}). The server's log has the traceback.")


def _run_ahead(launched: Iterator[_InFlight]) -> Iterator[_InFlight]:
    """Launches on another thread, so that no result waits for the next step or its masks, nor a step for it."""
    queue: SimpleQueue[_InFlight | None] = SimpleQueue()

    def fill() -> None:
        for step in launched:
            queue.put(step)
        queue.put(None)

    Thread(target=fill, name="launcher of steps", daemon=True).start()
    return iter(queue.get, None)
