"""The real clients, unchanged, on the real model."""

import huggingface_hub
import openai
import pytest
from harness import SMOL

COUNTING = "1, 2, 3,"
HI = [{"role": "user", "content": "Say hi."}]


@pytest.fixture
def hub(server, monkeypatch):
    # The client takes offline mode to forbid every request, even one to this machine.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with huggingface_hub.InferenceClient(server.url, token="ignored", timeout=120) as client:
        yield client


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="ignored", max_retries=0, timeout=120) as client:
        yield client


def test_the_hub_client_generates(hub):
    assert hub.text_generation(COUNTING, max_new_tokens=3) == COUNTING + " 4,"
    assert hub.text_generation(COUNTING, max_new_tokens=3, return_full_text=False) == " 4,"
    assert "".join(hub.text_generation(COUNTING, max_new_tokens=3, stream=True)) == " 4,"
    details = hub.text_generation(COUNTING, max_new_tokens=3, details=True, decoder_input_details=True).details
    assert (details.finish_reason, len(details.prefill), len(details.tokens)) == ("length", 8, 3)
    *_, last = hub.text_generation(COUNTING, max_new_tokens=3, details=True, stream=True)
    assert last.details.generated_tokens == 3


@pytest.mark.parametrize("stream", [False, True])
def test_the_hub_client_raises_its_own_error(hub, stream):
    with pytest.raises(huggingface_hub.errors.ValidationError, match="`top_p` must be"):
        hub.text_generation(COUNTING, top_p=2, stream=stream)


def test_the_hub_client_chats(hub):
    text = hub.chat_completion(HI, max_tokens=4, temperature=0).choices[0].message.content
    chunks = hub.chat_completion(HI, max_tokens=4, temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text != ""


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_openai_client_lists_and_completes(client):
    assert [model.id for model in client.models.list()] == [SMOL]
    options = {"model": "any", "prompt": COUNTING, "max_tokens": 3, "temperature": 0}
    assert client.completions.create(**options).choices[0].text == " 4,"
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**options, stream=True)) == " 4,"


def test_the_openai_client_joins_a_stream_into_the_whole_reply(client):
    options = {"model": "any", "messages": HI, "max_tokens": 6, "n": 2, "seed": 1, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**options)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        joined = stream.until_done().current_completion_snapshot
    counts = [reply.usage.model_dump(exclude={"prompt_tokens_details"}) for reply in [joined, whole]]
    assert counts[0] == counts[1] and len(whole.choices) == 2
    for ours, theirs in zip(whole.choices, joined.choices, strict=True):
        assert (theirs.message.role, theirs.message.content) == ("assistant", ours.message.content)
        assert theirs.finish_reason == ours.finish_reason
        assert "".join(token.token for token in ours.logprobs.content) == ours.message.content
        assert {len(token.top_logprobs) for token in [*ours.logprobs.content, *theirs.logprobs.content]} == {2}


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_raises_its_own_error(client, stream):
    with pytest.raises(openai.BadRequestError, match="`temperature` must be") as raised:
        client.chat.completions.create(model="any", messages=HI, temperature=-1, stream=stream)
    assert raised.value.param == "temperature"
