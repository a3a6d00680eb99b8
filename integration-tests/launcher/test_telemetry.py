"""The JSON log, and traces as a collector on loopback receives them."""

import json
import re
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from agent_model import chat_tool, save_agent_model
from checkpoints import as_text, random_ids
from harness import Server, wait_until
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

CALLER = "00f067aa0ba902b7"
PROMPT = as_text(random_ids(40))
SECRET = [{"role": "user", "content": "sesame"}]


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services = [], set()

    def Export(self, request, context):
        for batch in request.resource_spans:
            self.services.add(attributes(batch.resource)["service.name"])
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def of(self, trace, name):
        return [span for span in self.spans if span.trace_id.hex() == trace and span.name == name]

    def total(self, trace, name, attribute):
        """By rank. A pause between steps cuts a run in two, so only sums are certain."""
        facts = [attributes(span) for span in self.of(trace, name)]
        return [sum(one[attribute] for one in facts if one["rank"] == rank) for rank in (0, 1)]


def attributes(holder):
    return {pair.key: plain(pair.value) for pair in holder.attributes}


def plain(value):
    kind = value.WhichOneof("value")
    return [plain(one) for one in value.array_value.values] if kind == "array_value" else getattr(value, kind)


@pytest.fixture(scope="module")
def collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(None).wait(60)


@pytest.fixture(scope="module")
def traced(tiny, collector):
    flags = ("--otlp-endpoint", f"http://{collector.address}", "--otlp-service-name", "tiny", "--json-output")
    flags += ("--num-shard", 2, "--max-batch-prefill-tokens", 16, "--prefix-caching", "false", "--master-port", 2)
    with Server(*flags, model=tiny, env={"OTEL_BSP_SCHEDULE_DELAY": 50}) as server:
        yield server


def call(server, path, flags="01", **parameters):
    """Returns the id of the caller's trace, which is also that of the request."""
    trace, body = secrets.token_hex(16), {"inputs": PROMPT, "parameters": {"max_new_tokens": 6} | parameters}
    server.client.post(path, json=body, headers={"traceparent": f"00-{trace}-{CALLER}-{flags}", "x-request-id": trace})
    return trace


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_a_trace_runs_from_the_caller_through_the_router_into_each_shard(traced, collector, path):
    trace = call(traced, path)
    [request] = wait_until(lambda: collector.of(trace, f"POST {path}"), "the router's span")
    wait_until(lambda: collector.total(trace, "decode", "steps") == [5, 5], "the shards' spans")
    assert request.parent_span_id.hex() == CALLER and attributes(request)["http.response.status_code"] == 200
    assert attributes(request)["request_id"] == trace
    assert [(event.name, attributes(event)["generated_tokens"]) for event in request.events] == [("Success", 6)]
    assert collector.total(trace, "prefill", "tokens") == [40, 40]
    assert collector.total(trace, "prefill", "steps") == [3, 3]
    for span in collector.of(trace, "prefill") + collector.of(trace, "decode"):
        assert span.parent_span_id == request.span_id
        assert request.start_time_unix_nano < span.start_time_unix_nano < span.end_time_unix_nano
        # The other rank may still be finishing when the reply has left.
        assert attributes(span)["rank"] == 1 or span.end_time_unix_nano < request.end_time_unix_nano
    assert collector.services == {"tiny"} and PROMPT not in str(collector.spans)


@pytest.fixture(scope="module")
def traced_agent(tmp_path_factory, collector):
    flags = ("--otlp-endpoint", collector.address, "--otlp-service-name", "tiny", "--served-model-name", "agent")
    model = save_agent_model(tmp_path_factory.mktemp("agent"))
    with Server(*flags, model=model, env={"OTEL_BSP_SCHEDULE_DELAY": 20}) as server:
        yield server


