"""The API key, and calls from web pages."""

from pathlib import Path

import httpx
import openai
import pytest
from harness import Server

KEY = "Open-sesame"
PAGE = "https://app.example"
BODY = {"inputs": "w1", "parameters": {"max_new_tokens": 2}}
POSTS = (
    "/ /generate /generate_stream /invocations /vertex /tokenize /chat_tokenize /v1/chat/completions /v1/completions"
)


@pytest.fixture(scope="module")
def guarded(tiny):
    flags = ("--cors-allow-origin", "http://other.example", "--cors-allow-origin", f"{PAGE}/", "--env")
    with Server(*flags, model=tiny, env={"API_KEY": KEY, "LOG_LEVEL": "debug"}) as server:
        yield server


def preflight(server, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
    return server.client.options("/generate", headers={"Origin": origin, **asked})


@pytest.mark.parametrize("path", POSTS.split())
def test_every_route_that_works_wants_the_key(guarded, path):
    response = guarded.client.post(path, json=BODY)
    assert (response.status_code, response.content, response.headers["www-authenticate"]) == (401, b"", "Bearer")


def test_probes_and_scrapers_need_no_key(guarded):
    paths = ["/", "/health", "/ping", "/info", "/metrics", "/v1/models"]
    assert {guarded.client.get(path).status_code for path in paths} == {200}


def test_only_the_exact_key_opens(guarded):
    def status(authorization):
        return guarded.client.post("/generate", json=BODY, headers={"Authorization": authorization}).status_code

    assert (status(f"Bearer {KEY}"), status(f"bearer {KEY}")) == (200, 200)
    wrong = [f"Bearer {key}" for key in (KEY.lower(), KEY[:-1], KEY + "e", KEY[:-1] + "x")]
    assert {status(one) for one in [*wrong, KEY, f"Basic {KEY}", "Bearer", b"Bearer \xff"]} == {401}


def test_a_large_body_without_the_key_still_gets_its_status(guarded):
    assert guarded.client.post("/generate", json={"inputs": "w1 " * 600_000}).status_code == 401


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_openai_client_passes_its_key(guarded):
    options = {"model": "any", "prompt": "w1", "max_tokens": 2}
    with openai.OpenAI(base_url=f"{guarded.url}/v1", api_key=KEY, max_retries=0) as client:
        assert client.completions.create(**options).usage.completion_tokens == 2
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").completions.create(**options)


def test_the_key_reaches_no_log_reply_or_child(guarded):
    guarded.client.post("/generate", json=BODY, headers={"Authorization": f"Bearer {KEY}"})
    guarded.wait_for_log("Success")
    assert KEY not in guarded.log + guarded.client.get("/info").text + guarded.client.get("/metrics").text
    children = guarded.children()
    assert children.keys() == {"router", "shard 0"}
    for pid in children.values():
        assert all(KEY.encode() not in Path(f"/proc/{pid}/{name}").read_bytes() for name in ("cmdline", "environ"))


def test_a_listed_page_may_send_its_key_and_read_a_refusal(guarded):
    allowed = preflight(guarded, PAGE)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
    assert allowed.headers["access-control-allow-headers"] == "authorization,content-type"
    assert "POST" in allowed.headers["access-control-allow-methods"]
    refused = guarded.client.post("/generate", json=BODY, headers={"Origin": PAGE})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, PAGE)
    assert "access-control-allow-origin" not in preflight(guarded, f"{PAGE}.test").headers


def test_on_loopback_no_page_may_call_unless_asked(server, tiny):
    assert "access-control-allow-origin" not in preflight(server, PAGE).headers
    with Server(model=tiny, env={"CORS_ALLOW_ORIGIN": "*"}) as shared:
        reply = httpx.post(f"{shared.url}/generate", json=BODY, headers={"Origin": PAGE}, trust_env=False)
    assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, "*")
