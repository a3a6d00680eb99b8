"""The fields that vLLM's users send, the model's own defaults, and the fields that are refused."""

import json

import pytest
import torch
import transformers
from checkpoints import edit_json, load_reference, reference_logprobs
from harness import Server
from tokenizers import Tokenizer, processors

COUNTING = "1, 2, 3,"
HI = [{"role": "user", "content": "Say hi."}]
BOS = "<|endoftext|>"
TEMPLATE = """{{ bos_token }}{% for d in documents or [] %}[{{ d.text }}]{% endfor %}\
{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}\
{% if add_generation_prompt %}<|im_start|>assistant{{ ' quickly' if enable_thinking is false }}\n{% endif %}"""


@pytest.fixture(scope="module")
def folder(smol_folder, tmp_path_factory):
    """The real model, with a BOS, and a generation config that samples among one token."""
    folder = tmp_path_factory.mktemp("fields")
    for name in ["config.json", "model.safetensors"]:
        (folder / name).symlink_to(smol_folder / name)
    tokenizer = Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    edit_json(folder / "tokenizer_config.json", bos_token=BOS, eos_token="<|im_end|>", chat_template=TEMPLATE)
    (folder / "generation_config.json").write_text(
        json.dumps({"do_sample": True, "top_k": 1, "stop_strings": ["6, 7"], "min_new_tokens": 2})
    )
    return folder


@pytest.fixture(scope="module")
def custom(folder):
    with Server("--dtype", "float32", model=folder) as server:
        yield server


def post(server, path, body):
    response = server.client.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def complete(server, prompt=COUNTING, **fields):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 6, **fields}
    return post(server, "/v1/completions", body)["choices"][0]


def ids_of(server, text, **fields):
    return [token["id"] for token in post(server, "/tokenize", {"inputs": text, **fields})]


def test_the_generation_config_gives_the_defaults_under_v1_alone(custom):
    def texts(**fields):
        body = {"prompt": "My story:", "max_tokens": 8, "n": 4, "seed": 1, **fields}
        return {choice["text"] for choice in post(custom, "/v1/completions", body)["choices"]}

    assert texts() == texts(temperature=2) == texts(temperature=0) == texts(top_k=-1, top_p=0)
    assert texts(top_k=-1, do_sample=False) == texts()
    assert len(texts(top_k=-1)) == len(texts(top_k=0)) == 4
    sampled = [custom.generate("My story:", max_new_tokens=8, do_sample=True, seed=seed) for seed in range(3)]
    assert len({reply["generated_text"] for reply in sampled}) == 3


def test_it_gives_stop_strings_and_a_shortest_answer_too(custom):
    assert complete(custom, max_tokens=20)["text"] == " 4, 5, "
    ending = {"prompt": COUNTING, "logit_bias": {"2": 100}}
    counts = [
        post(custom, "/v1/completions", ending | more)["usage"]["completion_tokens"] for more in ({}, {"min_tokens": 0})
    ]
    assert counts == [3, 1]


def test_logprobs_under_v1_are_the_models_own(custom, folder):
    ids = ids_of(custom, COUNTING)
    expected = reference_logprobs(load_reference(folder), ids)[-1].topk(5).values
    changes = [{}, {"temperature": 0.3, "top_k": 2}, {"repetition_penalty": 2, "logit_bias": {"100": 90}}]
    for change in changes:
        top = complete(custom, max_tokens=1, logprobs=5, **change)["logprobs"]["top_logprobs"][0]
        torch.testing.assert_close(torch.tensor(list(top.values())[:5]), expected, atol=2e-3, rtol=0)
    tgi = custom.generate(COUNTING, max_new_tokens=1, top_k=1, details=True)
    assert tgi["details"]["tokens"][0]["logprob"] == 0


def test_prompt_logprobs_equal_transformers_on_both_routes(custom, folder):
    chat = post(custom, "/v1/chat/completions", {"messages": HI, "max_tokens": 0, "prompt_logprobs": 2})
    ids = [token["id"] for token in post(custom, "/chat_tokenize", {"messages": HI})["tokenize_response"]]
    first, *rest = chat["prompt_logprobs"]
    assert complete(custom, ids, prompt_logprobs=2)["prompt_logprobs"] == [first, *rest]
    assert (first, chat["usage"]["completion_tokens"], chat["choices"][0]["message"]["content"]) == (None, 0, "")
    for listed, id_, row in zip(rest, ids[1:], reference_logprobs(load_reference(folder), ids)[:-1], strict=True):
        best = row.topk(2).indices.tolist()
        ranks = {str(id_): None} | {str(id_): rank for rank, id_ in enumerate(best, 1)}
        assert {name: entry["rank"] for name, entry in listed.items()} == ranks
        assert all(entry["logprob"] == pytest.approx(row[int(name)].item(), abs=2e-3) for name, entry in listed.items())


