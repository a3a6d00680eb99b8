"""Whatever peft saves is computed as peft computes it, or refused by name at the check."""

import dataclasses
import json
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import stand_in_hub
import torch
from checkpoints import LLAMA, VOCABULARY, edit_json, load_reference, random_ids, reference_logprobs, save_tiny
from driving import GREEDY, step
from families import FAMILIES, WRAPPERS, marked, save_case
from peft_adapters import PROJECTIONS, load_adapted, save_adapter
from safetensors.torch import load_file, save_file
from vision_models import save_vision_model

from text_gen import events, host
from text_gen.adapters.reader import AdapterReader
from text_gen.check.memory import Machine
from text_gen.check.prepare import prepare
from text_gen.checkpoint.config import Config
from text_gen.engine.engine import Engine
from text_gen.engine.messages import SCORE, Admit, Limits
from text_gen.errors import Failure
from text_gen.gpus import Gpu
from text_gen.options import CheckOptions, NamedAdapter, ShardOptions
from text_gen.shard.backend import load_model

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
PROMPT = [3, 7, *random_ids(24), 3]
TABLES = ["embed_tokens", "lm_head"]
thorough = pytest.mark.thorough


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Saves each case once."""
    saved = {}

    def base(case):
        if case not in saved:
            saved[case] = save_case(tmp_path_factory.mktemp("base"), case)
        return saved[case]

    return base


@pytest.fixture(scope="module")
def plain(bases, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("plain"), bases("llama"))


@pytest.fixture
def adapter(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "adapter")


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Runs the launcher's first child in this process, and returns its last event of each kind."""

    def run(model, *adapters, **flags):
        emitted = {}
        monkeypatch.setattr(events, "emit", lambda event, **fields: emitted.update({event: fields}))
        listed = tuple(NamedAdapter(f"a{index}", str(source)) for index, source in enumerate(adapters))
        (scratch := tmp_path / "run").mkdir(exist_ok=True)
        try:
            prepare(CheckOptions(model=str(model), lora_adapters=listed, run_directory=scratch, **flags))
        except SystemExit:
            assert "prepared" not in emitted
        return emitted

    return run


@pytest.fixture
def refusal(start, bases):
    def run(*adapters, model=None, **flags):
        faults = start(model or bases("llama"), *adapters, **flags)["refused"]["faults"]
        return "\n".join(str(Failure(**fault)) for fault in faults)

    return run


def options_of(folder, **flags):
    return ShardOptions(folder=folder, rendezvous_file=folder / "rendezvous", dtype="float32", **flags)


def reader_of(folder):
    return AdapterReader(options_of(folder))


def scores(emitted, ids=PROMPT, **flags):
    """The logprobs that a shard gives a prompt with the one adapter of a start."""
    assert "prepared" in emitted, emitted
    prepared = emitted["prepared"]
    folder, [own] = Path(prepared["folder"]), prepared["adapters"] or [prepared["default_adapter"]]
    backend, _, adapters = load_model(Config.read(folder), options_of(folder, max_loras=1, **flags), lambda *_: None)
    limits = Limits(4, backend.info.vocab_size, 256, 1024, step_tokens=len(ids), adapter_slots=1)
    engine = Engine(backend, limits, [], is_driver=True)
    adapters.load(1, own["source"], own["fingerprint"])
    admission = Admit(0, np.array(ids, np.uint32), len(ids), GREEDY, adapter_slot=1)
    return step(engine, [(0, 0, len(ids), SCORE)], [admission]).details[0].prompt_logprobs


def assert_as_peft(emitted, base, adapter, tokens=None, ids=PROMPT, **flags):
    def of(model, ids):
        return reference_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]

    expected = of(load_adapted(base, adapter, tokens), ids)
    np.testing.assert_allclose(scores(emitted, ids, **flags), expected, atol=5e-4)
    if not tokens:
        assert (expected - of(load_reference(base), ids)).abs().max() > 0.01, "the adapter changes nothing"


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file(change(tensors), folder / WEIGHTS)


