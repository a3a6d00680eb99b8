"""TGI's command lines and variables."""

import json
import re
import shutil
import subprocess
from dataclasses import fields

import pytest
from checkpoints import LLAMA, as_text, assert_matches, edit_json, random_ids, save_tiny
from harness import CHECKOUT, LAUNCHER, STAND_IN_GPU, Server, options_of

from text_gen._native import VERSION
from text_gen.options import CheckOptions, GpuOptions, ShardOptions, from_json

TGI_LAUNCHER = LAUNCHER.with_name("text-generation-launcher")
MANUAL = CHECKOUT / "docs/launcher.md"
IGNORED = {
    "--waiting-served-ratio": "1.2",
    "--max-waiting-tokens": "20",
    "--enable-prefill-logprobs": None,
    "--enable-cuda-graphs": None,
    "--disable-custom-kernels": None,
    "--master-addr": "localhost",
    "--master-port": "29500",
    "--prometheus-port": "9000",
    "--usage-stats": "off",
    "--disable-usage-stats": None,
    "--disable-crash-reports": None,
}


def check(model, *flags, env=None):
    """The status and the log of `--check`."""
    with Server("--check", *flags, model=model, env=env, wait=False) as server:
        return server.wait_for_exit(), server.log


def variable(flag):
    return flag.removeprefix("--").replace("-", "_").upper()


def assert_serves_as(server, reference, length=20):
    details = server.generate(as_text(random_ids(length)), max_new_tokens=1, decoder_input_details=True)["details"]
    tokens = details["prefill"] + details["tokens"]
    assert_matches(reference, [token["id"] for token in tokens], [token["logprob"] for token in tokens[1:]])


def test_an_old_command_line_starts_and_answers(smol_folder):
    line = "--num-shard 2 --max-total-tokens 2048 --max-input-length 1000 --max-batch-size 32 --max-waiting-tokens 20"
    with Server(*line.split(), model=smol_folder, launcher=TGI_LAUNCHER, env={"QUANTIZE": "false"}) as server:
        assert server.generate("The capital of France is", max_new_tokens=2) == {"generated_text": " Paris."}
        info = server.client.get("/info").json()
        assert {"shard 0", "shard 1"} < server.children().keys()
    assert (info["max_total_tokens"], info["max_input_length"], info["max_batch_size"]) == (2048, 1000, 32)
    assert server.log.count("Ignoring --max-waiting-tokens") == 1 and " Connected\n" in server.log


def test_a_format_of_tgi_is_served_as_ours_and_says_so(smol_folder):
    with Server("--quantize", "bitsandbytes", "--num-shard", 2, model=smol_folder) as server:
        assert server.generate("The capital of France is", max_new_tokens=1) == {"generated_text": " Paris"}
        assert server.client.get("/info").json()["model_dtype"] == "int8"
    assert "--quantize bitsandbytes is served as int8" in server.log and "with weights in int8" in server.log


def test_the_manual_has_the_flags_and_defaults_of_the_help():
    text = subprocess.run([LAUNCHER, "--help"], capture_output=True, text=True, timeout=60, check=True).stdout
    rows = re.findall(r"^\| (`--.*?) \|(.*)", MANUAL.read_text(), re.MULTILINE)
    listed = {flag: rest for first, rest in rows for flag in re.findall(r"--[a-z-]+", first)}
    assert listed.keys() == set(re.findall(r"--[a-z][a-z-]+", text)) - {"--help", "--version"}
    entries = re.findall(r"^ +(?:-\w, )?(--[a-z-]+).*\n((?: {10}.*\n)+)", text, re.MULTILINE)
    defaults = {flag: found[1] for flag, words in entries if (found := re.search(r"\[default:\s+([^]\s]+)]", words))}
    assert len(defaults) > 15
    assert {flag: listed[flag].split("|")[0].strip(" `") for flag in defaults} == defaults


def test_the_launcher_sends_every_option_that_a_child_names(tiny):
    flags = ["--cuda-graphs", "4,0,2,4", "--cuda-memory-fraction", 0.9, "--api-key", "sesame"]
    with Server(*flags, model=tiny) as server:
        sent = options_of(server.children()["shard 0"])
    # A field under another name than its flag's would keep its default in silence.
    named = {field.name for kind in (CheckOptions, ShardOptions) for field in fields(kind)}
    assert named - sent.keys() == {"on_gpu", "rank", "run_directory", "ip", "router_certificate"}
    assert sent["gpu"].keys() == {field.name for field in fields(GpuOptions)}
    options = from_json(ShardOptions, sent)
    assert (options.folder, options.gpu) == (tiny.resolve(), GpuOptions("auto", 0.9, (2, 4)))
    assert "sesame" not in str(sent)