def inference(server, collector, path, body, name):
    """The reply, and the attributes of its span by the conventions for generative AI, without their `gen_ai.`."""
    trace = secrets.token_hex(16)
    reply = server.client.post(path, json=body, headers={"traceparent": f"00-{trace}-{CALLER}-01"})
    [span] = wait_until(lambda: collector.of(trace, name), "the span of the inference")
    [request] = wait_until(lambda: collector.of(trace, f"POST {path}"), "the span of the request")
    facts = attributes(span)
    assert span.parent_span_id == request.span_id and "sesame" not in f"{span}{request}"
    assert facts.keys() <= {*map(str, vars(gen_ai_attributes).values()), "error.type"}
    return reply, {key.removeprefix("gen_ai."): value for key, value in facts.items()}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "operation", "body"),
    [
        ("/v1/chat/completions", "chat", {"messages": SECRET, "max_tokens": 2, "stop": "sesame"}),
        ("/v1/responses", "chat", {"input": "sesame", "max_output_tokens": 2}),
        ("/v1/messages", "chat", {"messages": SECRET, "max_tokens": 2}),
        ("/v1/completions", "text_completion", {"prompt": "sesame", "max_tokens": 2}),
        ("/", "text_completion", {"inputs": "sesame", "max_new_tokens": 2}),
    ],
)
def test_every_api_has_a_span_by_the_conventions(traced_agent, collector, path, operation, body, stream):
    body = body | {"model": "sesame", "temperature": 0.7, "top_p": 0.9, "ignore_eos": True, "stream": stream}
    reply, facts = inference(traced_agent, collector, path, body, f"{operation} agent")
    assert reply.is_success and facts.pop("usage.input_tokens") > facts.pop("usage.cache_read.input_tokens")
    assert facts.pop("usage.reasoning.output_tokens") <= 2
    assert path == "/" or f'"id":"{facts.pop("response.id")}"' in reply.text
    assert not stream or (facts.pop("request.stream") is True and facts.pop("response.time_to_first_chunk") > 0)
    assert facts == {
        "operation.name": operation,
        "provider.name": "text-gen",
        "request.model": "agent",
        "request.max_tokens": 2,
        "request.temperature": 0.7,
        "request.top_p": 0.9,
        "response.model": "agent",
        "response.finish_reasons": ["length"],
        "usage.output_tokens": 2,
    }


def test_a_span_counts_tokens_as_the_reply_does_and_tells_calls_from_refusals(traced_agent, collector):
    def chat(name="chat agent", **fields):
        return inference(traced_agent, collector, "/v1/chat/completions", {"messages": SECRET} | fields, name)

    reply, facts = chat(
        messages=[{"role": "user", "content": "#weather"}], tools=[chat_tool("weather")], n=2, seed=5, temperature=0
    )
    usage = reply.json()["usage"]
    assert (facts["request.choice.count"], facts["request.seed"]) == (2, 5)
    assert facts["response.finish_reasons"] == ["tool_calls"] * 2 and "error.type" not in facts
    assert [facts[f"usage.{name}_tokens"] for name in ("input", "cache_read.input", "output", "reasoning.output")] == [
        usage["prompt_tokens"],
        usage["prompt_tokens_details"]["cached_tokens"],
        usage["completion_tokens"],
        usage["completion_tokens_details"]["reasoning_tokens"],
    ]
    assert chat(max_tokens=1, response_format={"type": "json_object"})[1]["output.type"] == "json"
    reply, facts = chat("chat", top_p=2)
    assert (reply.status_code, facts["error.type"]) == (400, "validation")


def test_the_callers_choice_not_to_sample_holds_and_a_broken_header_starts_a_new_trace(traced, collector):
    unsampled, broken = call(traced, "/generate", flags="00"), call(traced, "/tokenize", flags="zz")
    refused, last = call(traced, "/generate", top_p=2), call(traced, "/generate")
    wait_until(lambda: collector.of(last, "POST /generate") and all(collector.total(last, "decode", "steps")), "spans")
    assert not {unsampled, broken} & {span.trace_id.hex() for span in collector.spans}
    assert [span.parent_span_id for span in collector.spans if span.name == "POST /tokenize"] == [b""]
    assert attributes(*collector.of(refused, "POST /generate"))["http.response.status_code"] == 422