def test_no_tokens_with_echo_gives_the_prompts_scores(server):
    scored, longer = (complete(server, echo=True, logprobs=1, max_tokens=count) for count in (0, 1))
    assert (scored["text"], scored["finish_reason"]) == (COUNTING, "length")
    assert scored["logprobs"] == {name: column[:-1] for name, column in longer["logprobs"].items()}


def test_bos_survives_truncation(custom):
    bos, *_, second_last, last = ids_of(custom, COUNTING)
    prefill = custom.generate(COUNTING, truncate=3, max_new_tokens=1, decoder_input_details=True)["details"]["prefill"]
    assert [token["id"] for token in prefill] == [bos, second_last, last] and bos == 0
    echoed = complete(custom, truncate_prompt_tokens=3, echo=True, logprobs=0, max_tokens=0)
    assert (echoed["text"], echoed["logprobs"]["tokens"]) == ("3,", [BOS, "3", ","])
    chat = {"messages": HI, "max_tokens": 0, "prompt_logprobs": 0, "truncate_prompt_tokens": 3}
    kept = [int(*listed) for listed in post(custom, "/v1/chat/completions", chat)["prompt_logprobs"][1:]]
    whole = post(custom, "/chat_tokenize", {"messages": HI})["tokenize_response"]
    assert kept == [token["id"] for token in whole[-2:]]


def test_a_prompt_is_truncated_so_that_the_output_fits(tiny):
    with Server("--max-total-tokens", 64, model=tiny) as server:
        for keep in (-1, 64):
            body = {"prompt": "w1 " * 200, "max_tokens": 4, "truncate_prompt_tokens": keep}
            assert post(server, "/v1/completions", body)["usage"]["prompt_tokens"] == 60


def test_add_special_tokens(custom):
    def count(path, **body):
        return post(custom, path, {"max_tokens": 1, **body})["usage"]["prompt_tokens"]

    assert ids_of(custom, "a") == [0, *ids_of(custom, "a", add_special_tokens=False)]
    assert [count("/v1/completions", prompt="a", add_special_tokens=add) for add in (None, False)] == [2, 1]
    plain, doubled = (count("/v1/chat/completions", messages=HI, add_special_tokens=add) for add in (None, True))
    assert doubled == plain + 1


@pytest.mark.parametrize(
    "fields",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"add_generation_prompt": True, "enable_thinking": False, "documents": [{"text": "a"}, {"text": "b"}]},
    ],
)
@pytest.mark.parametrize("messages", [HI, [*HI, {"role": "assistant", "content": "Well"}]], ids=["user", "assistant"])
def test_the_templates_arguments_mean_what_they_mean_to_transformers(custom, folder, messages, fields):
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tokenize=False, **fields
    )
    assert post(custom, "/chat_tokenize", {"messages": messages, **fields})["templated_text"] == expected


