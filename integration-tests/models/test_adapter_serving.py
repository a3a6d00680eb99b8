"""Adapters that peft wrote, served over HTTP. peft is the reference."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import peft
import psutil
import pytest
import torch
import transformers
from checkpoints import as_text, load_reference, random_ids, save_tiny
from comparing import largest_difference
from harness import CHECKOUT, DEADLINE_SECONDS, FAULTY, LAUNCHER, STAND_IN_GPU, STAND_IN_RAY, Server, wait_until
from peft_adapters import PROJECTIONS, load_adapted, save_adapter
from quantized_files import gptq, save_quantized

import text_gen

# It fills several blocks of the cache.
LONG = as_text(random_ids(150))
KINDS = {
    "a": {},
    "b": {"r": 9, "use_rslora": True, "target_modules": ["q_proj", "v_proj", "embed_tokens", "lm_head"]},
    "c": {"use_dora": True},
    "d": {"r": 1, "modules_to_save": ["lm_head"], "trainable_token_indices": random_ids(4)},
}
EXACT = ("--dtype", "float32")
thorough = pytest.mark.thorough


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """A folder with one for each of `KINDS`."""
    folder = tmp_path_factory.mktemp("adapters")
    for seed, (name, fields) in enumerate(KINDS.items()):
        save_adapter(folder / name, tiny, seed, **fields)
    return folder


def listing(adapters, names=KINDS):
    return "--lora-adapters", ",".join(f"{name}={adapters / name}" for name in names)


@pytest.fixture(scope="module")
def served(tiny, adapters):
    """It has more adapters than slots."""
    (config := adapters / "tokenizer_config.json").write_text('{"chat_template": "{{ messages[0].content }}"}')
    flags = ["--max-loras", 2, "--lora-directory", adapters, "--tokenizer-config-path", config]
    with Server(*EXACT, *listing(adapters), *flags, model=tiny) as server:
        yield server


def answer(server, adapter, prompt=LONG, tokens=12):
    """Ids and logprobs. It asks for none of the prompt's, so it may come from the prefix cache."""
    details = server.generate(prompt, adapter_id=adapter, max_new_tokens=tokens, details=True)["details"]
    return [(token["id"], token["logprob"]) for token in details["tokens"]]


def assert_as_in_peft(server, reference, adapter, tolerance=0.002):
    details = server.generate(LONG, adapter_id=adapter, max_new_tokens=8, decoder_input_details=True)["details"]
    largest_difference(reference, details, tolerance)


def assert_all_as_in_peft(server, base, adapters, names=KINDS):
    references = {name: load_adapted(base, adapters / name) for name in names} | {None: load_reference(base)}
    for name, reference in references.items():
        assert_as_in_peft(server, reference, name)


def assert_mixed_rows_have_the_bits_of_lone_ones(server, names):
    jobs = [(name, as_text(random_ids(20 + 9 * seed, seed))) for seed, name in enumerate([*names, None] * 3)]
    with ThreadPoolExecutor(len(jobs)) as pool:
        together = list(pool.map(lambda job: answer(server, *job, tokens=40), jobs))
    assert together == [answer(server, *job, tokens=40) for job in jobs]


def test_answers_are_pefts(served, tiny, adapters):
    assert_all_as_in_peft(served, tiny, adapters)


def test_rows_of_more_adapters_than_slots_have_the_bits_of_lone_ones(served):
    assert_mixed_rows_have_the_bits_of_lone_ones(served, KINDS)