def test_the_last_spans_are_sent_before_the_server_exits(tiny, collector):
    with Server("--otlp-endpoint", collector.address, model=tiny) as server:
        trace = call(server, "/generate")
    assert server.process.returncode == 0
    assert collector.of(trace, "POST /generate") and collector.total(trace, "decode", "steps") == [5, 0]


def test_a_collector_that_never_answers_holds_up_nothing(tiny):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        flags = ("--otlp-endpoint", f"127.0.0.1:{silent.getsockname()[1]}")
        with Server(*flags, model=tiny, env={"OTEL_BSP_SCHEDULE_DELAY": 1}) as server:
            assert len({server.generate(PROMPT, max_new_tokens=3)["generated_text"] for _ in range(3)}) == 1
    assert server.process.returncode == 0


def test_opentelemetry_is_not_imported_unless_asked_for(tiny):
    with Server(model=tiny, env={"PYTHONPROFILEIMPORTTIME": 1}) as server:
        server.generate(PROMPT, max_new_tokens=1)
    assert "text_gen.shard.tracing" in server.log and "opentelemetry" not in server.log


def test_every_json_line_has_one_shape(traced):
    trace = call(traced, "/generate", seed=7, temperature=0.5, stop=["sesame"])
    traced.wait_for_log('"seed":7')
    lines = [json.loads(line) for line in traced.log.splitlines()]
    keys = "timestamp level source message fields target filename line_number span spans"
    assert {" ".join(line) for line in lines} == {keys}
    assert all(line["fields"]["message"] == line["message"] and line["spans"] == [line["span"]] for line in lines)
    assert {"name": "shard-manager", "rank": 1} in [line["span"] for line in lines]
    assert "Connected" in [line["message"] for line in lines] and "WARN" in [line["level"] for line in lines]

    [success] = [line for line in lines if line["span"].get("seed") == 7]
    times = {"total_time", "validation_time", "queue_time", "inference_time", "time_per_token"}
    assert success["message"] == "Success" and success["span"].keys() > times
    assert success["span"]["parameters"] == "max_new_tokens: 6, stop_sequences: 1, temperature: 0.5"
    assert (success["fields"]["generated_tokens"], success["fields"]["trace_id"]) == (6, trace)
    assert success["fields"]["request_id"] == trace
    assert Path(success["filename"]).suffix == ".rs" and success["line_number"] > 0
    assert PROMPT not in traced.log and "sesame" not in traced.log


def test_the_series_that_tgis_dashboards_read_are_exported(traced):
    text = traced.client.get("/metrics").text
    times = "duration validation_duration queue_duration inference_duration mean_time_per_token_duration"
    lengths = "input_length generated_tokens max_new_tokens"
    expected = {
        "counter": ["request_count", "request_success", "request_failure"]
        + [f"batch_inference_{name}" for name in ("count", "success", "failure")],
        "gauge": ["queue_size", "batch_current_size", "batch_current_max_tokens", "batch_max_total_tokens"],
        "histogram": [f"request_{name}" for name in f"{times} {lengths}".split()]
        + [f"batch_{name}" for name in ("inference_duration", "forward_duration", "decode_duration", "next_size")],
    }
    assert {f"# TYPE tgi_{name} {kind}" for kind, names in expected.items() for name in names} <= set(text.splitlines())
    failures = {"validation", "overloaded", "template", "generation", "incomplete", "dropped"}
    assert set(re.findall(r'^tgi_request_failure\{err="(\w+)"', text, re.MULTILINE)) >= failures

    def bounds(name):
        return [float(bound) for bound in re.findall(rf'tgi_{name}_bucket\{{le="([\d.]+)"', text)]

    assert bounds("request_duration") == pytest.approx([0.00015 * 1.5**power for power in range(35)])
    assert bounds("request_generated_tokens") == pytest.approx([5.12 * step for step in range(1, 101)])
