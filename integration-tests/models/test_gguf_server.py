"""A GGUF file in the installed product."""

import os
import shutil
import signal
import subprocess

import pytest
from gguf_files import llama_tensors, write
from harness import DEADLINE_SECONDS, LAUNCHER, STAND_IN_RAY, Server, options_of, wait_until

import text_gen

TEMPLATE = "{{ bos_token }}{% for message in messages %}[{{ message.content }}]{% endfor %}"
CHAT = {"messages": [{"role": "user", "content": "ab<|endoftext|>"}]}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny-Q4_K_M.gguf"
    return write(path, llama_tensors("Q4_K", attn_v="Q6_K"), others={"tokenizer.chat_template": TEMPLATE})


def test_it_serves_drafts_and_outlives_its_temporary_folder(file):
    with Server("--num-shard", 2, "--draft-model", file, model=file) as server:
        info = server.client.get("/info").json()
        assert (info["model_id"], info["model_dtype"], info["eos_token_ids"]) == (str(file), "Q4_K", [0])
        prompt = server.client.post("/chat_tokenize", json=CHAT).json()
        assert prompt["templated_text"] == "<|endoftext|>[ab<|endoftext|>]"
        assert [token["id"] for token in prompt["tokenize_response"]].count(0) == 1
        before, shard = server.generate("abba", max_new_tokens=12), server.children()["shard 0"]
        shutil.rmtree(options_of(shard)["folder"])
        os.kill(shard, signal.SIGKILL)
        assert server.generate("abba", max_new_tokens=12) == before


@pytest.mark.thorough
def test_it_serves_on_ray_and_with_stretched_positions(file, tmp_path):
    env = STAND_IN_RAY | {"NETWORK": tmp_path}
    with Server("--ray-address", "auto", "--rope-factor", 2, model=file, env=env, wait=False) as server:
        sent = wait_until(lambda: next(tmp_path.glob("*.sent"), None), "a shard", 30)
        sent.rename(sent.with_suffix(".delivered"))
        server.wait_until_ready()
        assert server.client.get("/info").json()["max_total_tokens"] == 512
        assert server.client.post("/v1/chat/completions", json=CHAT | {"max_tokens": 3}).status_code == 200


@pytest.mark.thorough
def test_the_python_api_takes_a_path(file, tmp_path, monkeypatch):
    monkeypatch.setenv("MII_CACHE_PATH", str(tmp_path))
    client = text_gen.serve(file)
    try:
        assert text_gen.client(file).generate("abba", max_new_tokens=3, ignore_eos=True)[0].generated_length == 3
    finally:
        client.terminate_server()


@pytest.mark.thorough
def test_verify_compares_it_with_transformers(file):
    command = [LAUNCHER.with_name("text-gen-server"), "verify", file, "--dtype", "float32", "--tolerance", "0.002"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert done.returncode == 0 and "The chat prompt is the same" in done.stdout, done.stdout + done.stderr
