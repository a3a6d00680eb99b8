"""`text-gen-server verify`, and code that comes with a model."""

import json
import math
import re
import shutil
import subprocess

import pytest
from checkpoints import LLAMA, as_text, edit_json, random_ids, save_tiny
from families import save_case
from harness import DEADLINE_SECONDS, LAUNCHER, Server
from quantized_files import gptq, save_quantized

OWN_CODE = """
import pathlib

import transformers

pathlib.Path({marker!r}).touch()


class HarbourConfig(transformers.LlamaConfig):
    model_type = "harbour"


class HarbourModel(transformers.LlamaForCausalLM):
    config_class = HarbourConfig
"""


def verify(folder, *flags):
    command = [LAUNCHER.with_name("text-gen-server"), "verify", folder, "--prompt", as_text(random_ids(50)), *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    largest = re.search(r"(?im)^.*largest difference\D*(\d[\d.e-]*\d).*\n\Z", done.stdout)
    assert largest, done.stdout + done.stderr
    return done.returncode, float(largest[1])


@pytest.mark.thorough
def test_rounded_weights_show_and_fail_a_tight_tolerance(tiny, monkeypatch):
    # A deployment's variables: one hides the line that says "Ready", and the other locks the server.
    monkeypatch.setenv("LOG_LEVEL", "warn")
    monkeypatch.setenv("API_KEY", "sesame")
    status, largest = verify(tiny, "--dtype", "bfloat16", "--num-shard", "2", "--tolerance", "0.002")
    assert status == 1
    assert 0.002 < largest < 0.2


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["mistral3", "qwen3_vl_moe", "gemma4"])
def test_a_wrapper_is_compared_as_its_text_model(tmp_path, case):
    # Qwen's own class would replace the rules of the tiny tokenizer.
    (save_case(tmp_path, case) / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    status, largest = verify(tmp_path, "--dtype", "float32")
    assert status == 0
    assert largest < 0.002


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["qwen3", "olmo"])
def test_a_quantized_checkpoint_is_compared_with_its_dequantized_weights(tmp_path, family):
    original = save_tiny(tmp_path / "original", family, **LLAMA | {"hidden_size": 96, "intermediate_size": 128})
    (original / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    edit_json(original / "generation_config.json", eos_token_id=7)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    packed, _ = save_quantized(original, tmp_path, settings, {"_proj$": gptq(act_order=True)})
    status, largest = verify(packed, "--dtype", "float32", "--quantize", "gptq", "--num-shard", "2")
    assert status == 0
    assert largest < 0.002


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    folder, marker = save_tiny(tmp_path / "model"), tmp_path / "it ran"
    (folder / "harbour.py").write_text(OWN_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "harbour.HarbourConfig", "AutoModelForCausalLM": "harbour.HarbourModel"}
    edit_json(folder / "config.json", model_type="harbour", auto_map=classes)
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))

    with Server(model=folder, wait=False) as server:
        assert server.wait_for_exit() == 1
    assert "--trust-remote-code" in server.log
    assert not marker.exists()

    # A deployment's flags.
    status, largest = verify(folder, "--trust-remote-code", "--api-key", "sesame", "-p", "1", "--hostname=127.0.0.2")
    assert marker.exists()
    assert status == 0
    assert largest < 0.002


def verify_tokens(folder, *flags):
    command = [LAUNCHER.with_name("text-gen-server"), "verify", folder, "--prompt", "w5 w6", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)


def with_chat(tiny, tmp_path, eos_token_id, **settings):
    folder = shutil.copytree(tiny, tmp_path / "model")
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=eos_token_id)
    template = "{% for message in messages %}w7 {{ message.content }} {{ eos_token }} {% endfor %}"
    settings = {"eos_token": "w210", "chat_template": template, "model_max_length": math.inf} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("splits", [False, True])
def test_what_only_the_tokenizers_config_says_is_served_as_in_transformers(tiny, tmp_path, splits):
    done = verify_tokens(with_chat(tiny, tmp_path, 210, pad_token="<|pad|>", split_special_tokens=splits))
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[:3] == [
        "Token ids are the same for 4 texts",
        "The chat prompt is the same for 3 chats",
        "Stop tokens are the same: 210 ('w210')",
    ]


def test_other_token_ids_chat_prompts_and_stop_tokens_are_each_named(tiny, tmp_path):
    folder = with_chat(tiny, tmp_path, 3)
    other = shutil.copytree(folder, tmp_path / "other")
    stored = json.loads((other / "tokenizer.json").read_text())
    stored["model"]["vocab"] |= {"w5": 6, "w6": 5}
    (other / "tokenizer.json").write_text(json.dumps(stored))
    edit_json(other / "tokenizer_config.json", chat_template="w8")
    done = verify_tokens(folder, "--tokenizer-id", other)
    assert done.returncode == 1
    assert done.stdout.splitlines()[:3] == [
        "Token ids differ for 'w5 w6': from position 0, text-gen has [6, 5], and transformers [5, 6]",
        "The chat prompt differs: from position 1, text-gen has '8', and transformers "
        "'7 What is the capital of France? w210 '",
        "Stop tokens differ: text-gen has 3 ('w3'), 210 ('w210'), and transformers 3 ('w3')",
    ]
    assert "why: they differ in the token ids and in the chat prompt and in the stop tokens\n" in done.stderr
