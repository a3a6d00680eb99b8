"""GGUF files that llama.cpp's own tools wrote. `make test-gguf` runs this.

LLAMA_CPP names a checkout of llama.cpp, and LLAMA_BIN a folder with its programs. Without them, the benchmarks' copy is
fetched and built.
"""

import json
import os
import random
import re
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
from cases import LINEAR, LLAMA3, YARN
from cases.llama_relatives import SCALED_QUERIES
from checkpoints import assert_matches, edit_json
from families import fields_of, save_case
from gguf import GGUFReader
from gguf_files import answer_of, checked, refusal_of
from test_mtp import save_with_head
from tokenizers import Tokenizer

from benchmarks import peer_files
from text_gen.checkpoint.find import find, locate
from text_gen.checkpoint.gguf.container import LocalFile, Strings, read_set
from text_gen.checkpoint.gguf.folder import unpacked
from text_gen.checkpoint.gguf.tokenizer import tokenizer_files
from text_gen.checkpoint.gguf.vocabulary import Vocabulary
from text_gen.checkpoint.tensors import read_tensors
from text_gen.checkpoint.wanted import Wanted
from text_gen.verify.gguf import write_dequantized

pytestmark = pytest.mark.timeout(3600)
PEERS = Path(__file__).parents[2] / "benchmarks/.peers"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Rows of 256 get the K types, and others the types with blocks of 32. Three shards start inside blocks.
SIZES = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
SIZES |= {"intermediate_size": 512, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 256}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32}
_DELTA |= {"linear_value_head_dim": 64}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 256, "qk_nope_head_dim": 32, "v_head_dim": 64}
_NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 2, "moe_shared_expert_intermediate_size": 64}
_GRANITE = {"mamba_n_heads": 8, "mamba_d_head": 64, "shared_intermediate_size": 256}
_GEMMA4 = {"global_head_dim": 128}
_LONG = {"rope_type": "longrope", "short_factor": [1.5] * 32, "long_factor": [1 + i / 8 for i in range(32)]}
# By case, what differs from its usual fields. GGUF has no key for some of those, and llama.cpp fixes their values.
CASES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "llama llama3": {"rope_parameters": LLAMA3 | {"rope_type": "llama3"}, "tie_word_embeddings": True},
    "llama linear": {"rope_parameters": LINEAR},
    "llama yarn": {"rope_parameters": YARN | {"beta_fast": 8, "truncate": False, "attention_factor": 1.3}},
    "mistral no window": {},
    "mixtral": {"sliding_window": None},
    "mistral3 of ministral3": {"rope_parameters": SCALED_QUERIES | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "smollm3": {},
    "qwen2 window unused": {},
    "qwen3": {},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "qwen2_5_vl": {"rope_scaling": {"type": "mrope", "mrope_section": [16, 8, 8]}},
    "qwen3_vl": {"rope_scaling": {"rope_type": "default", "mrope_section": [16, 8, 8]}},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | {"linear_value_head_dim": 16, "linear_num_value_heads": 6},
    "qwen3_next": _DELTA | {"mlp_only_layers": []},
    "gemma2": {"query_pre_attn_scalar": 64},
    "gemma3_text stretched": {"query_pre_attn_scalar": 64, "sliding_window_pattern": 6, "num_hidden_layers": 6},
    "gemma4_text": _GEMMA4 | {"hidden_size_per_layer_input": 64},
    "gemma4_text moe": _GEMMA4 | {"num_global_key_value_heads": 1},
    "deepseek_v3 yarn": _LATENT | {"rope_parameters": YARN | {"mscale": 0.8, "mscale_all_dim": 0.8}},
    "glm4_moe_lite": _LATENT,
    "glm4_moe": {},
    "glm4_moe grouped": {},
    "minimax_m2": {"rotary_dim": 32},
    "gpt_oss": {"swiglu_limit": 7.0, "intermediate_size": 96},
    "olmo2": {},
    "olmo3": {},
    "granite": {},
    "granitemoe": {},
    "granitemoehybrid": _GRANITE,
    "granitemoehybrid dense": _GRANITE | {"position_embedding_type": "nope", "num_experts_per_tok": 0},
    "nemotron_h": _NEMOTRON | {"hybrid_override_pattern": "ME*EM"},
    "nemotron_h latent": _NEMOTRON | {"moe_latent_size": 64, "time_step_limit": [0.0, 1e30], "mlp_bias": False},
    "lfm2": {"block_auto_adjust_ff_dim": False},
    "phi": {"num_key_value_heads": 4, "intermediate_size": 1024},
    "phi3": {},
    "phi3 part rotated": {"partial_rotary_factor": 1.0, "original_max_position_embeddings": 128, "rope_scaling": _LONG},
    "bloom": {},
    "gpt2": {},
    "gpt_neox": {},
    "gpt_neox sequential": {},
    "falcon": {},
    "falcon 40B": {"num_kv_heads": 2},
}
# As the models are published, which is what the converter reads.
PUBLISHED = {
    "gpt2": {"n_ctx": 1024},
    "gpt_neox": {"rotary_pct": 0.25},
    "gpt_neox sequential": {"rotary_pct": 1.0},
    "falcon": {"num_kv_heads": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba"]},
    "granitemoehybrid dense": {"layer_types": ["mamba", "attention", "mamba"]},
    "minimax_m2": {"rotary_dim": 32},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
}
# With the converter's options that fuse Q, K and V, and gate and up.
FUSED = ("llama", "qwen3_5_moe_text", "gemma4_text moe")
WITH_MTP = ("glm4_moe", "qwen3_5_text", "qwen3_next")


@pytest.fixture(scope="session")
def source():
    return Path(os.environ.get("LLAMA_CPP") or peer_files.llama_cpp_source(PEERS))


def run(program, *arguments):
    folder = os.environ.get("LLAMA_BIN")
    path = Path(folder, program) if folder else peer_files.llama_cpp_program(PEERS, program)
    done = subprocess.run([path, *arguments], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def convert(source, folders):
    script = Path(__file__).with_name("convert_to_gguf.py")
    subprocess.run([sys.executable, script, source, *folders], check=True, capture_output=True)


def save(folder, case):
    usual = fields_of(case)
    text = usual.get("text_config", usual)
    fields = {name: size for name, size in SIZES.items() if name in text} | CASES[case]
    save_case(folder, case, **({"text_config": text | fields} if "text_config" in usual else fields))
    (folder / "published").mkdir()
    for path in folder.glob("*.*"):
        (folder / "published" / path.name).write_bytes(path.read_bytes())
    edit_json(folder / "published/config.json", **PUBLISHED.get(case, {}))
    if case in FUSED:
        (folder / "published/fused").touch()
    return folder


@pytest.fixture(scope="session")
def converted(request, source, tmp_path_factory):
    """By case, the folder of each one that is selected. One process converts all, since it takes long to start."""
    specs = (item.callspec.params for item in request.session.items if hasattr(item, "callspec"))
    cases = {params["case"] for params in specs if "case" in params}
    folders = {case: save(tmp_path_factory.mktemp("case") / "model", case) for case in cases}
    convert(source, [folder / "published" for folder in folders.values()])
    return folders


def in_floats(folder):
    assert not (error := folder / "error.txt").exists(), error.read_text()
    return folder / "f32.gguf"


@pytest.mark.parametrize("case", CASES)
def test_a_converted_model_answers_as_its_source_does(converted, case, tmp_path):
    found, plan = checked(in_floats(converted[case] / "published"), tmp_path)
    assert (plan.backend, plan.quantize) == ("native", None)
    tokens, logprobs = answer_of(found)
    assert_matches(converted[case], tokens, logprobs, 5e-3)
    # So the reference of the next test and of `verify` is the source's model too.
    assert_matches(write_dequantized(found, tmp_path / "reference"), tokens, logprobs, 5e-3)


@pytest.mark.parametrize("case", CASES)
def test_a_quantized_model_answers_as_its_dequantized_weights_do(converted, case, tmp_path):
    run("llama-quantize", in_floats(converted[case] / "published"), tmp_path / "model.gguf", "Q4_K_M", "1")
    found, plan = checked(tmp_path / "model.gguf", tmp_path, shards=3)
    assert plan.backend == "native" and plan.quantize
    reference = write_dequantized(found, tmp_path / "reference")
    for ranks in (1, 3):
        assert_matches(reference, *answer_of(found, ranks), 0.02)


@pytest.mark.parametrize("case", ["llama llama3"])
@pytest.mark.parametrize(
    "recipe", ["BF16", "F16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_M", "Q5_K_M", "IQ4_NL", "IQ4_XS", "IQ3_M"]
)
def test_each_recipe_in_a_split_set(converted, case, recipe, tmp_path):
    run("llama-quantize", in_floats(converted[case] / "published"), tmp_path / "whole.gguf", recipe, "1")
    (tmp_path / "split").mkdir()
    run("llama-gguf-split", "--split-max-tensors", "8", tmp_path / "whole.gguf", tmp_path / "split/model")
    found, _ = checked(tmp_path / "split", tmp_path, shards=2)
    assert len(found.weight_files()) == 3
    reference = write_dequantized(unpacked(locate(str(tmp_path / "whole.gguf")), tmp_path / "one"), tmp_path / "floats")
    assert_matches(reference, *answer_of(found, 2), 0.02)


def test_an_mtp_head_is_the_source_models(source, tmp_path):
    for case in WITH_MTP:
        save_with_head(tmp_path / case, case)
        (tmp_path / case / "has_mtp").touch()
        edit_json(tmp_path / case / "config.json", num_nextn_predict_layers=1)
    convert(source, [tmp_path / case for case in WITH_MTP])
    for case in WITH_MTP:
        found, plan = checked(in_floats(tmp_path / case), tmp_path)
        assert plan.drafts == "the checkpoint's MTP head"
        ours, theirs = read_tensors(found.folder), read_tensors(tmp_path / case)
        head = [name for name in ours if name.startswith(("mtp.", "model.layers.2." * (case == "glm4_moe") or "mtp."))]
        assert len(head) > 10
        for name in head:
            assert ours[name].read() == pytest.approx(theirs[name].read(), abs=1e-6), name


def tokenizer_of(path):
    contents = tokenizer_files(Vocabulary(read_set([LocalFile(path)])))
    return Tokenizer.from_str(contents["tokenizer.json"].decode())


def published_texts(path):
    return re.split("\n__ggml_vocab_test__(?:\n|$)", Path(f"{path}.inp").read_bytes().decode())


VOCABULARIES = (
    "command-r deepseek-coder falcon gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 refact starcoder"
)


@pytest.mark.parametrize("name", VOCABULARIES.split())
def test_token_ids_are_those_that_the_source_tokenizer_gave_llama_cpp(source, name):
    path = source / f"models/ggml-vocab-{name}.gguf"
    tokenizer, lines = tokenizer_of(path), Path(f"{path}.out").read_text().splitlines()
    texts = published_texts(path)[: len(lines)]
    for text, line in zip(texts, lines, strict=True):
        # These ids of Qwen3.5 were made without the NFC that its tokenizer in transformers applies.
        if name == "qwen35" and not unicodedata.is_normalized("NFC", text):
            assert tokenizer.encode(text).ids == tokenizer.encode(unicodedata.normalize("NFC", text)).ids
            continue
        assert tokenizer.encode(text, add_special_tokens=False).ids == list(map(int, line.split())), text


def random_texts(source, words, count=300):
    rng, texts = random.Random(0), published_texts(source / "models/ggml-vocab-llama-bpe.gguf")
    texts += [path.read_text()[:4000] for path in sorted(source.glob("*.py"))]
    parts = [*words, *texts[:40], " ", "  ", "\n", "\t", "12345", "I'M", "e\u0301", "\u0928\u092e\u0938\u094d"]
    return texts + ["".join(rng.choices(parts, k=6)) for _ in range(count)]


def test_merges_that_are_derived_for_gemma_are_those_that_gemma_4_stores(source):
    """Gemma 2 and 3 have nearly the same vocabulary, and their files have no merges."""
    header = read_set([LocalFile(path := source / "models/ggml-vocab-gemma-4.gguf")])
    header.metadata.update({"tokenizer.ggml.model": "llama", "general.architecture": "gemma3"})
    derived, stored = (
        Tokenizer.from_str(tokenizer_files(Vocabulary(header))["tokenizer.json"].decode()),
        tokenizer_of(path),
    )
    for text in random_texts(source, ["<bos>", "<table>"]):
        assert derived.encode(text).ids == stored.encode(text).ids, text


def test_the_header_is_what_the_library_reads(source):
    path = source / "models/ggml-vocab-llama-spm.gguf"
    ours = read_set([LocalFile(path)]).metadata
    theirs = {key: field.contents() for key, field in GGUFReader(path).fields.items() if not key.startswith("GGUF.")}
    assert ours.keys() == theirs.keys()
    for key, value in ours.items():
        assert (value.decoded() if isinstance(value, Strings) else value) == pytest.approx(theirs[key]), key


def test_a_vocabulary_alone_is_no_model(source, tmp_path):
    assert "no tensor `token_embd.weight`" in refusal_of(source / "models/ggml-vocab-llama-spm.gguf", tmp_path)


@pytest.mark.parametrize("model", [SMOL, "openai-community/gpt2", "HuggingFaceTB/SmolLM3-3B"])
def test_a_real_tokenizer_comes_back_whole(source, model, tmp_path):
    folder = locate(model, wanted=Wanted(weights=False)).folder
    script = [sys.executable, source / "convert_hf_to_gguf.py"]
    subprocess.run([*script, folder, "--vocab-only", "--outfile", tmp_path / "v.gguf"], check=True, capture_output=True)
    ours, theirs = tokenizer_of(tmp_path / "v.gguf"), Tokenizer.from_file(str(folder / "tokenizer.json"))
    added = [token["content"] for token in json.loads((folder / "tokenizer.json").read_text())["added_tokens"]]
    for text in random_texts(source, added[:30]):
        ids = theirs.encode(text).ids
        assert ours.encode(text).ids == ids, text
        assert ours.decode(ids, skip_special_tokens=False) == theirs.decode(ids, skip_special_tokens=False)


def test_the_real_model_passes_verify_against_its_source_tokenizer(source, tmp_path):
    folder, script = find(SMOL).folder, [sys.executable, source / "convert_hf_to_gguf.py"]
    subprocess.run([*script, folder, "--outfile", tmp_path / "floats.gguf"], check=True, capture_output=True)
    run("llama-quantize", tmp_path / "floats.gguf", tmp_path / "model.gguf", "Q4_K_M")
    flags = ["--tokenizer-id", folder, "--dtype", "float32", "--num-shard", "2", "--tolerance", "0.02"]
    command = [Path(sys.executable).with_name("text-gen-server"), "verify", tmp_path / "model.gguf", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "The chat prompt is the same for 3 chats" in done.stdout, done.stdout + done.stderr
