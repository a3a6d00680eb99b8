"""The OpenAPI document against the running server. `make fuzz` runs the same with many more cases."""

import os
import re
import shutil
import subprocess
import sys

import jsonschema
import pytest
from checkpoints import save_tiny
from harness import CHECKOUT, Server

DOCUMENT = "/api-doc/openapi.json"
KEY = "sesame"
KEYED = {"Authorization": f"Bearer {KEY}"}
CASES, SEED = int(os.environ.get("FUZZ_CASES", 0)), os.environ.get("FUZZ_SEED", "1")
SECONDS = 3600 if CASES else 600
# The hosts' routes only pass a body on to the others, and their bodies are the slowest to make up.
SHORT = ["--max-examples", "12", "--phases", "examples,fuzzing", "--exclude-tag", "Hosts"]
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,"
    "response_schema_conformance"
)


@pytest.fixture(scope="module")
def quick(smol_folder, tmp_path_factory):
    """Tiny weights with the real tokenizer and template, so that chats, tools and grammars all run, and quickly."""
    folder = save_tiny(tmp_path_factory.mktemp("quick"), vocab_size=49152, eos_token_id=2)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copyfile(smol_folder / name, folder / name)
    with Server("--max-total-tokens", 192, "--api-key", KEY, model=folder) as server:
        yield server


@pytest.fixture(scope="module")
def document(quick):
    return quick.client.get(DOCUMENT).json()


def test_the_manual_and_the_document_have_the_same_routes(document):
    manual = (CHECKOUT / "docs/api.md").read_text()
    rows = re.findall(r"^\| `(GET|POST|DELETE) (.*?) \|", manual, re.MULTILINE)
    listed = {(method.lower(), path) for method, paths in rows for path in re.findall(r"/[^`]*", paths)}
    described = {(method, path) for path, methods in document["paths"].items() for method in methods}
    assert listed == described | {("get", "/docs"), ("get", DOCUMENT), ("get", "/playground")}


def test_each_example_fits_its_schema_and_is_answered(quick, document):
    posts = {path: methods["post"] for path, methods in document["paths"].items() if "post" in methods}
    for path, operation in posts.items():
        assert operation["security"] and "401" in operation["responses"]
        content = operation["requestBody"]["content"]["application/json"]
        for example in content["examples"].values():
            jsonschema.validate(example["value"], content["schema"] | {"components": document["components"]})
            response = quick.client.post(path, json=example["value"], headers=KEYED)
            # With --lora-directory, the generated requests would all fail for their `model`.
            assert response.status_code == (403 if "lora" in path else 200), response.text


def test_the_page_needs_no_key_and_nothing_from_elsewhere(quick):
    page = quick.client.get("/docs/", follow_redirects=True)
    assert (page.url.path, page.headers["content-security-policy"].split(";")[0]) == ("/docs", "default-src 'self'")
    links = [link for link in re.findall(r'(?:src|href)="(.*?)"', page.text) if link != "data:,"]
    assert [link.partition("/")[0] for link in links] == ["docs"] * 3
    assert all(quick.client.get(f"/{link}").raise_for_status().content for link in links)


def test_the_playground_needs_no_key_and_nothing_from_elsewhere(quick):
    page = quick.client.get("/playground/", follow_redirects=True)
    assert (page.url.path, page.headers["content-type"]) == ("/playground", "text/html; charset=utf-8")
    policy = dict(rule.split(" ", 1) for rule in page.headers["content-security-policy"].split("; "))
    assert policy.items() >= {"default-src": "'none'", "script-src": "'self'", "connect-src": "'self'"}.items()
    links = re.findall(r'(?:src|href)="(.*?)"', page.text)
    assert links == ["data:,", "playground/style.css", "playground/main.js", "docs"]
    imports = re.findall(r'from "\./(.*?)"', quick.client.get("/playground/main.js").text)
    types = [quick.client.get(f"/playground/{name}").headers["content-type"] for name in ["style.css", *imports]]
    assert [one.partition(";")[0] for one in types] == ["text/css", *["text/javascript"] * 3]
    assert quick.client.get("/info", headers=KEYED).json()["supports_chat"] is True


@pytest.mark.timeout(SECONDS + 60)
def test_generated_requests_get_the_replies_that_the_document_promises(quick, tmp_path):
    effort = ["--max-examples", str(CASES)] if CASES else SHORT
    command = [sys.executable, "-m", "schemathesis.cli", "run", quick.url + DOCUMENT, "--checks", CHECKS, *effort]
    command += ["--seed", SEED, "--generation-database", "none", "--suppress-health-check", "all", "--no-color"]
    command += ["--header", f"Authorization: Bearer {KEY}", "--request-timeout", "60"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"NO_PROXY": "*"}, check=True, timeout=SECONDS)

    # A request that fails in a shard gets 424, which the document allows. That is right only for a grammar that
    # the model cannot follow: its vocabulary lacks some control characters.
    metrics = quick.client.get("/metrics", headers=KEYED).raise_for_status().text
    failures = re.findall(r'^tgi_request_failure\{err="generation"\} (\d+)', metrics, re.MULTILINE)
    errors = [line for line in quick.log.splitlines() if " ERROR " in line]
    assert [line for line in errors if "the grammar cannot go on: it allows no next token" not in line] == []
    assert sum(map(int, failures)) == len(errors)
    assert "panicked" not in quick.log
