"""Turns a shard's steps into OpenTelemetry spans, under the span of each request that they worked on.

A span for each token would cost more than some steps do. So one covers an unbroken run of steps of one kind: a request
usually gets a `prefill` and a `decode` from each rank.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

import numpy as np
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import DEFAULT_ON
from opentelemetry.trace import Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from text_gen import _native
from text_gen.proto.shard_pb2 import Step

# A shard is never told that a request has ended, and is itself ended without notice. So runs are closed after this many
# seconds without a step, and sent after as many again. The router outlasts both when it stops.
_PAUSE = 0.25


def start(endpoint: str, service_name: str, rank: int) -> Callable[[Step, int, int], None]:
    """Returns what to call after each step. That only queues it, so the next step does not wait."""
    # The router ignores proxies too.
    direct: Any = (("grpc.enable_http_proxy", 0),)
    exporter = OTLPSpanExporter(endpoint, insecure=True, channel_options=direct)
    resource = Resource.create({"service.name": service_name, "service.version": _native.VERSION})
    # The router has chosen which requests to sample. A flush at exit would hold up the report of a failure.
    provider = TracerProvider(DEFAULT_ON, resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=_PAUSE * 1000))
    runs = Runs(provider.get_tracer("text-gen-shard"), rank)
    steps: SimpleQueue[tuple[Step, int, int]] = SimpleQueue()

    def work() -> NoReturn:
        while True:
            try:
                runs.add(*steps.get(timeout=_PAUSE))
            except Empty:
                runs.close_all()

    threading.Thread(target=work, name="spans", daemon=True).start()
    return lambda step, began, ended: steps.put((step, began, ended))


@dataclass(frozen=True)
class _Request:
    traceparent: str
    prompt_length: int


@dataclass
class _Run:
    request: _Request
    name: str
    began: int
    ended: int = 0
    steps: int = 0
    tokens: int = 0
    largest_batch: int = 0


class Runs:
    def __init__(self, tracer: Tracer, rank: int) -> None:
        self._tracer, self._rank = tracer, rank
        # Both by slot.
        self._requests: dict[int, _Request] = {}
        self._open: dict[int, _Run] = {}

    def add(self, step: Step, began: int, ended: int) -> None:
        for admit in step.admissions:
            self._requests[admit.slot] = _Request(admit.traceparent, admit.prompt_length)
        slots, starts, counts = (np.frombuffer(part, "<u4").tolist() for part in (step.slots, step.starts, step.counts))
        going_on = {}
        for slot, position, count in zip(slots, starts, counts, strict=True):
            if not (request := self._requests[slot]).traceparent:
                continue
            name = "prefill" if position < request.prompt_length or count > 1 else "decode"
            if (run := self._open.get(slot)) and run.request is request and run.name == name:
                del self._open[slot]
            else:
                run = _Run(request, name, began)
            run.ended, run.steps, run.tokens = ended, run.steps + 1, run.tokens + count
            run.largest_batch = max(run.largest_batch, len(slots))
            going_on[slot] = run
        self.close_all()
        self._open = going_on

    def close_all(self) -> None:
        for run in self._open.values():
            parent = TraceContextTextMapPropagator().extract({"traceparent": run.request.traceparent})
            facts = {"rank": self._rank, "steps": run.steps, "tokens": run.tokens, "largest_batch": run.largest_batch}
            self._tracer.start_span(run.name, parent, attributes=facts, start_time=run.began).end(run.ended)
        self._open = {}
