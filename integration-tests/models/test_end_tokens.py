"""Generation ends at the tokenizer's end token as well as the configs'."""

import json

import pytest
from checkpoints import edit_json, save_tiny
from harness import Server

QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}


@pytest.fixture(scope="module")
def stale(smol_folder, tmp_path_factory):
    """A fine-tune whose configs still name its base model's end token."""
    folder = tmp_path_factory.mktemp("stale")
    for file in smol_folder.iterdir():
        if file.name in ("config.json", "generation_config.json"):
            (folder / file.name).write_bytes(file.read_bytes())
            edit_json(folder / file.name, eos_token_id=0)
        else:
            (folder / file.name).symlink_to(file)
    edit_json(folder / "generation_config.json", num_beams=4)
    with Server(model=folder) as server:
        yield server


def chat(server, **fields):
    reply = server.client.post("/v1/chat/completions", json=QUESTION | fields).raise_for_status().json()
    return reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"], reply["usage"]


def test_a_chat_ends_at_the_tokenizers_end_token(stale):
    assert stale.client.get("/info").json()["eos_token_ids"] == [0, 2]
    assert chat(stale, max_tokens=30)[:2] == ("The capital of France is Paris.", "stop")


def test_the_minimum_length_bars_it(stale):
    assert chat(stale, max_tokens=12, min_tokens=12)[2]["completion_tokens"] == 12


def test_a_grammar_may_end_with_it(stale):
    prompt = "<|im_start|>user\nIs snow white?<|im_end|>\n<|im_start|>assistant\n"
    details = stale.generate(prompt, grammar={"type": "regex", "value": "Yes\\."}, details=True)["details"]
    assert (details["tokens"][-1]["text"], details["finish_reason"]) == ("<|im_end|>", "eos_token")


def test_a_setting_that_is_not_applied_is_named_once(stale):
    assert stale.log.count("`num_beams` (4)") == 1


def test_through_transformers_every_file_adds_its_end_token(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    folder = save_tiny(tmp_path / "model", "arcee", eos_token_id=1, **sizes)
    edit_json(folder / "generation_config.json", eos_token_id=2)
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "w3"}}))
    (given := tmp_path / "given.json").write_text(json.dumps({"eos_token": "w4"}))
    with Server("--tokenizer-config-path", given, model=folder) as server:
        assert "transformers" in server.log
        assert server.client.get("/info").json()["eos_token_ids"] == [2, 1, 3, 4]
        body = {"prompt": "w9", "max_tokens": 4, "temperature": 0, "logit_bias": {"3": 100}}
        for fields, count in [({}, 1), ({"min_tokens": 2}, 3)]:
            reply = server.client.post("/v1/completions", json=body | fields).json()
            assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", count)
