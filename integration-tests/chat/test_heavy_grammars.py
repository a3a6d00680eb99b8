"""Schemas that are, or are nearly, too much to compile."""

import contextlib
import itertools
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from harness import Server, is_running, wait_until


def constrained(schema):
    return {"inputs": "a", "parameters": {"max_new_tokens": 1, "grammar": {"type": "json", "value": schema}}}


def properties(count, prefix="p"):
    return {f"{prefix}{number}": {} for number in range(count)}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": properties(1001)}, "at most 1000 properties. Given: 1001"),
        ({"items": {"required": list(properties(100_000))}}, "at most 1000 properties. Given: 100000"),
        ({"enum": [{"a": properties(1001)}]}, "at most 1000 properties. Given: 1001"),
        ({"properties": properties(129), "minProperties": 1}, "at most 128 properties. Given: 129"),
        ({"allOf": [{"properties": properties(900, name)} for name in "abcdef"]}, "at most 5000 properties in all"),
    ],
    ids=["declared", "required", "literal", "counted", "joined"],
)
def test_a_schema_that_would_take_long_to_compile_is_refused(server, schema, cause):
    response = server.client.post("/generate", json=constrained(schema))
    assert (response.status_code, cause in response.text) == (422, True), response.text[:500]


def test_the_widest_object_that_is_allowed_works(server):
    schema = {"type": "object", "properties": properties(1000), "required": list(properties(1000))}
    text = server.generate("a", max_new_tokens=8, grammar={"type": "json", "value": schema})["generated_text"]
    assert '"p0"' in text


def test_the_deepest_body_and_schema_that_are_allowed_work(server):
    schema = {"const": 1}
    for _ in range(123):
        schema = {"type": "array", "items": schema, "minItems": 1, "maxItems": 1}
    assert server.generate("a", max_new_tokens=2, grammar={"type": "json", "value": schema})["generated_text"][0] == "["


def sandboxes(server):
    return [child for child in psutil.Process(server.children()["router"]).children() if is_running(child.pid)]


def test_schemas_that_would_take_gigabytes_are_refused_and_hold_up_no_other(server):
    # The `$ref` hides from the check of sizes that the count applies to all these.
    wide = {"properties": properties(500), "additionalProperties": False}
    schemas = [{"$defs": {"wide": wide}, "$ref": "#/$defs/wide", "minProperties": 1}] * 2 + [{"type": "array"}]
    with ThreadPoolExecutor(3) as pool:
        *heavy, light = pool.map(lambda schema: server.client.post("/generate", json=constrained(schema)), schemas)
    assert light.json()["generated_text"][0] == "["
    for reply in heavy:
        assert reply.status_code == 422 and "to compile. Make it smaller" in reply.text, reply.text


def begin_a_long_compile(server):
    """Returns the client's connection, and the sandbox, which has far more work left than its time allows."""
    # To join the two, llguidance copies the whole of the second for each value of the first.
    words = {"type": "array", "items": {"enum": [f"v{number}" for number in range(20_000)]}}
    schema = {"allOf": [{"enum": list(range(20_000))}, words]}
    body = json.dumps(constrained(schema))
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    head = (
        f"POST /generate HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
    )
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    [sandbox] = wait_until(
        lambda: [one for one in sandboxes(server) if one.cpu_times().user > 0.3], "a busy sandbox", 20
    )
    return connection, sandbox


def test_a_sandbox_ends_by_a_kill_or_with_its_client_or_with_the_router(smol_folder):
    with Server(model=smol_folder) as server:
        connection, sandbox = begin_a_long_compile(server)
        sandbox.kill()
        with connection, connection.makefile() as reply:
            assert reply.readline().split()[1] == "429"
        server.wait_for_log("ended while it tried a grammar.*SIGKILL")

        connection, sandbox = begin_a_long_compile(server)
        # Neither the port nor the control stream.
        assert sandbox.num_fds() == 3
        connection.close()
        wait_until(lambda: not is_running(sandbox.pid), "the sandbox to be killed", seconds=5)

        connection, sandbox = begin_a_long_compile(server)
        with connection:
            # So that the launcher kills nothing.
            server.process.send_signal(signal.SIGSTOP)
            try:
                os.kill(server.children()["router"], signal.SIGKILL)
                wait_until(lambda: not is_running(sandbox.pid), "the sandbox to end", seconds=5)
            finally:
                server.process.send_signal(signal.SIGCONT)


def test_only_a_new_grammar_needs_a_sandbox_and_one_that_dies_while_idle_fails_no_request(smol_folder):
    def ask(number):
        assert server.client.post("/generate", json=constrained({"const": number})).status_code == 200
        return sandboxes(server)

    numbers = itertools.count()
    with Server(model=smol_folder) as server:
        # On a slow machine the first may not be kept.
        for sandbox in wait_until(lambda: ask(next(numbers)), "an idle sandbox"):
            with contextlib.suppress(psutil.NoSuchProcess):
                sandbox.kill()
        wait_until(lambda: not sandboxes(server), "its end")
        assert ask(0) == []
        ask(next(numbers))
    assert "compiled untried" not in server.log


def test_the_largest_schemas_pass_whatever_memory_pythons_hooks_have_taken(smol_folder, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import mmap\ntaken = mmap.mmap(-1, 300 << 20, mmap.MAP_PRIVATE)")
    objects = [{"properties": properties(1000, name), "required": list(properties(1000, name))} for name in "abcde"]
    with Server(model=smol_folder, env={"PYTHONPATH": tmp_path}) as server:
        for schema in [{"anyOf": objects}, {"enum": [f"value {number}" for number in range(40_000)]}]:
            reply = server.client.post("/generate", json=constrained(schema))
            assert reply.status_code == 200, reply.text
    assert "compiled untried" not in server.log
