"""Answers the router's calls."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, NoReturn

from text_gen import _native
from text_gen.backends.base import Backend
from text_gen.checkpoint.generation import GenerationConfig
from text_gen.engine.engine import Engine
from text_gen.engine.messages import StepResult
from text_gen.errors import Failure
from text_gen.shard import tracing, wire

# A `Step` message, when its launch began, and what waits for its result.
_InFlight = tuple[Any, int, Callable[[], StepResult]]


class Service:
    def __init__(self, backend: Backend, generation: GenerationConfig, *, is_driver: bool) -> None:
        self._backend, self._generation, self._leads = backend, generation, is_driver
        self._faults: SimpleQueue[BaseException] = SimpleQueue()

    def listen(self, socket: Path) -> str:
        """In a folder that only the user can enter. Returns the address as the router takes it."""
        remedy = "Give --shard-uds-path a place where sockets can be made"
        return self._listen(lambda: _native.Listener.on_socket(socket), str(socket), remedy)

    def listen_on_tcp(self, ip: str, secret: str) -> str:
        remedy = "Check that the address is one of this machine's"
        return self._listen(lambda: _native.Listener.on_tcp(ip, secret), ip, remedy)

    def wait(self) -> NoReturn:
        """Serves until the launcher ends the process, or until a call fails, whose exception is raised here."""
        raise self._faults.get()

    def _listen(self, bind: Callable[[], _native.Listener], where: str, remedy: str) -> str:
        try:
            listener = bind()
        except OSError as error:
            raise Failure(f"Cannot listen on {where}", str(error), remedy) from None
        address = listener.address
        self._spawn("calls", lambda: self._answer_each(listener))
        return address

    def _spawn(self, name: str, work: Callable[[], None]) -> None:
        def report_fault() -> None:
            try:
                work()
            except BaseException as fault:
                # The other ranks may be waiting inside a collective, so the only way on is to end the process.
                self._faults.put(fault)

        Thread(target=report_fault, name=name, daemon=True).start()

    def _answer_each(self, listener: _native.Listener) -> NoReturn:
        while True:
            call = listener.accept()
            if isinstance(call, _native.Start):
                self._start(call)
            else:
                self._run(*call)

    def _start(self, call: _native.Start) -> None:
        request = wire.MESSAGES["StartRequest"].FromString(call.request)
        end_ids = list(dict.fromkeys([*self._generation.end_ids, *request.tokenizer_eos_token_ids]))
        try:
            if request.version != _native.VERSION:
                why = f"the router is version {request.version} and the shard is version {_native.VERSION}"
                raise Failure("The installation is mixed", why, "Install text-gen again in a new environment")
            self._engine = Engine(self._backend, wire.read_limits(request), end_ids, is_driver=self._leads)
        except Failure as failure:
            call.refuse(str(failure))
        else:
            started = wire.write_started(self._backend.info, end_ids, self._generation.sampling, self._engine.blocks)
            call.answer(started.SerializeToString())

    def _run(self, requests: _native.Requests, results: _native.Results) -> None:
        launched = self._launch_each(map(wire.MESSAGES["RunRequest"].FromString, requests))
        for step, began, wait in self._run_ahead(launched) if self._backend.is_asynchronous else launched:
            result = wait()
            tracing.record(step, began)
            if self._leads:
                results.send(wire.write_result(step.id, result, time.perf_counter_ns() - began).SerializeToString())
        results.close()

    def _launch_each(self, requests: Iterator[Any]) -> Iterator[_InFlight]:
        for request in requests:
            began = time.perf_counter_ns()
            try:
                wait = self._engine.launch(wire.read_step(request.step), lambda: next(requests).masks.allowed)
            except StopIteration:
                # The router has left before it sent the masks.
                return
            yield request.step, began, wait

    def _run_ahead(self, launched: Iterator[_InFlight]) -> Iterator[_InFlight]:
        """Launches on another thread, so that no result waits for the next step or its masks, nor a step for it."""
        queue: SimpleQueue[_InFlight | None] = SimpleQueue()

        def fill() -> None:
            for step in launched:
                queue.put(step)
            queue.put(None)

        self._spawn("launcher of steps", fill)
        return iter(queue.get, None)
