"""Requests whose prompts or replies are large. The router's memory stays bounded, and others are served."""

import contextlib
import json
import re
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from checkpoints import save_tiny
from harness import CHECKOUT, Server, wait_until
from tokenizers import Tokenizer

CONTEXT = 131_072
HUGE = "1." * 1_850_000


@pytest.fixture(scope="module")
def tokenizer(smol_folder):
    return Tokenizer.from_file(str(smol_folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def roomy_folder(tokenizer, tmp_path_factory):
    """A long context and a real tokenizer."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = tmp_path_factory.mktemp("roomy")
    save_tiny(folder, vocab_size=tokenizer.get_vocab_size(), max_position_embeddings=CONTEXT, eos_token_id=2, **sizes)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    return folder


@pytest.fixture(scope="module")
def roomy(roomy_folder):
    with Server(model=roomy_folder) as server:
        yield server


@pytest.fixture(scope="module")
def capped(roomy_folder):
    """Its router is ended if it allocates 300 MiB more."""
    with Server(model=roomy_folder) as server:
        router = server.children()["router"]
        cap = (status_mib(router, "VmData") + 300) << 20
        resource.prlimit(router, resource.RLIMIT_DATA, (cap, cap))
        yield server


def status_mib(pid, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


@contextlib.contextmanager
def router_grows_by_less_than(server, mib):
    router = server.children()["router"]
    Path(f"/proc/{router}/clear_refs").write_text("5")
    before = status_mib(router, "VmHWM")
    yield
    assert status_mib(router, "VmHWM") - before < mib


def test_a_huge_text_is_tokenized_in_bounded_memory(roomy):
    # Whole, it would take 1,200 MiB.
    with router_grows_by_less_than(roomy, 150):
        refused = roomy.client.post("/generate", json={"inputs": HUGE})
        assert refused.status_code == 422 and f"at most {CONTEXT - 1} tokens" in refused.text
        kept = roomy.generate(f"{HUGE}2", truncate=3, max_new_tokens=1, decoder_input_details=True)
        assert [token["text"] for token in kept["details"]["prefill"]] == ["1", ".", "2"]


def test_a_long_text_has_the_tokens_that_the_library_gives_it_whole(roomy, tokenizer):
    docs = sorted((CHECKOUT / "docs").glob("*.md"))
    text = "".join(f"{path.read_text()}{' ' * 3000}漢字😀{'ab' * 3000}<|im_end|>" for path in docs)
    assert len(text) > 3 * 65_536
    with router_grows_by_less_than(roomy, 50):
        tokens = roomy.client.post("/tokenize", json={"inputs": text}).json()
    assert [token["id"] for token in tokens] == tokenizer.encode(text).ids


def test_a_large_reply_is_written_in_pieces_whole_or_streamed(tiny):
    body = {"prompt": [[5 + number] * 500 for number in range(64)], "max_tokens": 1, "temperature": 0}
    body |= {"echo": True, "logprobs": 20}
    with Server(model=tiny) as server, router_grows_by_less_than(server, 30):
        choices = server.client.post("/v1/completions", json=body).json()["choices"]
        *chunks, _ = server.stream("/v1/completions", body | {"stream": True})
    assert [len(choice["logprobs"]["top_logprobs"][-1]) for choice in choices] == [20] * 64
    assert sorted((chunk["choices"][0] for chunk in chunks), key=lambda choice: choice["index"]) == choices


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [[1] * 40_000] * 2, "n": 8, "echo": True, "max_tokens": 1},
        {"prompt": "a", "n": 16, "max_tokens": 100_000, "ignore_eos": True},
    ],
    ids=["prompts", "outputs"],
)
def test_a_reply_that_cannot_be_held_is_refused_before_any_work(roomy, body):
    response = roomy.client.post("/v1/completions", json=body | {"logprobs": 20})
    assert response.status_code == 400 and "MiB for its reply, and the limit is 128" in response.text


def test_large_replies_share_a_bounded_memory_and_small_ones_pass(roomy):
    # Each reserves 106 MiB, and is left long before it is computed.
    large = {"prompt": [1] * 31_000, "n": 16, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": True}
    with contextlib.ExitStack() as stack:
        replies = [stack.enter_context(roomy.client.stream("POST", "/v1/completions", json=large)) for _ in range(3)]
        assert [reply.status_code for reply in replies] == [200, 200, 429]
        assert "large replies" in json.loads(replies[2].read())["error"]["message"]
        assert roomy.metrics()["open_requests"] == 32
        assert roomy.client.post("/tokenize", json={"inputs": "a"}).status_code == 200
    wait_until(lambda: roomy.metrics()["open_requests"] == 0, "the requests to be cancelled")
    with roomy.client.stream("POST", "/v1/completions", json=large) as reply:
        assert reply.status_code == 200


def bodies(share):
    """Each kind of body that takes far more memory than its length: 4 MB of it, times `share`."""
    ids = [1] * int(2_000_000 * share)
    call = {"function": {"name": "f", "arguments": json.dumps({"a": ids}, separators=(",", ":"))}}
    hello = {"role": "user", "content": "Say hello. " * 6}
    return {
        "ids": {"prompt": ids},
        "texts": {"prompt": ["a"] * (len(ids) // 2)},
        "chat": {"messages": [hello] * int(43_000 * share)},
        "arguments": {"messages": [{"role": "assistant", "tool_calls": [call]}, hello]},
        "schema": {"prompt": "a", "response_format": {"type": "json", "value": {"examples": ids}}},
        "schema text": {"prompt": "a", "response_format": {"type": "json", "value": call["function"]["arguments"]}},
    }


def burst(server, body, path=None):
    """The replies to 16 copies of a body, sent at once."""

    def post(_):
        return server.client.post(path, content=content, headers={"Content-Type": "application/json"})

    if not path:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = body | {"max_tokens": 1, "truncate_prompt_tokens": 8}
    content = json.dumps(body, separators=(",", ":"))
    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(post, range(16)))


@pytest.mark.parametrize("kind", bodies(0))
def test_under_a_memory_cap_a_burst_is_served_in_turn_or_refused(capped, kind):
    # One of the sizes lies just inside the budgets, which is where too low an estimate would show.
    full, *smaller = (burst(capped, bodies(share)[kind]) for share in (1, 1 / 5, 1 / 13, 1 / 50, 1 / 200))
    assert {reply.status_code for reply in full} <= {413, 429}
    assert any("MiB of memory, and the server has only" in reply.text for reply in full)
    served = 400 if kind == "texts" else 200
    assert {reply.status_code for replies in smaller for reply in replies} <= {served, 413, 429}
    assert served in {reply.status_code for reply in smaller[-1]}
    assert capped.generate("a", max_new_tokens=1)


def agents_bodies(share):
    """As `bodies`, for Responses and Messages. Each prompt is too long for the model."""
    hello = {"role": "user", "content": [{"type": "text", "text": "Say hello. " * 12}]}
    messages, text = [hello] * int(20_000 * share), "a b " * int(1_000_000 * share)
    tool = {"type": "function", "name": "f", "parameters": {"properties": {"a": {"description": text}}}}
    return {
        "items": ("/v1/responses", {"input": messages}),
        "tools": ("/v1/responses", {"input": "a", "tools": [tool]}),
        "blocks": ("/v1/messages", {"messages": messages, "max_tokens": 1}),
    }


@pytest.mark.thorough
@pytest.mark.parametrize("kind", agents_bodies(0))
def test_under_a_memory_cap_a_burst_from_agents_is_refused_with_a_reason(capped, kind):
    statuses = set()
    for share in (1, 1 / 2, 1 / 4, 1 / 6):
        path, body = agents_bodies(share)[kind]
        statuses |= {reply.status_code for reply in burst(capped, body, path)}
    assert 400 in statuses and statuses <= {400, 413, 429}
    assert capped.generate("a", max_new_tokens=1)
