"""The API key, the names by which the server is called, and calls from web pages."""

import json
from pathlib import Path

import openai
import pytest
from harness import Server

KEY = "Open-sesame"
PAGE = "https://app.example"
KEYED = {"Authorization": f"Bearer {KEY}"}
BODY = {"inputs": "w1", "parameters": {"max_new_tokens": 2}}
OPEN = "/ /health /ping /live /healthz /docs /docs/start.js /api-doc/openapi.json /playground"
POSTS = (
    "/ /generate /generate_stream /invocations /vertex /tokenize /chat_tokenize /v1/chat/completions /v1/completions"
)


@pytest.fixture(scope="module")
def guarded(tiny):
    flags = ("--cors-allow-origin", "http://other.example", "--cors-allow-origin", f"{PAGE}/", "--env")
    with Server(
        *flags, model=tiny, env={"API_KEY": KEY, "LOG_LEVEL": "debug", "AIP_HEALTH_ROUTE": "/metrics"}
    ) as server:
        yield server


def preflight(server, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,content-type"}
    return server.client.options("/generate", headers={"Origin": origin, **asked})


@pytest.mark.parametrize("path", POSTS.split())
def test_every_route_that_works_wants_the_key(guarded, path):
    response = guarded.client.post(path, json=BODY)
    assert (response.status_code, response.content, response.headers["www-authenticate"]) == (401, b"", "Bearer")


def test_only_probes_and_static_pages_need_no_key(guarded):
    for path in OPEN.split():
        assert (guarded.client.get(path).status_code, guarded.client.head(path).status_code) == (200, 200), path
    # Vertex AI's name for the probe is /metrics here, which must not open that route.
    for path in ["/info", "/metrics", "/v1/models"]:
        assert (guarded.client.get(path).status_code, guarded.client.head(path).status_code) == (401, 401), path
        assert guarded.client.get(path, headers=KEYED).status_code == 200
    assert {guarded.client.get(path).status_code for path in ["/docs/%2e%2e/info", "/generate", "/absent"]} == {401}
    paths = guarded.client.get("/api-doc/openapi.json").json()["paths"]
    assert "security" in paths["/metrics"]["get"] and "security" not in paths["/live"]["get"]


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
    replies = [guarded.client.get(path, headers=KEYED).raise_for_status().text for path in ("/info", "/metrics")]
    assert KEY not in guarded.log + "".join(replies)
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
    with Server(model=tiny, env={"CORS_ALLOW_ORIGIN": "*", "ALLOWED_HOSTS": "llm.example"}) as shared:
        reply = shared.client.post("/generate", json=BODY, headers={"Origin": PAGE, "Host": "llm.example:443"})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, "*")
        assert shared.client.get("/info", headers={"Host": "pages.example"}).status_code == 403


@pytest.mark.parametrize(
    "kind",
    [None, "text/plain", "text/plain; application/json", "application/x-www-form-urlencoded", "multipart/form-data"],
)
def test_what_a_page_can_post_without_a_preflight_does_no_work(server, kind):
    headers = {"Origin": PAGE} | ({"Content-Type": kind} if kind else {})
    for path in [*POSTS.split(), "/mii/any"]:
        reply = server.client.post(path, content=json.dumps(BODY), headers=headers)
        assert reply.status_code == 415 and "access-control-allow-origin" not in reply.headers


def test_on_loopback_another_sites_name_is_refused_unless_there_is_a_key(server, guarded):
    foreign = {"Host": "pages.example:3000"}
    for method, path in [("POST", "/generate"), ("GET", "/info"), ("GET", "/playground"), ("GET", "/absent")]:
        reply = server.client.request(method, path, json=BODY, headers=foreign)
        assert reply.status_code == 403 and "--allowed-hosts" in reply.json()["error"]
    assert "pages.example" in server.client.get("/v1/models", headers=foreign).json()["error"]["message"]
    assert server.client.get("/info", headers={"Host": "localhost:8080"}).status_code == 200
    assert guarded.client.get("/info", headers=foreign | KEYED).status_code == 200