TIED, BIASED = "qwen2 window unused", "qwen2"
WITH_TABLES = {"target_modules": [*PROJECTIONS, *TABLES]}
WITH_EMBEDDINGS = {"save_embedding_layers": True}
COMPUTED = {
    "patterns": (
        "llama",
        {"use_rslora": True, "rank_pattern": {r"^model\.layers\.0\..*q_proj": 7, "q_proj": 2}}
        | {"alpha_pattern": {"down_proj": 1.5}, "layers_to_transform": None, "exclude_modules": ["1.mlp.up_proj"]},
    ),
    "dora": (BIASED, WITH_TABLES | {"use_dora": True}),
    "tables": (TIED, WITH_TABLES),
    "saved tables": (TIED, {"modules_to_save": TABLES, "saving": WITH_EMBEDDINGS}),
    "tokens": (TIED, {"trainable_token_indices": [7, 3]}),
    "biases": (BIASED, {"bias": "all", "lora_bias": True}),
    "pickle": ("llama", {"dtype": torch.bfloat16, "saving": {"safe_serialization": False}}),
    "fused experts": ("mixtral", {"target_modules": "all-linear"}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj", "wte", "wpe"], "fan_in_fan_out": True}),
}
COMPUTED_TOO = {
    "one layer": ("llama", {"layers_to_transform": [1], "layers_pattern": "layers"}),
    "layer zero": ("llama", {"layers_to_transform": 0}),
    "regex": ("llama", {"target_modules": r".*\.0\..*_proj", "dtype": torch.float16}),
    "untied tables": ("llama", WITH_TABLES),
    "scaled embedding": ("gemma2", WITH_TABLES),
    "tied by peft": (TIED, WITH_TABLES | {"ensure_weight_tying": True}),
    "saved head": (TIED, {"modules_to_save": ["lm_head"]}),
    "saved embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "saved and tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved projection": (BIASED, {"target_modules": ["k_proj"], "modules_to_save": ["q_proj"]}),
    "saved conv1d": ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["c_fc"]}),
    "tokens untied": ("llama", {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [7, 3]}}),
    "tokens apart": (TIED, {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [7]}}),
    "tokens and table": (TIED, {"trainable_token_indices": [3], "saving": WITH_EMBEDDINGS}),
    "own biases": (BIASED, {"bias": "lora_only"}),
    "mica": ("llama", {"init_lora_weights": "mica"}),
    "nora": ("llama", {"init_lora_weights": "nora"}),
    "orthogonal": ("llama", {"init_lora_weights": "orthogonal"}),
    "velora": ("llama", {"velora_config": {"num_groups": 4}}),
    "monteclora": ("llama", {"monteclora_config": {"num_samples": 2}}),
    "interleaved experts": (
        "gpt_oss",
        {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
    "one stack": ("qwen3_moe", {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}),
    "granite's router": (
        "granitemoe",
        {"target_modules": [], "target_parameters": ["router.weight", "experts.gate_up_proj"]},
    ),
    "experts with no gate": (
        "nemotron_h",
        {"target_modules": ["q_proj"], "target_parameters": ["experts.up_proj", "experts.down_proj"]},
    ),
}


@pytest.mark.parametrize("kind", marked([*COMPUTED, *COMPUTED_TOO], COMPUTED))
def test_an_adapter_is_computed_as_in_peft(start, bases, tmp_path, kind):
    case, fields = (COMPUTED | COMPUTED_TOO)[kind]
    adapter = save_adapter(tmp_path / "adapter", bases(case), **fields)
    assert_as_peft(start(bases(case), adapter), bases(case), adapter)


@thorough
@pytest.mark.parametrize("case", [*FAMILIES, *WRAPPERS])
def test_the_names_of_every_family_and_wrapper_are_known(start, bases, tmp_path, case):
    base = bases(case)
    model = load_reference(base)
    # peft refuses these two in a Mamba layer, whose fused kernels read the weight itself.
    own = [name for name, _ in model.named_modules() if re.search(r"(mamba|mixer)\.(out_proj|conv1d)$", name)]
    targets = peft.tuners.tuners_utils._maybe_include_all_linear_layers(
        peft.LoraConfig(target_modules="all-linear"), model
    ).target_modules
    adapter = save_adapter(tmp_path / "adapter", base, target_modules=sorted({*targets} - {*own}))
    assert_as_peft(start(base, adapter, max_images=0), base, adapter, max_images=0)


@thorough
def test_the_names_of_smolvlm_are_known(start, tmp_path):
    base = save_vision_model(tmp_path / "base", "idefics3")
    adapter = save_adapter(tmp_path / "adapter", base, target_modules="all-linear")
    assert_as_peft(start(base, adapter, max_images=0), base, adapter, max_images=0)


@thorough
def test_names_from_transformers_4_are_known(start, bases, tmp_path):
    """It had a wrapper's text model further out, and a module for each expert."""
    base = bases("gemma3")
    new = save_adapter(tmp_path / "new", base, target_modules=r".*language_model.*_proj")
    old = shutil.copytree(new, tmp_path / "old")
    moved = "model.language_model.", "language_model.model."
    edit_tensors(old, lambda tensors: {name.replace(*moved): one for name, one in tensors.items()})
    assert_as_peft(start(base, old), base, new)

    base, parts = bases("mixtral"), {"w1": (72, 100), "w3": (72, 100), "w2": (100, 72)}
    (old := tmp_path / "experts").mkdir()
    (old / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": [*parts]}))
    names = [f"base_model.model.model.layers.{at // 5}.block_sparse_moe.experts.{at % 5}" for at in range(10)]
    tensors = {
        f"{name}.{part}.lora_{factor}.weight": torch.randn(shape) / 10
        for name in names
        for part, (inputs, outputs) in parts.items()
        for factor, shape in (("A", (2, inputs)), ("B", (outputs, 2)))
    }
    save_file(tensors, old / WEIGHTS)
    assert_as_peft(start(base, old), base, old)


@thorough
def test_pissa_is_served_once_peft_has_converted_it(start, refusal, bases, tmp_path):
    base, first = bases("llama"), tmp_path / "first"
    adapted = peft.get_peft_model(
        load_reference(base), peft.LoraConfig(target_modules=PROJECTIONS, init_lora_weights="pissa")
    )
    adapted.save_pretrained(first)
    assert "path_initial_model_for_weight_conversion" in refusal(first)
    edit_json(first / CONFIG, init_lora_weights=True)
    saving = {"path_initial_model_for_weight_conversion": str(first)}
    converted = save_adapter(tmp_path / "converted", base, r=8, init_lora_weights="pissa", saving=saving)
    assert_as_peft(start(base, converted), base, converted)


ALONE = {
    "grown": (TIED, {"tokens": 220, "modules_to_save": [*TABLES, "norm"]}),
    "grown and still tied": (TIED, {"tokens": 220}),
    "shrunk": ("llama", {"tokens": 209, **WITH_TABLES}),
    "new tokens": (TIED, {"tokens": 213, "trainable_token_indices": [211, 212]}),
    "only the embedding": (TIED, {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
    "biases of norms": ("gpt2", {"target_modules": ["c_attn"], "bias": "all"}),
    "wrapper": ("gemma3", {"tokens": 220, "target_modules": r".*language_model.*_proj", "saving": WITH_EMBEDDINGS}),
}


@pytest.mark.parametrize("kind", marked(ALONE, ["grown"]))
def test_what_requests_cannot_choose_is_served_when_the_adapter_is_the_model(start, refusal, bases, tmp_path, kind):
    case, fields = ALONE[kind]
    base, tokens = bases(case), fields.get("tokens")
    adapter = save_adapter(tmp_path / "adapter", base, **fields)
    assert "Give it as --model-id with no other adapters" in refusal(adapter, model=base)
    last = (tokens or VOCABULARY) - 1
    assert_as_peft(start(adapter), base, adapter, tokens, [*(min(one, last) for one in PROMPT), last, 5])


def test_an_adapter_in_its_base_models_folder_is_applied(start, refusal, bases, plain, tmp_path):
    folder = shutil.copytree(bases("llama"), shutil.copytree(plain, tmp_path / "both"), dirs_exist_ok=True)
    edit_json(folder / CONFIG, base_model_name_or_path="/gone")
    assert_as_peft(start(folder), bases("llama"), plain)
    (folder / WEIGHTS).unlink()
    assert "If the model's own weights have it merged in already" in refusal(model=folder)


def test_an_adapter_as_the_model_brings_its_tokenizer_and_template(start, bases, adapter, tmp_path):
    def served(name):
        path = Path(start(adapter)["prepared"]["tokenizer"]).with_name(name)
        return path.read_text() if path.exists() else None

    base = shutil.copytree(bases("llama"), tmp_path / "base")
    (base / "tokenizer_config.json").write_text('{"chat_template": "of the base"}')
    edit_json(adapter / CONFIG, base_model_name_or_path=str(base))
    assert start(adapter)["prepared"]["id"] == str(adapter) and "of the base" in served("tokenizer_config.json")
    (adapter / "tokenizer.json").write_text((base / "tokenizer.json").read_text().replace('"w5"', '"five"'))
    assert '"five"' in served("tokenizer.json") and served("chat_template.jinja") == "of the base"
    (adapter / "tokenizer_config.json").write_text('{"chat_template": "its own"}')
    assert "its own" in served("tokenizer_config.json") and served("chat_template.jinja") is None


@pytest.mark.parametrize(("named", "words"), [(None, "for an unknown model"), ("/gone", "Cannot get /gone, the base")])
def test_an_adapter_whose_base_model_is_not_there_says_how_to_name_it(start, adapter, named, words):
    edit_json(adapter / CONFIG, base_model_name_or_path=named)
    with pytest.raises(Failure, match=f"{words}.*--model-id BASE_MODEL --lora-adapters NAME="):
        start(adapter)


def test_no_field_and_no_method_of_peft_goes_unnoticed(refusal, bases, adapter):
    reader = reader_of(bases("llama"))
    original = (adapter / CONFIG).read_text()

    def fault(**fields):
        (adapter / CONFIG).write_text(json.dumps(json.loads(original) | fields))
        try:
            reader.check(str(adapter))
        except Failure as failure:
            return str(failure)
        return ""

    for kind in {*peft.PeftType} - {peft.PeftType.LORA}:
        assert f'`peft_type` is "{kind.value}", and only LoRA' in fault(peft_type=kind.value)
    for field in dataclasses.fields(peft.LoraConfig):
        if field.name != "init_lora_weights":
            assert "does not know what that does" not in fault(**{field.name: [1]}), field.name
    refused = {"alora_invocation_tokens": [1], "layer_replication": [[0, 2]], "use_qalora": True, "from_the_future": 1}
    refused |= {"use_bdlora": {}, "kasa_config": {}, "arrow_config": {"top_k": 3}, "task_type": "SEQ_CLS"}
    invalid = {"r": 0, "lora_alpha": "16", "rank_pattern": {"(": 4}, "target_modules": "(", "use_dora": "yes"}
    for field, value in (refused | invalid).items():
        assert f"`{field}` is {json.dumps(value)}" in fault(**{field: value})
    for name in ("pissa", "pissa_niter_4", "OLoRA", "corda", "astra", "lora_ga", "loftq"):
        assert "changes the base model's weights" in fault(init_lora_weights=name)
    assert "`init_lora_weights`" in fault(init_lora_weights="novel")
    assert fault(from_the_future=None, enable_lora=None, merge_weights=False) == ""
    for field, value, words in [
        ("r", 8, "`r` and `rank_pattern` make it [8, 100]"),
        ("use_dora", True, "lacks the magnitude of `use_dora`"),
        ("target_modules", ["q_proj"], "which `target_modules` does not select"),
    ]:
        assert f"does not match its {CONFIG}" in fault(**{field: value}) and words in fault(**{field: value})


def without(part):
    return lambda tensors: {name: one for name, one in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda all_: all_ | {f"{Q}.lora_B.weight": torch.full((72, 4), torch.nan)}, f"NaN or infinity in `{Q}.lora_B"),
        (lambda all_: all_ | {f"{Q}.lora_B.weight": torch.full((72, 4), -torch.inf).half()}, "NaN or infinity"),
        (lambda all_: all_ | {f"{Q}.lora_A.weight": torch.empty(0)}, "ZeRO-3"),
        (lambda all_: all_ | {f"{Q}.lora_A.weight": torch.zeros(4, 72, dtype=torch.int8)}, "is int8"),
        (lambda all_: all_ | {f"{Q}.lora_diag": torch.ones(4)}, f"`{Q}.lora_diag`, which text-gen does not know"),
        (lambda all_: all_ | {f"{Q}.lora_magnitude_vector": torch.ones(72)}, "the config does not ask for"),
        (lambda all_: all_ | {"base_model.model.score.weight": torch.ones(2, 72)}, "`score`, which the model does not"),
        (without("q_proj.lora_B"), "lacks `lora_B`"),
        (without(""), "has no tensors"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_named(refusal, adapter, change, words):
    edit_tensors(adapter, change)
    assert words in refusal(adapter)


def test_damaged_files_are_named(refusal, bases, adapter):
    whole = (adapter / WEIGHTS).read_bytes()
    for content, words in [
        (whole[:-9], "is damaged"),
        (b"", "is damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ]:
        (adapter / WEIGHTS).write_bytes(content)
        assert f"--lora-adapters a0: {adapter / WEIGHTS} {words}" in refusal(adapter)
    (adapter / WEIGHTS).rename(adapter / "adapter_model.bin")
    (adapter / "adapter_model.bin").write_bytes(whole[:100])
    assert "adapter_model.bin is damaged" in refusal(adapter)
    assert f"such as its folder {adapter.name}" in refusal(adapter.parent)
    assert "give it as --model-id" in refusal(bases("llama"))
    assert "Cannot open the folder" in refusal(adapter / "absent")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"hidden_size": 48}, "and the model needs [48, 4]"),
        ({"num_hidden_layers": 1}, "`model.layers.1.mlp.down_proj`, which the model does not have"),
        ({"num_hidden_layers": 3}, "selects `model.layers.2.mlp.down_proj`"),
    ],
)
def test_an_adapter_for_another_model_is_called_that(refusal, bases, plain, tmp_path, fields, words):
    message = refusal(plain, plain, plain, model=save_tiny(tmp_path / "other", **fields))
    assert "is for another model (and likewise a1, a2)" in message and words in message
    assert f"which its config gives as {bases('llama')}" in message


@thorough
def test_a_model_that_is_not_native_takes_no_adapters(refusal, plain, tmp_path):
    assert "runs through transformers" in refusal(plain, model=save_tiny(tmp_path / "other", "arcee", **LLAMA))


@thorough
def test_a_change_to_the_vision_tower_counts_only_if_it_would_act(start, refusal, bases, tmp_path):
    base = shutil.copytree(bases("gemma3"), tmp_path / "base")
    (base / "preprocessor_config.json").write_text('{"image_processor_type": "Gemma3ImageProcessor"}')
    adapter = save_adapter(tmp_path / "adapter", base)
    assert re.search(r"changes `model\.vision_tower.*--max-images 0", refusal(adapter, model=base))
    assert "images   refused, since the server was started" in start(base, adapter, max_images=0)["plan"]["text"]
    edit_tensors(adapter, lambda all_: {name: one * (not re.search("vision.*_B", name)) for name, one in all_.items()})
    assert "images   taken" in start(base, adapter)["plan"]["text"]


def test_the_plan_shows_the_adapters_and_their_memory(start, refusal, bases, plain, tmp_path, caplog):
    emitted = start(bases("llama"), *[plain] * 40, dtype="float32")
    values = sum(tensor.numel() for tensor in load_file(plain / WEIGHTS).values())
    assert emitted["plan"]["facts"]["adapters"]["nbytes"] == [16 * 4 * values]
    assert "  adapters a0, a1, a2, a3, a4 and 35 more\n           16 in memory at once\n" in emitted["plan"]["text"]
    assert emitted["prepared"]["max_loras"] == 16 and len(emitted["prepared"]["adapters"]) == 40
    assert start(bases("llama"), plain, max_loras=9)["prepared"]["max_loras"] == 1
    assert start(bases("llama"), lora_directory=tmp_path)["prepared"]["max_loras"] == 16
    assert "max_loras" not in start(bases("llama"))["prepared"] and not caplog.records
    assert "Start the server with --max-lora-rank 4" in refusal(plain, max_lora_rank=3)
    with caplog.at_level(logging.WARNING):
        start(shutil.copytree(bases("llama"), tmp_path / "sibling"), plain)
    assert "may have been trained on other weights: a0 names" in caplog.text


@thorough
def test_a_gpu_has_slots_of_a_fixed_size(start, refusal, bases, plain, tmp_path, monkeypatch):
    def machine(free):
        gpu = Gpu(free, free, has_bfloat16=True)
        monkeypatch.setattr(Machine, "here", lambda **_: Machine(1 << 34, [gpu]))

    machine(1 << 34)
    assert start(bases("llama"), plain, on_gpu=True)["prepared"]["max_lora_rank"] == 4
    experts = save_adapter(tmp_path / "experts", bases("mixtral"), target_modules="all-linear")
    assert "which is a routed expert" in refusal(experts, model=bases("mixtral"), on_gpu=True)
    head = save_adapter(tmp_path / "head", bases("llama"), modules_to_save=["lm_head"])
    assert "replaces the weight of `lm_head`" in refusal(head, on_gpu=True)
    assert start(head, on_gpu=True)["prepared"]["max_lora_rank"] == 4
    latent = save_adapter(tmp_path / "latent", bases("deepseek_v3"), target_modules=["kv_b_proj"], use_dora=True)
    assert "`use_dora` on `model.layers.0.self_attn.kv_b_proj`" in refusal(
        latent, model=bases("deepseek_v3"), on_gpu=True
    )
    machine(320 << 20)
    assert "--max-loras 1," in refusal(lora_directory=tmp_path, max_lora_rank=1024, on_gpu=True)


def test_an_untrained_embedding_that_went_through_float16_adds_no_rank(tmp_path):
    base = save_tiny(tmp_path / "base", dtype=torch.bfloat16)
    weights = {name: one.clone() for name, one in load_file(base / "model.safetensors").items()}
    weights["lm_head.weight"][:, 0] = 1.2345e-6
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    adapter = save_adapter(tmp_path / "adapter", base, dtype=torch.float16, saving=WITH_EMBEDDINGS, **WITH_TABLES)
    saved = load_file(adapter / WEIGHTS)["base_model.model.lm_head.base_layer.weight"]
    assert not saved.float().equal(load_reference(base).lm_head.weight)
    reader = reader_of(base)
    assert len(reader.read(str(adapter), reader.check(str(adapter))).linears["lm_head"].a) == 4


def test_the_fingerprint_follows_the_content(bases, plain, adapter):
    reader = reader_of(bases("llama"))
    first = reader.check(str(plain))
    (adapter / CONFIG).write_text((plain / CONFIG).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert reader.check(str(adapter)) == reader.check(str(adapter / WEIGHTS)) == first
    edit_json(shutil.copy(plain / CONFIG, adapter / CONFIG), lora_alpha=7)
    second = reader.check(str(adapter))
    edit_tensors(adapter, lambda tensors: tensors | {f"{Q}.lora_B.weight": torch.ones(72, 4)})
    assert len({first, second, reader.check(str(adapter))}) == 3
    with pytest.raises(Failure, match="has changed"):
        reader.read(str(adapter), second)


def test_a_file_that_is_larger_than_the_memory_is_not_read(bases, adapter, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 1 << 20)
    (adapter / WEIGHTS).write_bytes(bytes(1 << 20))
    with pytest.raises(Failure, match="does not fit in memory"):
        reader_of(bases("llama")).check(str(adapter))


@thorough
def test_reading_imports_neither_torch_nor_peft(bases, plain):
    code = (
        "import sys; from pathlib import Path; from text_gen.adapters.reader import AdapterReader, ShardOptions;"
        "import text_gen.check.prepare;"
        "reader = AdapterReader(ShardOptions(folder=Path(sys.argv[1]), rendezvous_file=Path()));"
        "reader.read(sys.argv[2], reader.check(sys.argv[2])); print({'torch', 'peft'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code, bases("llama"), plain], text=True) == "set()\n"


@thorough
def test_an_adapter_comes_from_the_hub_and_then_from_the_cache(bases, adapter, tmp_path):
    def prepared(options, **variables):
        last = hub.prepare(options, **variables)[-1]
        assert last["event"] == "prepared", last
        return last

    shutil.copy(bases("llama") / "tokenizer.json", adapter)
    with stand_in_hub.serving(tmp_path / "home", adapter) as hub:
        hub.files = hub.needed | {"optimizer.pt": b"x", "adapter.gguf": b"y"}
        named = {"model": str(bases("llama")), "lora_adapters": [{"name": "a", "source": f"{stand_in_hub.MODEL}@v2"}]}
        [first] = prepared(named)["adapters"]
        assert sorted(hub.downloaded) == [CONFIG, WEIGHTS] and any("v2" in path for path in hub.requests)
        assert first["portable"] == f"{stand_in_hub.MODEL}@{hub.sha}"
        assert prepared(named, HF_HUB_OFFLINE="1")["adapters"] == [first]
        assert hub.run("download-weights", stand_in_hub.MODEL).stdout == f"{first['source']}\n"
        as_model = prepared({}, HF_HUB_OFFLINE="1")
        assert (as_model["id"], as_model["sha"]) == (stand_in_hub.MODEL, hub.sha)
        assert as_model["default_adapter"]["fingerprint"] == first["fingerprint"]
        hub.refusals = {"v3": (404, "RevisionNotFound")}
        named["lora_adapters"][0]["source"] = f"{stand_in_hub.MODEL}@v3"
        [fault] = hub.prepare(named)[-1]["faults"]
        assert fault["what"] == f"--lora-adapters a: Cannot get the adapter {stand_in_hub.MODEL}"
