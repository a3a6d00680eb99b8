"""Responses and Messages on a server that has a key, is full, is starting, or loses its shard."""

import contextlib
import os
import signal

import anthropic
import httpx
import pytest
from agent_model import save_agent_model, user
from harness import FAULTY, Server, wait_until

KEY = "sesame"
PAGE = "https://app.example"
BODIES = {
    "/v1/responses": {"input": "#words"},
    "/v1/messages": {"messages": [user("#words")], "max_tokens": 20},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("accidents"))


@pytest.fixture(scope="module")
def hold(tmp_path_factory):
    """While this file exists, new shards do not finish loading."""
    return tmp_path_factory.mktemp("accidents") / "hold"


@pytest.fixture(scope="module")
def small(folder, hold):
    flags = ["--max-concurrent-requests", 2, "--response-store-size", 0, "--cors-allow-origin", PAGE]
    with Server(*flags, "--api-key", KEY, model=folder, env={**FAULTY, "HOLD": hold}) as server:
        server.client.headers["X-Api-Key"] = KEY
        yield server


@contextlib.contextmanager
def paused(server):
    shard = server.children()["shard 0"]
    os.kill(shard, signal.SIGSTOP)
    try:
        yield shard
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(shard, signal.SIGCONT)


def open_streams(server):
    """A stream of each API, which has had its first event."""
    streams = [server.stream(path, body | {"stream": True}) for path, body in BODIES.items()]
    assert [next(stream)["type"] for stream in streams] == ["response.created", "message_start"]
    return streams


def test_either_header_carries_the_key(small):
    def reply(path, **headers):
        return httpx.post(small.url + path, json=BODIES[path], headers=headers, trust_env=False)

    right, wrong = ({"X-Api-Key": key, "Authorization": f"Bearer {key}"} for key in [KEY, "other"])
    for path in BODIES:
        assert [reply(path, **{name: value}).status_code for name, value in right.items()] == [200, 200]
        assert [reply(path, **wrong | {name: value}).status_code for name, value in right.items()] == [200, 200]
        assert (reply(path, **wrong).status_code, reply(path).status_code) == (401, 401)
    for method in ["GET", "DELETE"]:
        assert httpx.request(method, f"{small.url}/v1/responses/resp_0", trust_env=False).status_code == 401
    with anthropic.Anthropic(base_url=small.url, api_key="other") as client:
        assert client.with_options(api_key=KEY).messages.count_tokens(model="any", messages=[user("a")]).input_tokens
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            client.messages.count_tokens(model="any", messages=[user("a")])
    assert refusal.value.body["error"]["type"] == "authentication_error"


def test_a_page_may_delete_a_response(small):
    asked = {"Origin": PAGE, "Access-Control-Request-Method": "DELETE"}
    assert "DELETE" in small.client.options("/v1/responses/a", headers=asked).headers["access-control-allow-methods"]


def test_a_store_of_no_bytes_says_that_it_keeps_nothing(small):
    response = small.client.post("/v1/responses", json={"input": "#words"}).json()
    absent = small.client.get(f"/v1/responses/{response['id']}")
    assert response["store"] is False and absent.status_code == 404 and "--response-store-size" in absent.text


def test_a_full_server_sheds_load_and_a_client_that_leaves_frees_its_place(small):
    before = small.metrics()

    def failures(kind):
        name = f'request_failure{{err="{kind}"}}'
        return small.metrics().get(name, 0) - before.get(name, 0)

    with paused(small):
        streams = open_streams(small)
        for path, body in BODIES.items():
            refused = small.client.post(path, json=body)
            assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
            assert refused.headers["retry-after"] == "1"
        for stream in streams:
            stream.close()
        wait_until(lambda: failures("dropped") == 2, "both requests to be cancelled")
    assert [small.client.post(path, json=body).status_code for path, body in BODIES.items()] == [200, 200]
    assert (failures("overloaded"), small.metrics()["request_success"] - before.get("request_success", 0)) == (2, 2)


@pytest.mark.thorough
def test_a_long_silence_is_filled_with_events(small, hold):
    hold.touch()
    os.kill(small.children()["shard 0"], signal.SIGKILL)
    responses, messages = open_streams(small)
    assert next(messages) == {"type": "ping"}
    waiting = [next(responses), next(responses)]
    hold.unlink()
    assert [(event["type"], event["sequence_number"]) for event in waiting] == [
        ("response.in_progress", n) for n in [1, 2]
    ]
    assert [list(stream)[-1]["type"] for stream in [responses, messages]] == ["response.completed", "message_stop"]


def test_a_start_and_a_lost_shard_are_told_in_each_apis_shape(folder, hold):
    hold.touch()
    with Server("--max-restarts", 0, model=folder, env={**FAULTY, "HOLD": hold}, wait=False) as server:
        url = "http://" + server.wait_for_log(r"is starting on (\S+)")[1]
        early = [httpx.post(url + path, json=body, trust_env=False, timeout=60) for path, body in BODIES.items()]
        kinds = [(reply.status_code, reply.json()["error"]["type"]) for reply in early]
        assert kinds == [(503, "server_error"), (503, "overloaded_error")]
        hold.unlink()
        server.wait_until_ready()
        with paused(server) as shard:
            streams = open_streams(server)
            os.kill(shard, signal.SIGKILL)
        failed, error = (list(stream)[-1] for stream in streams)
    response = failed["response"]
    assert (failed["type"], response["error"]["code"], response["store"]) == ("response.failed", "server_error", False)
    assert (error["type"], error["error"]["type"]) == ("error", "api_error")
