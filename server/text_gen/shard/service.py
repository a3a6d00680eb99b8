"""The gRPC service."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, NoReturn

import grpc

from text_gen import _native
from text_gen.backends.base import Backend
from text_gen.engine.engine import Engine
from text_gen.engine.messages import StepResult
from text_gen.errors import Failure
from text_gen.shard import tracing, wire
from text_gen.shard.access import Guard

# A `Step` message, when its launch began, and what waits for its result.
_InFlight = tuple[Any, int, Callable[[], StepResult]]


class Service:
    def __init__(self, backend: Backend, end_ids: Sequence[int], *, leads: bool) -> None:
        self._backend, self._end_ids, self._leads = backend, end_ids, leads
        self._faults: SimpleQueue[BaseException] = SimpleQueue()

    def listen(self, socket: Path) -> str:
        """In a folder that only the user can enter. Returns the address as the router takes it."""
        self._listen(f"unix:{socket}", [])
        return f"unix://{socket}"

    def listen_on_tcp(self, ip: str, secret: str) -> str:
        host = f"[{ip}]" if ":" in ip else ip
        return f"http://{host}:{self._listen(f'{host}:0', [Guard(secret)])}"

    def _listen(self, address: str, guards: list[grpc.ServerInterceptor]) -> int:
        start, run = wire.MESSAGES["StartRequest"], wire.MESSAGES["RunRequest"]
        methods = {
            "Start": grpc.unary_unary_rpc_method_handler(self._start, start.FromString, _serialize),
            "Run": grpc.stream_stream_rpc_method_handler(self._run, run.FromString, _serialize),
        }
        options = [
            ("grpc.max_receive_message_length", -1),
            # Bandwidth probes would wake both sides once more at every step.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", 16 << 20),
            # Otherwise another process could share the port, and be sent the secret.
            ("grpc.so_reuseport", 0),
            # The router pings shards on other hosts every second, also while they have nothing to say.
            ("grpc.http2.max_ping_strikes", 0),
        ]
        self._server = grpc.server(ThreadPoolExecutor(1), interceptors=guards, options=options)
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(wire.SERVICE, methods)])
        try:
            port = self._server.add_insecure_port(address)
        except RuntimeError as error:
            remedy = "Check that the address is one of this machine's"
            raise Failure(f"Cannot listen on {address}", str(error), remedy) from None
        self._server.start()
        return port

    def wait(self) -> NoReturn:
        """Serves until the launcher ends the process, or until a call fails, whose exception is raised here."""
        raise self._faults.get()

    def _start(self, request: Any, context: grpc.ServicerContext) -> Any:
        try:
            if request.version != _native.VERSION:
                why = f"the router is version {request.version} and the shard is version {_native.VERSION}"
                raise Failure("The installation is mixed", why, "Install text-gen again in a new environment")
            self._engine = Engine(self._backend, wire.read_limits(request), self._end_ids, leads=self._leads)
        except Failure as failure:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(failure))
        except BaseException as fault:
            self._fail(fault)
        return wire.write_started(self._backend.facts, self._end_ids, self._engine.blocks)

    def _run(self, requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
        # The router waits for these headers, and only rank 0 would otherwise ever send any.
        context.send_initial_metadata(())
        launched = self._launch_each(requests)
        for step, began, wait in _run_ahead(launched) if self._backend.is_asynchronous else launched:
            try:
                result = wait()
            except BaseException as fault:
                self._fail(fault)
            tracing.record(step, began)
            if self._leads:
                yield wire.write_result(step.id, result, time.perf_counter_ns() - began)

    def _launch_each(self, requests: Iterator[Any]) -> Iterator[_InFlight]:
        try:
            for request in requests:
                began = time.perf_counter_ns()
                wait = self._engine.launch(wire.read_step(request.step), lambda: next(requests).masks.allowed)
                yield request.step, began, wait
        except (grpc.RpcError, StopIteration, GeneratorExit):
            return
        except BaseException as fault:
            self._fail(fault)

    def _fail(self, fault: BaseException) -> NoReturn:
        """The other ranks may be waiting inside a collective, so the only way on is to end the process."""
        self._faults.put(fault)
        raise fault


def _run_ahead(launched: Iterator[_InFlight]) -> Iterator[_InFlight]:
    """Launches on another thread, so that a result never waits for the next step or its masks, nor a step for it."""
    queue: SimpleQueue[_InFlight | None] = SimpleQueue()

    def fill() -> None:
        # `Service.wait` reports what a launch raises.
        with suppress(BaseException):
            for step in launched:
                queue.put(step)
        queue.put(None)

    Thread(target=fill, name="launcher of steps", daemon=True).start()
    return iter(queue.get, None)


def _serialize(message: Any) -> bytes:
    return bytes(message.SerializeToString())