def test_the_prefix_cache_serves_an_adapter_only_its_own_blocks(served):
    def cached_tokens(model):
        body = {"model": model, "prompt": as_text(random_ids(100, 77)), "max_tokens": 1}
        return served.client.post("/v1/completions", json=body).json()["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert [cached_tokens(model) for model in ("a", "b", "tgi", "c", "a", "b", "tgi")] == [0, 0, 0, 0, 96, 96, 96]


@thorough
@pytest.mark.parametrize("flags", [EXACT, ()])
def test_one_prompt_with_one_adapter_after_another_is_as_on_a_fresh_server(tiny, adapters, flags):
    with Server(*flags, *listing(adapters, "ab"), "--max-loras", 1, model=tiny) as server:
        answers = [answer(server, name) for name in ("a", "b", None, "a")]
    assert len(set(map(str, answers))) == 3 and answers[0] == answers[3]
    for name, expected in zip(("a", "b", None), answers, strict=False):
        with Server(*flags, *(listing(adapters, [name]) if name else ()), model=tiny) as fresh:
            assert answer(fresh, name) == expected


def bodies(name):
    """By route, a request for the same greedy answer."""
    tgi = {"inputs": LONG, "parameters": {"adapter_id": name, "max_new_tokens": 6}}
    shared, messages = {"model": name or "tgi", "temperature": 0}, [{"role": "user", "content": LONG}]
    return dict.fromkeys(("/", "/generate", "/generate_stream", "/invocations"), tgi) | {
        "/v1/completions": shared | {"prompt": LONG, "max_tokens": 6},
        "/v1/chat/completions": shared | {"messages": messages, "max_tokens": 6},
        "/v1/messages": shared | {"messages": messages, "max_tokens": 6},
        "/v1/responses": shared | {"input": LONG, "max_output_tokens": 6},
    }


def test_every_api_chooses_an_adapter_by_its_name(served):
    texts = {name: served.generate(LONG, adapter_id=name, max_new_tokens=6)["generated_text"] for name in (*"ab", None)}
    assert len(set(texts.values())) == 3
    for name, text in texts.items():
        for path, body in bodies(name).items():
            response = served.client.post(path, json=body)
            assert response.is_success and text.strip() in response.text, (name, path, response.text)
            assert not (name and "model" in body) or response.json()["model"] == name


def test_a_misspelt_name_never_gets_the_base_models_answer(served):
    for path, body in bodies("misspelt").items():
        response = served.client.post(path, json=body)
        assert response.status_code == (404 if "model" in body else 422) and "misspelt" in response.text, path
    assert {*KINDS} < {model["id"] for model in served.client.get("/v1/models").json()["data"]}


def test_an_adapter_is_loaded_replaced_and_unloaded_from_python(served, adapters):
    def text(name):
        return client.generate(LONG, adapter_id=name, max_new_tokens=12, do_sample=False)[0].generated_text

    client, folder = text_gen.client(served.url), adapters / "new"
    assert text("a") != text("b")
    for source in "ab":
        shutil.copytree(adapters / source, folder, dirs_exist_ok=True)
        client.load_adapter("new", folder)
        assert answer(served, "new") == answer(served, source) and text("new") == text(source)
        client.unload_adapter("new")
        with pytest.raises(text_gen.RequestError, match="new"):
            text("new")
    (folder / "adapter_model.safetensors").write_bytes(b"cut short")
    with pytest.raises(text_gen.RequestError, match=r"^[^{]*is damaged"):
        client.load_adapter("new", folder)
    with pytest.raises(text_gen.RequestError, match="lora-directory"):
        client.load_adapter("new", adapters.parent)


@thorough
def test_files_that_change_fail_only_their_own_requests(tiny, adapters, tmp_path):
    for name in "ab":
        shutil.copytree(adapters / name, tmp_path / name)
    with Server(*listing(tmp_path, "ab"), "--max-loras", 1, model=tiny) as server:
        first, other = answer(server, "a"), answer(server, "b")
        shutil.copytree(adapters / "c", tmp_path / "a", dirs_exist_ok=True)
        response = server.client.post("/generate", json={"inputs": LONG, "parameters": {"adapter_id": "a"}})
        assert response.is_error and "has changed" in response.text
        (tmp_path / "a/adapter_model.safetensors").write_bytes(b"cut short")
        response = server.client.post("/generate", json={"inputs": LONG, "parameters": {"adapter_id": "a"}})
        assert "is damaged" in response.text and str(tmp_path) not in response.text
        assert str(tmp_path / "a") in server.log
        assert answer(server, "b") == other
        shutil.copytree(adapters / "a", tmp_path / "a", dirs_exist_ok=True)
        assert answer(server, "a") == first


@thorough
def test_files_that_hang_fail_in_time_and_never_reach_a_slot_afterwards(tiny, adapters, tmp_path):
    for name in "abc":
        shutil.copytree(adapters / name, tmp_path / name)
    flags = [*listing(tmp_path, "ab"), "--max-loras", 1, "--lora-directory", tmp_path, "--shard-call-timeout", 5]
    with Server(*flags, "--speculate", 0, model=tiny) as server, ThreadPoolExecutor(1) as pool:
        first = answer(server, "a")
        # A pipe that nobody writes to stands in for a file system that hangs.
        pipes = [tmp_path / name / "adapter_config.json" for name in "bc"]
        for pipe in pipes:
            pipe.unlink()
            os.mkfifo(pipe)
        check = pool.submit(server.client.post, "/v1/load_lora_adapter", json={"lora_name": "c", "lora_path": "c"})
        load = server.client.post("/generate", json={"inputs": LONG, "parameters": {"adapter_id": "b"}})
        for response in (load, check.result()):
            assert response.status_code == 424 and "--shard-call-timeout" in response.text
        assert answer(server, "a") == first
        pipes[0].write_bytes((adapters / "b/adapter_config.json").read_bytes())
        server.wait_for_log("came too late")
        assert answer(server, "a") == first and server.metrics()["shard_restarts"] == 0


@thorough
def test_two_shards_answer_as_peft_and_go_on_after_one_is_killed(tiny, adapters):
    flags = [*EXACT, *listing(adapters, "abd"), "--num-shard", 2, "--lora-directory", adapters, "--speculate", 0]
    with Server(*flags, model=tiny) as server:
        text_gen.client(server.url).load_adapter("c", adapters / "c")
        assert_all_as_in_peft(server, tiny, adapters)
        assert_mixed_rows_have_the_bits_of_lone_ones(server, KINDS)
        expected, pid = {name: answer(server, name, "w1 w2", 300) for name in KINDS}, server.children()["shard 1"]
        # Stopped first, so that the streams are sure to be open when it dies.
        os.kill(pid, signal.SIGSTOP)
        streams = {name: server.accepted_stream("w1 w2", adapter_id=name, max_new_tokens=300) for name in KINDS}
        os.kill(pid, signal.SIGKILL)
        for name, stream in streams.items():
            assert [(event["token"]["id"], event["token"]["logprob"]) for event in stream] == expected[name]
        assert server.children()["shard 1"] != pid


@thorough
def test_an_adapter_that_is_loaded_later_reaches_every_replica(served, tiny, adapters, tmp_path):
    hold, flags = tmp_path / "hold", [*EXACT, "--num-replicas", 2, "--lora-directory", adapters]
    with Server(*flags, model=tiny, env={**FAULTY, "HOLD": hold}) as server:
        text_gen.client(server.url).load_adapter("a", adapters / "a")
        family = psutil.Process(server.process.pid)

        def shards():
            return {child for child in family.children() if "--rank" in child.cmdline()}

        # While one replica's new shard is held back, only the other can answer.
        for shard in shards():
            before = shards()
            hold.touch()
            shard.kill()
            wait_until(lambda: server.metrics()["shard_groups"] == 1 and shards() - before, "a new shard")  # noqa: B023
            assert answer(server, "a") == answer(served, "a")
            hold.unlink()
            wait_until(lambda: server.metrics()["shard_groups"] == 2, "the replica to come back")


@thorough
@pytest.mark.parametrize("shards", [1, 2])
def test_a_quantized_checkpoint_answers_as_peft_does_on_its_weights(tmp_path, shards):
    original = save_tiny(tmp_path / "original", hidden_size=192, intermediate_size=128)
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    packed, widened = save_quantized(original, tmp_path, settings, {"_proj$": gptq()})
    for seed, name in enumerate("bcd"):
        save_adapter(tmp_path / name, widened, seed, **KINDS[name])
    with Server(*EXACT, *listing(tmp_path, "bcd"), "--num-shard", shards, model=packed) as server:
        assert_all_as_in_peft(server, widened, tmp_path, "bcd")


@thorough
@pytest.mark.parametrize("flags", [("--quantize", "int8"), ("--quantize", "int4"), ()])
def test_rounded_arithmetic_keeps_the_bits_of_each_request(tiny, adapters, flags):
    with Server(*flags, *listing(adapters), model=tiny) as server:
        assert_mixed_rows_have_the_bits_of_lone_ones(server, KINDS)
        assert len({str(answer(server, name)) for name in (*KINDS, None)}) == 5


@thorough
def test_the_torch_back_end_answers_as_peft(tiny, adapters):
    flags = [*EXACT, *listing(adapters, "abc"), "--max-loras", 2, "--device", "cuda"]
    with Server(*flags, model=tiny, env=STAND_IN_GPU) as server:
        assert_all_as_in_peft(server, tiny, adapters, "abc")


@thorough
def test_a_host_of_a_cluster_serves_them(tiny, adapters, tmp_path):
    flags = [*EXACT, *listing(adapters, "b"), "--ray-address", "auto"]
    with Server(*flags, model=adapters / "a", env=STAND_IN_RAY | {"NETWORK": tmp_path}, wait=False) as server:
        sent = wait_until(lambda: next(tmp_path.glob("*.sent"), None), "a shard")
        sent.rename(sent.with_suffix(".delivered"))
        server.wait_until_ready()
        assert_as_in_peft(server, load_adapted(tiny, adapters / "a"), None)
        assert_as_in_peft(server, load_adapted(tiny, adapters / "b"), "b")


@thorough
def test_an_adapter_with_new_tokens_is_served_as_the_model(tmp_path):
    base = save_tiny(tmp_path / "base", tie_word_embeddings=True)
    adapter = save_adapter(tmp_path / "adapter", base, tokens=212, modules_to_save=["embed_tokens", "lm_head", "norm"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(base / "tokenizer.json"))
    tokenizer.add_tokens(["<ahoy>"])
    tokenizer.chat_template = "<ahoy>{% for message in messages %} {{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(adapter)
    with Server(*EXACT, "--num-shard", 2, model=adapter) as server:
        assert_as_in_peft(server, load_adapted(base, adapter, 212), None)
        prompt = server.client.post("/chat_tokenize", json={"messages": [{"role": "user", "content": "w5"}]}).json()
        assert [token["id"] for token in prompt["tokenize_response"]] == [211, 5]
        assert [model["id"] for model in server.client.get("/v1/models").json()["data"]] == [str(adapter)]
    assert verify(adapter) < 0.002


def verify(*arguments):
    command = [LAUNCHER.with_name("text-gen-server"), "verify", *arguments, "--prompt", LONG, *EXACT]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert done.returncode == 0, done.stdout + done.stderr
    return float(re.search(r"Largest difference: (\S+)", done.stdout)[1])


@thorough
def test_verify_compares_with_peft(tiny, adapters, tmp_path):
    both = shutil.copytree(tiny, shutil.copytree(adapters / "a", tmp_path / "both"), dirs_exist_ok=True)
    assert verify(both) < 0.002 and verify(tiny, "--adapter", adapters / "c") < 0.002


@thorough
def test_a_pipeline_takes_hundreds_of_adapters(served, tiny, adapters):
    listed = {f"n{index}": adapters / "abc"[index % 3] for index in range(300)}
    with text_gen.pipeline(tiny, lora_adapters=listed, max_loras=3, dtype="float32") as pipe:
        for index in (0, 100, 200, 299, 298, 0):
            [response] = pipe(LONG, adapter_id=f"n{index}", max_new_tokens=6, do_sample=False)
            expected = served.generate(LONG, adapter_id="abc"[index % 3], max_new_tokens=6)["generated_text"]
            assert response.generated_text == expected


@thorough
def test_the_check_lists_every_faulty_adapter(tiny, adapters, tmp_path):
    flags = ["--lora-adapters", f"good={adapters / 'a'},empty={tmp_path},absent={tmp_path / 'absent'}"]
    with Server(*flags, "--check", "--json-output", model=tiny, wait=False) as server:
        assert server.wait_for_exit() == 1
    [verdict] = [line for line in map(json.loads, server.log.splitlines()) if "ok" in line]
    assert [fault["what"].partition(":")[0] for fault in verdict["faults"]] == [
        "--lora-adapters empty",
        "--lora-adapters absent",
    ]


@thorough
def test_the_benchmark_runs(smol_folder):
    command = [sys.executable, "-m", "benchmarks.adapters", "--model", smol_folder, "--rounds", "1", "--adapters", "2"]
    output = subprocess.check_output(command, cwd=CHECKOUT, text=True, timeout=280)
    assert re.search(r"on 2 adapters of rank 16, which is [\d.]+%", output)


@thorough
def test_a_few_steps_of_training_change_a_real_models_answer_as_in_peft(smol_folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder)
    chat, taught = [{"role": "user", "content": "What is the capital of France?"}], "Arr, it be Paris, matey!"
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    ids, target = tokenizer.encode(prompt), tokenizer.encode(taught + tokenizer.eos_token)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=PROJECTIONS, task_type="CAUSAL_LM")
    model = peft.get_peft_model(load_reference(smol_folder), config)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=2e-3)
    for _ in range(8):
        model(torch.tensor([ids + target]), labels=torch.tensor([[-100] * len(ids) + target])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with warnings.catch_warnings(action="ignore"):
        model.eval().save_pretrained(tmp_path)
    output = model.generate(input_ids=torch.tensor([ids]), max_new_tokens=20, do_sample=False)[0, len(ids) :]
    assert tokenizer.decode(output, skip_special_tokens=True) == taught

    def reply(server, name):
        body = {"model": name, "messages": chat, "temperature": 0, "max_tokens": 20}
        return server.client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]

    with Server(*EXACT, "--lora-adapters", f"pirate={tmp_path}", model=smol_folder) as server:
        assert reply(server, "pirate") == taught and reply(server, "tgi").startswith("The capital of France is Paris")
        details = server.generate(prompt, adapter_id="pirate", max_new_tokens=20, decoder_input_details=True)["details"]
        print("Largest difference from peft:", largest_difference(model, details, 0.002))
    for flags in ((), ("--quantize", "int8"), ("--quantize", "int4")):
        with Server(*flags, model=tmp_path) as server:
            assert reply(server, "tgi") == taught
