"""TGI's own Python client, `text-generation` 0.7, whose models of the replies are strict."""

import asyncio

import pytest
from checkpoints import save_tiny
from harness import Server
from text_generation import AsyncClient, Client, errors
from text_generation.types import FinishReason, Message

COUNTING = "1, 2, 3,"
# The client warns that it is deprecated, and that pydantic's methods which it calls are.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def client(server):
    return Client(server.url, timeout=120)


def test_it_generates_with_details(client):
    reply = client.generate(COUNTING, max_new_tokens=3, decoder_input_details=True, top_n_tokens=2)
    details = reply.details
    assert (reply.generated_text, details.finish_reason, details.seed) == (" 4,", FinishReason.Length, None)
    assert "".join(token.text for token in details.prefill) == COUNTING and details.prefill[0].logprob is None
    assert [top[0] for top in details.top_tokens] == details.tokens and {len(top) for top in details.top_tokens} == {2}


def test_its_options_are_honoured(client):
    reply = client.generate(COUNTING, stop_sequences=["5"], return_full_text=True)
    assert (reply.generated_text, reply.details.finish_reason) == (COUNTING + " 4, 5", FinishReason.StopSequence)
    first, second = (client.generate("Once", max_new_tokens=4, do_sample=True, top_k=50, seed=3) for _ in range(2))
    assert first == second and first.details.seed == 3
    best = client.generate("Once", max_new_tokens=2, do_sample=True, best_of=2, watermark=True)
    assert len(best.details.best_of_sequences) == 1


def test_it_streams(client):
    *early, last = events = list(client.generate_stream(COUNTING, max_new_tokens=3))
    assert "".join(event.token.text for event in events) == last.generated_text == " 4,"
    assert last.details.generated_tokens == 3 and {event.details for event in early} == {None}


def test_it_chats(client):
    reply = client.chat([Message(role="user", content="Say hi.")], max_tokens=4, temperature=0)
    assert reply.choices[0].message.content and reply.usage["completion_tokens"] == 4


def test_the_asynchronous_client_generates_and_streams(server):
    async def texts():
        client = AsyncClient(server.url, timeout=120)
        pieces = [event.token.text async for event in client.generate_stream(COUNTING, max_new_tokens=3)]
        return "".join(pieces), (await client.generate(COUNTING, max_new_tokens=3)).generated_text

    assert asyncio.run(texts()) == (" 4,", " 4,")


@pytest.mark.parametrize("method", ["generate", "generate_stream"])
def test_it_raises_its_own_error_for_bad_input(client, method):
    with pytest.raises(errors.ValidationError, match=r"^Input validation error: `stop`"):
        list(getattr(client, method)(COUNTING, stop_sequences=list("abcde")))


def test_it_raises_its_own_error_when_the_server_is_full(tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=1 << 17)
    with Server("--max-concurrent-requests", 1, model=model) as server:
        client = Client(server.url, timeout=120)
        running = server.generate_stream("w1")
        next(running)
        with pytest.raises(errors.OverloadedError, match=r"^Model is overloaded"):
            client.generate("w1")
        with pytest.raises(errors.OverloadedError):
            next(client.generate_stream("w1"))
        running.close()
