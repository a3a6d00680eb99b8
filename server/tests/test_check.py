"""The check's verdicts, word for word."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import sentencepiece
import transformers
from checkpoints import edit_json, save_tiny
from families import save_case
from sparse import LLAMA_70B, save_sparse
from tokenizers import Tokenizer
from tokenizers.implementations import ByteLevelBPETokenizer

from text_gen import gpus
from text_gen.check.memory import Machine
from text_gen.check.run import Refusal, check
from text_gen.checkpoint.find import locate
from text_gen.options import CheckOptions, GpuOptions

GIB = 1 << 30
ROOMY = Machine(16 * GIB)
TEXT = ["The quick brown fox jumps over the lazy dog, twice.", "Pack my box with five dozen liquor jugs!"]
SAME_MODEL = "Correct the config, or check that it and the weights come from the same model."


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("original"))


@pytest.fixture
def tiny(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return save_sparse(tmp_path_factory.mktemp("large"), LLAMA_70B)


def run(folder, machine=ROOMY, **settings):
    return check(locate(str(folder)), CheckOptions(model=str(folder), **settings), machine, folder.parent)


def refusal(folder, *arguments, **settings):
    with pytest.raises(Refusal) as caught:
        run(folder, *arguments, **settings)
    return [str(fault).replace(str(folder), "MODEL") for fault in caught.value.faults]


def test_the_plan(large):
    assert str(run(large, Machine(200 * GIB), shards=2).plan).replace(str(large), "MODEL").splitlines() == [
        "Plan for MODEL:",
        "  family   llama, native",
        "  device   cpu, bfloat16",
        "  shard 0  65.7 GiB of weights, up to 8.6 GiB of cache",
        "  shard 1  65.7 GiB of weights, up to 8.6 GiB of cache",
        "  cache    about 55232 tokens",
        "  context  8192 tokens a request; the model has 8192",
        "  disk     nothing to download",
    ]


def test_the_plan_shows_how_few_requests_a_small_cache_has_states_for(tmp_path):
    folder = save_case(tmp_path / "model", "qwen3_next")
    small, ample = (run(folder, cache_tokens=tokens, slots=8).plan for tokens in (64, 16_384))
    assert "  cache    about 64 tokens, and 2 recurrent states, of which each running request takes one\n" in str(small)
    assert ample.cache_states == 3 * 8


def test_a_native_model_is_checked_without_heavy_imports(large):
    command = [sys.executable, "-X", "importtime", "-m", "text_gen", "prepare"]
    options = json.dumps({"model": str(large), "device": "cpu"})
    result = subprocess.run(command, input=options, capture_output=True, text=True, timeout=120)
    assert json.loads(result.stdout)["event"] in ("plan", "refused")
    assert not re.search(r"\| +(torch|transformers|huggingface_hub|grpc|typer)$", result.stderr, re.MULTILINE)


def test_all_faults_are_reported_at_once(tiny):
    edit_json(tiny / "config.json", num_hidden_layers=3, vocab_size=300, attention_bias=True)
    (tiny / "tokenizer.json").write_text('{"model": ')
    assert refusal(tiny, max_total_tokens=513) == [
        "The weights lack 8 tensors: `attention_bias` = true in config.json asks for "
        "`model.layers.0.self_attn.q_proj.bias`, `model.layers.0.self_attn.k_proj.bias`, "
        f"`model.layers.0.self_attn.v_proj.bias` and 5 more. {SAME_MODEL}",
        "The weights lack 13 tensors: `num_hidden_layers` = 3 in config.json asks for "
        "`model.layers.2.self_attn.q_proj.weight`, `model.layers.2.self_attn.q_proj.bias`, "
        f"`model.layers.2.self_attn.k_proj.weight` and 10 more. {SAME_MODEL}",
        "The weights have 2 tensors of the wrong shape: `model.embed_tokens.weight` is [211, 72], but config.json "
        f"makes it [300, 72] with `vocab_size` = 300; likewise `lm_head.weight`. {SAME_MODEL}",
        "--max-total-tokens is too high: it is 513, but the model's context is 512 tokens. Pass 512 or less, or leave "
        "it out.",
        "MODEL/tokenizer.json is not valid JSON: Expecting value: line 1 column 11 (char 10). Correct the file, or "
        "download it again.",
    ]


def test_a_pointer_is_named(tiny):
    (tiny / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 5\n")
    assert refusal(tiny) == [
        "MODEL/model.safetensors is a Git LFS pointer: the folder was cloned without its large files. Run "
        "`git lfs install && git lfs pull` in MODEL, or give the model's Hub id instead."
    ]


def test_a_quantized_model_is_refused_by_name(tiny):
    edit_json(tiny / "config.json", quantization_config={"quant_method": "hqq", "bits": 4})
    [fault] = refusal(tiny)
    assert fault.startswith("The model is quantized with hqq:")


def test_a_model_for_transformers_is_checked_too(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 1}
    folder = save_tiny(tmp_path / "model", "olmo", **sizes)
    plan = run(folder).plan
    assert (plan.backend, plan.dtype) == ("transformers with paged attention", "float32")
    assert plan.shards[0].weight_bytes == 4 * (2 * 211 * 32 + 4 * 32 * 32 + 3 * 32 * 48)
    assert refusal(folder, quantize="int8")[0].startswith("--quantize int8 cannot be used with this model: it runs")
    edit_json(folder / "config.json", num_hidden_layers=2)
    assert "`model.layers.1.mlp.down_proj.weight` is missing" in refusal(folder)[0]


def test_a_model_that_does_not_fit_is_refused_with_what_would(large):
    what = "The model does not fit in the memory of the host: it needs 131.5 GiB for weights and runtime"
    assert refusal(large, Machine(16 * GIB)) == [
        f"{what}, and 16.0 GiB is available. Find 115.5 GiB more memory, or choose a smaller model."
    ]
    [fault] = refusal(large, Machine(140 * GIB), cache_tokens=100_000)
    assert fault.startswith(f"{what}, and 31.0 GiB for the cache, and 140.0 GiB is available. Pass --max-batch-total")
    run(large, Machine(140 * GIB), cache_tokens=int(re.search(r"--max-batch-total-tokens (\d+)", fault)[1]))


def test_a_narrower_type_is_offered_where_it_would_fit(tmp_path):
    folder = save_sparse(tmp_path, LLAMA_70B | {"num_hidden_layers": 2}, "F32")
    assert "Pass --dtype bfloat16, or --quantize int8; or find" in refusal(folder, Machine(10 * GIB))[0]
    run(folder, Machine(10 * GIB), dtype="bfloat16")


@pytest.mark.parametrize(("quantize", "memory", "weights"), [("int8", 80, "66.7 GiB"), ("int4", 48, "34.9 GiB")])
def test_the_widest_quantized_format_that_fits_is_offered(large, quantize, memory, weights):
    assert f"Pass --quantize {quantize}; or find" in refusal(large, Machine(memory * GIB))[0]
    plan = str(run(large, Machine(memory * GIB), quantize=quantize).plan)
    assert f"cpu, bfloat16, with weights in {quantize}" in plan and f"{weights} of weights" in plan


def test_host_and_gpus_are_judged_apart(large):
    four_gpus = [gpus.Gpu(78 * GIB, 80 * GIB, has_bfloat16=False)] * 4
    assert run(large, Machine(16 * GIB, four_gpus), on_gpu=True, shards=2).plan.dtype == "float16"
    [fault] = refusal(large, Machine(16 * GIB, four_gpus), on_gpu=True)
    assert (
        fault.startswith("The model does not fit in the memory of GPU 0")
        and "Pass --num-shard 2, or --quantize int8;" in fault
    )
    assert "memory of the host" in refusal(large, Machine(GIB // 2, four_gpus), on_gpu=True, shards=2)[0]
    assert "Pass --num-shard 4" in refusal(large, Machine(16 * GIB, four_gpus), on_gpu=True, shards=5)[0]


def test_the_memory_fraction_bounds_a_gpu(large):
    machine, half = Machine(16 * GIB, [gpus.Gpu(78 * GIB, 80 * GIB, True)] * 2), GpuOptions(memory_fraction=0.5)
    [fault] = refusal(large, machine, on_gpu=True, shards=2, gpu=half)
    assert "40.0 GiB is available" in fault and "Pass --cuda-memory-fraction 1" in fault


def test_bfloat16_is_refused_on_a_gpu_without_it(large):
    machine = Machine(16 * GIB, [gpus.Gpu(78 * GIB, 80 * GIB, False)] * 2)
    [fault] = refusal(large, machine, on_gpu=True, shards=2, dtype="bfloat16")
    assert fault.startswith("--dtype bfloat16 cannot be used")


@pytest.mark.parametrize(
    ("torch_cuda", "driver_cuda", "words"),
    [
        ("13.0", "12.4", "too old; NVIDIA's driver.* is for CUDA 12.4, and torch 2.11.0 is built for CUDA 13.0"),
        ("13.0", None, "there is no driver, and torch 2.11.0 is built for CUDA 13.0.*--gpus all"),
        (None, "13.0", "is for CUDA 13.0, and torch 2.11.0 is built without CUDA.*cuda variant"),
    ],
)
def test_an_unusable_gpu_is_refused_with_both_versions(large, torch_cuda, driver_cuda, words):
    machine = Machine(16 * GIB, None, gpus.Software("2.11.0", torch_cuda, driver_cuda))
    [fault] = refusal(large, machine, on_gpu=True)
    assert re.search(f"^Cannot run on a GPU.*{words}.*--device cpu", fault)


@pytest.mark.parametrize(("mebibytes", "warns"), [(64, True), (1024, False)])
def test_little_shared_memory_gets_its_remedy(large, caplog, mebibytes, warns):
    machine = Machine(16 * GIB, None, gpus.Software("2.11.0", "13.2", "13.0"), mebibytes << 20)
    run(large, machine, on_gpu=True, shards=8)
    assert ("--shm-size 1g" in caplog.text) == warns


@pytest.mark.parametrize(("listed", "free"), [(None, [10, 20]), ("1", [20]), ("GPU-b,0", [20, 10]), ("0,-1,1", [10])])
def test_gpus_are_those_that_cuda_will_see(tmp_path, monkeypatch, listed, free):
    (tool := tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho '0, GPU-aa, T4, 10, 30, 7.5\n1, GPU-bb, T4, 20, 30, 7.5'"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed or "")
    if listed is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert gpus.visible() == [gpus.Gpu(mebibytes << 20, 30 << 20, False) for mebibytes in free]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: re.sub(r"\n}\s*$", ",\n}", text).encode(),
    ],
    ids=["BOM", "UTF-16", "UTF-16 without a BOM", "CRLF", "trailing comma"],
)
def test_files_as_editors_save_them_give_the_same_result(tiny, resave):
    (tiny / "tokenizer_config.json").write_text('{\n"note": "é \\",}"\n}', "utf-8")
    (tiny / "chat_template.jinja").write_text("{{ é }}\n", "utf-8")
    clean, texts = run(tiny), {path: path.read_text("utf-8") for path in tiny.glob("*.j*")}
    assert clean.tokenizer == tiny / "tokenizer.json"
    for path, text in texts.items():
        path.write_bytes(resave(text))
    plan, folder = (checked := run(tiny)).plan, checked.tokenizer.parent
    assert plan == clean.plan
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert json.loads((folder / name).read_bytes().decode()) == json.loads(texts[tiny / name])
    assert (folder / "chat_template.jinja").read_bytes() == "{{ é }}\n".encode()


def test_a_sentencepiece_model_alone_is_converted(tiny):
    (tiny / "tokenizer.json").unlink()
    assert "--tokenizer-id" in refusal(tiny)[0]
    with (tiny / "tokenizer.model").open("wb") as model:
        options = {"model_type": "bpe", "vocab_size": 80, "normalization_rule_name": "identity", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXT), model_writer=model, **options)
    (tiny / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    exported, pieces = run(tiny).tokenizer, sentencepiece.SentencePieceProcessor(str(tiny / "tokenizer.model"))
    assert Tokenizer.from_file(str(exported)).encode(TEXT[0]).ids == pieces.encode(TEXT[0], add_bos=True)
    assert json.loads(exported.with_name("special_tokens_map.json").read_text())["eos_token"] == "</s>"


def test_a_vocabulary_and_merges_alone_are_converted(tmp_path):
    folder = save_tiny(tmp_path / "model", "gpt2", n_embd=16, n_head=2, n_layer=1)
    (folder / "tokenizer.json").unlink()
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXT, min_frequency=1, show_progress=False, special_tokens=["<|endoftext|>"])
    trained.save_model(str(folder))
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT[1])
    (merges := folder / "merges.txt").write_bytes(merges.read_bytes().decode().replace("\n", "\r\n").encode("utf-16"))
    assert Tokenizer.from_file(str(run(folder).tokenizer)).encode(TEXT[1]).ids == expected


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": {"257": {"content": "<tool>", "special": True}}}),
        ("tokenizer_config.json", {"add_prefix_space": True}),
        ("added_tokens.json", {"<tool>": 257}),
    ],
)
def test_settings_beside_a_tokenizer_apply_as_in_transformers(tmp_path, file, settings):
    folder, text = save_tiny(tmp_path / "model", "gpt2", n_embd=16, n_head=2, n_layer=1), "Use <tool> now"
    bytes_only = ByteLevelBPETokenizer()
    bytes_only.train_from_iterator([""], show_progress=False, special_tokens=["<|endoftext|>"])
    bytes_only.save(str(folder / "tokenizer.json"))
    (folder / file).write_text(json.dumps(settings))
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert Tokenizer.from_file(str(run(folder).tokenizer)).encode(text).ids == expected != bytes_only.encode(text).ids


def test_an_added_token_that_cannot_have_its_id_is_refused(tiny):
    (tiny / "added_tokens.json").write_text('{"<tool>": 300}')
    [fault] = refusal(tiny)
    assert "they list '<tool>' as id 300, but in tokenizer.json it would be 211" in fault


def test_a_prompt_limit_beyond_the_context_is_refused(tiny):
    assert run(tiny, max_input_tokens=511).plan.max_total_tokens == 512
    assert refusal(tiny, max_input_tokens=512) == [
        "--max-input-tokens is too high: it is 512, but a prompt and its output must fit 512 tokens. "
        "Pass 511 or less, or leave it out."
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_position_embeddings": 10**12}, "`max_position_embeddings` is 1000000000000, but must be at most"),
        ({"eos_token_id": 2**40}, "`eos_token_id` is 1099511627776, but must be a token id"),
        ({"rope_parameters": {"rope_theta": 0}}, "`rope_parameters.rope_theta` is 0, but must be above 1"),
    ],
)
def test_numbers_out_of_range_are_refused_by_name(tiny, fields, message):
    edit_json(tiny / "config.json", **fields)
    [fault] = refusal(tiny)
    assert message in fault