def test_each_tuning_hint_is_ignored_with_one_warning(tiny):
    as_flags = check(tiny, *(word for pair in IGNORED.items() for word in pair if word))
    as_variables = check(tiny, env={variable(flag): value or "true" for flag, value in IGNORED.items()})
    for status, log in (as_flags, as_variables):
        assert status == 0 and sorted(re.findall(r"WARN .*Ignoring (\S+)", log)) == sorted(IGNORED)
    assert "Ignoring PREFILL_CHUNKING" in check(tiny, env={"PREFILL_CHUNKING": "0"})[1]


def test_switches_that_are_off_and_tgis_internals_pass_without_a_word(tiny):
    env = {"NGROK": "false", "DISABLE_CUSTOM_KERNELS": "false", "LORA_ADAPTERS": "", "NGROK_AUTHTOKEN": "for ngrok"}
    status, log = check(tiny, env=env | {"ATTENTION": "flashinfer", "SM_NUM_GPUS": "0"})
    assert status == 0 and log.startswith("Plan for")


@pytest.mark.parametrize(
    ("flags", "env", "start"),
    [
        ("--quantize exl2", {}, "--quantize exl2"),
        ("", {"HF_MODEL_QUANTIZE": "exl2"}, "--quantize exl2"),
        ("", {"KV_CACHE_DTYPE": "nvfp4"}, "--kv-cache-dtype nvfp4"),
        ("", {"LORA_ADAPTERS": "a=b,a=c"}, "--lora-adapters (or LORA_ADAPTERS)"),
        ("--ngrok --ngrok-authtoken sesame", {}, "--ngrok (or NGROK)"),
        ("--ngrok-password sesame", {}, "--ngrok-password"),
        ("", {"API_KEY": "sesame\n"}, "--api-key (or API_KEY)"),
        ("", {"API_KEY": ""}, "--api-key (or API_KEY) is set but empty,"),
        ("", {"API_KEY": " \n"}, "--api-key (or API_KEY) is set but empty,"),
        ("--api-key=", {"API_KEY": "sesame"}, "--api-key (or API_KEY) is set but empty,"),
        ("--sharded true --num-shard 1", {}, "--sharded true"),
        ("", {"AIP_PREDICT_ROUTE": "predict"}, "AIP_PREDICT_ROUTE"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, flags, env, start):
    status, log = check(tiny, *flags.split(), env=env)
    assert status == 2 and log.startswith(f"error: {start} ") and "sesame" not in log


@pytest.mark.parametrize(
    ("env", "count"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1,2", "NVIDIA_VISIBLE_DEVICES": "0,1"}, 3),
        ({"CUDA_VISIBLE_DEVICES": None, "NVIDIA_VISIBLE_DEVICES": "0,1"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SHARDED": "false"}, 1),
    ],
)
def test_there_is_a_shard_for_each_visible_device(tiny, env, count):
    assert len(re.findall(r"^  shard \d", check(tiny, env=env | STAND_IN_GPU)[1], re.MULTILINE)) == count


def test_env_logs_the_versions_and_goes_on(tiny):
    status, log = check(tiny, "-e")
    assert status == 0 and re.search(rf"text-gen {VERSION}\n.*torch \d.*Plan for", log, re.DOTALL)


def test_the_variables_of_sagemaker_and_vertex_ai(tiny):
    predict = "/v1/endpoints/1/deployedModels/2:predict"
    env = {"MODEL_ID": "/absent", "HF_MODEL_ID": tiny, "SM_NUM_GPUS": 2, "COMPUTE_TYPE": "2-test", "API_KEY": "sesame"}
    env |= {"PORT": 1, "AIP_HTTP_PORT": 0, "AIP_HEALTH_ROUTE": "/:alive", "AIP_PREDICT_ROUTE": predict}
    server = Server(model=None, env=env)
    server.command = [str(LAUNCHER)]
    with server:
        assert "shard 1" in server.children() and not server.url.endswith(":1")
        body = {"inputs": "w1 w2", "parameters": {"max_new_tokens": 3}}
        assert server.client.get("/:alive").status_code == 200
        assert server.client.post(predict, json={"instances": [body]}).status_code == 401
        server.client.headers["Authorization"] = "Bearer sesame"
        [reply] = (invoked := server.client.post("/invocations", json=body)).json()
        [text] = server.client.post(predict, json={"instances": [body]}).json()["predictions"]
        assert reply["generated_text"] == "w1 w2" + text and invoked.headers["x-compute-type"] == "2-test"
        assert server.client.post(f"{predict}x", json={"instances": [body]}).status_code == 404


@pytest.mark.parametrize(
    ("family", "flags", "kind"),
    [
        ("llama", "--rope-factor 2.5", "linear"),
        ("llama", "--rope-scaling dynamic --rope-factor 2.5", "dynamic"),
        ("arcee", "--rope-scaling linear --rope-factor 2.5", "linear"),
    ],
)
def test_the_rope_flags_replace_the_models_own_scaling(tmp_path, family, flags, kind):
    own = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8, "rope_theta": 500.0}
    model = save_tiny(tmp_path / "model", family, **LLAMA | {"max_position_embeddings": 32, "rope_parameters": own})
    reference = shutil.copytree(model, tmp_path / "reference")
    edit_json(reference / "config.json", rope_parameters={"rope_type": kind, "factor": 2.5, "rope_theta": 500.0})
    before = (model / "config.json").read_bytes()
    # Under dynamic scaling, the reference computes in one pass what a prompt of that length gets.
    with Server("--dtype", "float32", *flags.split(), model=model) as server:
        assert server.client.get("/info").json()["max_total_tokens"] == 80
        prefill = server.generate(as_text(random_ids(60)), max_new_tokens=1, decoder_input_details=True)
    tokens = prefill["details"]["prefill"]
    assert_matches(reference, [token["id"] for token in tokens], [token["logprob"] for token in tokens[1:]])
    assert (model / "config.json").read_bytes() == before


def test_the_rope_flags_are_refused_for_a_model_without_rotary_positions(tmp_path):
    status, log = check(save_tiny(tmp_path, "gpt2", n_embd=32, n_head=2, n_layer=1), "--rope-factor", 2)
    assert status == 1 and "error: --rope-scaling and --rope-factor cannot be honoured" in log and "`gpt2`" in log


def test_weights_and_the_chat_template_can_come_from_elsewhere(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "model.safetensors").write_text("not these")
    (model / "chat_template.jinja").write_text("w1")
    (model / "tokenizer_config.json").write_text('{"bos_token": "w209", "unk_token": "w210"}')
    weights = save_tiny(tmp_path / "weights", shard_size="250KB")
    (weights / "config.json").write_text("nor this")
    (tmp_path / "chat.json").write_text(
        json.dumps({"chat_template": "{{ bos_token }} w3 {{ unk_token }}", "bos_token": "w2"}), "utf-16"
    )
    flags = ("--weights-cache-override", "weights", "--tokenizer-config-path", "chat.json", "--dtype", "float32")
    with Server(*flags, model=model, cwd=tmp_path) as server:
        assert_serves_as(server, tiny)
        reply = server.client.post("/chat_tokenize", json={"messages": [{"role": "user", "content": "w9"}]})
        assert reply.json()["templated_text"] == "w2 w3 w210"


@pytest.mark.parametrize("flag", ["--weights-cache-override", "--tokenizer-config-path"])
@pytest.mark.parametrize("name", ["absent", "."])
def test_a_replacement_that_is_not_there_is_refused(tiny, tmp_path, flag, name):
    status, log = check(tiny, flag, tmp_path / name)
    assert status == 1 and flag in log and str(tmp_path) in log


def test_tgis_command_for_filling_the_cache(tiny):
    def run(*flags):
        command = [LAUNCHER.with_name("text-generation-server"), "download-weights", tiny, *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    result = run("--extension", ".safetensors", "--no-auto-convert", "--logger-level", "INFO", "--json-output")
    assert (result.returncode, result.stdout) == (0, f"{tiny}\n") and "Ignoring --extension" in result.stderr
    result = run("--merge-lora")
    assert result.returncode == 0 and "Ignoring --merge-lora" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "env", "expected"),
    [
        (["--num-shard", "2"], {"HOSTNAME": "pod-7f9c"}, "0.0.0.0 80 --num-shard 2"),
        (["serve"], {"HOSTNAME": "::1"}, "::1 8080"),
        (["serve"], {"SAGEMAKER_BIND_TO_PORT": "8123"}, "0.0.0.0 8123"),
    ],
)
def test_the_images_entry_point_chooses_the_address(tmp_path, arguments, env, expected):
    (tmp_path / LAUNCHER.name).write_text('#!/bin/sh\necho "$HOSTNAME" "$PORT" "$@"')
    (tmp_path / LAUNCHER.name).chmod(0o755)
    command = ["/bin/sh", MANUAL.parents[1] / "deploy/entrypoint.sh", *arguments]
    env = {"PATH": f"{tmp_path}:{LAUNCHER.parent}", "PORT": "80"} | env
    assert subprocess.run(command, env=env, capture_output=True, text=True, timeout=60).stdout == f"{expected}\n"


def test_info_has_the_fields_of_tgi_1_and_3_with_the_flags_values(tiny):
    limits = {"max_concurrent_requests": 9, "max_best_of": 3, "max_stop_sequences": 7, "max_input_tokens": 50}
    limits |= {
        "max_total_tokens": 60,
        "max_batch_total_tokens": 64,
        "validation_workers": 1,
        "max_client_batch_size": 5,
    }
    with Server("--dtype", "float16", model=tiny, env={name.upper(): n for name, n in limits.items()}) as server:
        info = server.client.get("/info").json()
    facts = {"model_id": str(tiny), "model_sha": None, "model_pipeline_tag": "text-generation", "version": VERSION}
    facts |= {"model_dtype": "float16", "model_device_type": "cpu", "max_input_length": 50}
    assert info.items() >= (limits | facts).items()
    assert info.keys() >= {"router", "sha", "docker_label", "max_waiting_tokens", "waiting_served_ratio"}