def test_other_servers_switches_turn_thinking_off(custom):
    def prompt(fields):
        return post(custom, "/chat_tokenize", {"messages": HI, **fields})["templated_text"]

    switches = [{"think": False}, {"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}]
    assert {prompt(switch) for switch in switches} == {prompt({"enable_thinking": False})} != {prompt({"think": True})}


def test_stop_tokens_and_strings_stay_out_of_the_text_unless_asked_for(server):
    (five,) = ids_of(server, "5")
    cases = [
        ({"stop_token_ids": [five]}, " 4, "),
        ({"stop_token_ids": [five], "include_stop_str_in_output": True}, " 4, 5"),
        ({"stop": ", 5", "include_stop_str_in_output": True}, " 4, 5"),
    ]
    for fields, text in cases:
        choice = complete(server, **fields)
        assert (choice["text"], choice["finish_reason"]) == (text, "stop")
    assert complete(server, stop=",", min_tokens=3, max_tokens=20)["text"] == " 4, 5"
    assert "5" not in complete(server, stop_token_ids=[five], min_tokens=6)["text"]


def test_bad_words_and_allowed_tokens(server):
    question = "The capital of France is"
    assert "Paris" in complete(server, question)["text"]
    assert "Paris" not in complete(server, question, bad_words=["Paris"])["text"]
    assert complete(server, bad_words=["4, 5"])["text"].startswith(" 4, ") and "4, 5" in complete(server)["text"]
    assert "4, 5" not in complete(server, bad_words=["4, 5"])["text"]
    assert set(complete(server, allowed_token_ids=ids_of(server, "78"))["text"]) <= {"7", "8"}


def test_special_tokens_show_when_they_are_not_skipped(server):
    forced = {"logit_bias": {"1": 100}, "max_tokens": 2}
    assert complete(server, **forced)["text"] == ""
    assert complete(server, **forced, skip_special_tokens=False)["text"] == "<|im_start|>" * 2


def test_a_salt_keeps_prefixes_apart(server):
    def hits(**fields):
        before = server.metrics()["prefix_cache_hit_tokens"]
        complete(server, "A tenant's secret. " * 20, max_tokens=1, **fields)
        # The gauges follow a step, so one more is run.
        complete(server, "a", max_tokens=2)
        return server.metrics()["prefix_cache_hit_tokens"] > before

    salts = ["a", "a", "b", None, None]
    assert [hits(cache_salt=salt) for salt in salts] == [False, True, False, False, True]


def test_the_model_can_be_asked_for_by_name(server):
    (listed,) = server.client.get("/v1/models").json()["data"]
    assert server.client.get(f"/v1/models/{listed['id']}").json() == listed
    assert server.client.get(f"/v1/models/{listed['id'].replace('/', '%2F')}").json() == listed
    assert server.client.get("/v1/models/other/name").status_code == 404


@pytest.mark.parametrize(
    ("field", "used", "neutral", "advice"),
    [
        ("use_beam_search", True, False, "Leave it out"),
        ("num_beams", 4, 1.0, "Leave it out"),
        ("no_repeat_ngram_size", 3, 0, "Leave it out"),
        ("modalities", ["text", "audio"], ["text"], "Leave it out"),
        ("mirostat", 2, 0, "Leave it out"),
        ("logits_processors", ["a.b"], [], "Leave it out"),
        ("repeat_penalty", 1.1, 1, "Use `repetition_penalty`"),
        ("n_predict", 5, -1, "Use `max_"),
    ],
)
def test_a_field_that_would_change_the_output_is_refused_unless_it_is_neutral(server, field, used, neutral, advice):
    def bodies(value):
        yield "/v1/completions", {"prompt": "a", "max_tokens": 1, field: value}
        yield "/v1/chat/completions", {"messages": HI, "max_tokens": 1, field: value}
        yield "/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1, field: value}}
        yield "/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1}, field: value}

    for path, body in bodies(used):
        response = server.client.post(path, json=body)
        assert response.status_code in (400, 422) and f"`{field}` is not supported. {advice}" in response.text
    for path, body in bodies(neutral):
        post(server, path, body)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot go with `add_generation_prompt`"),
        ({"documents": [{"text": "a"}]}, "does not read `documents`"),
        ({"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, "has another value"),
        ({"allowed_token_ids": []}, "at least 1 id"),
        ({"allowed_token_ids": [2, 9], "stop_token_ids": [9], "min_tokens": 1}, "leaves no token"),
        ({"allowed_token_ids": [9], "response_format": {"type": "json_object"}}, "which decides the tokens"),
        ({"stop_token_ids": [49152]}, "token ids below 49152"),
        ({"chat_template_kwargs": {"x": [0] * 131_072}}, "at most 131072 JSON values"),
        ({"cache_salt": ""}, "from 1 to 1024 bytes"),
        ({"truncate_prompt_tokens": 0}, "must be -1, or at least 1"),
        ({"prompt_logprobs": 21}, "`prompt_logprobs` must be from 0 to 20"),
        ({"prompt_logprobs": 1, "stream": True}, "cannot be streamed"),
        ({"max_tokens": 0}, "must be at least 1"),
        ({"echo": True}, "`echo` is not supported"),
    ],
)
def test_a_wrong_value_is_named(server, fields, cause):
    response = server.client.post("/v1/chat/completions", json={"messages": HI, **fields})
    assert (response.status_code, cause in response.text) == (400, True), response.text


def test_generate_takes_the_fields_that_we_have(server):
    def text(**body):
        return post(server, "/generate", {"inputs": COUNTING, **body})["generated_text"]

    assert text(max_new_tokens=3, parameters={}) == text(max_new_tokens=3, do_sample=False) == " 4,"
    assert text(parameters={"stop_sequences": ["5"]}) == " 4, 5"
    assert text(parameters={"max_new_tokens": 2, "logit_bias": {ids_of(server, "x")[0]: 100}}) == "xx"
    assert text(parameters={"max_new_tokens": 3, "min_p": 1, "temperature": 9}) == " 4,"
    assert (
        text(parameters={"max_new_tokens": 12, "presence_penalty": 2})
        == complete(server, max_tokens=12, presence_penalty=2)["text"]
    )
    ends = {"logit_bias": {"2": 100}, "details": True}
    counts = [server.generate(COUNTING, min_new_tokens=n, **ends)["details"]["generated_tokens"] for n in (0, 3)]
    assert counts == [1, 4]
    twice = {"inputs": "a", "max_new_tokens": 1, "parameters": {"max_new_tokens": 2}}
    assert "another `max_new_tokens`" in server.client.post("/generate", json=twice).text
