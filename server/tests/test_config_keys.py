"""A key of config.json that changes what transformers computes is computed, sent to transformers, or refused."""

import copy
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import families
import numpy as np
import pytest
import torch
import transformers
from cases import YARN
from checkpoints import assert_matches, edit_json, load_reference, save_tiny
from families import FAMILIES, VARIANTS, save_case
from serving import PROMPT, answer_of, plan_of, refusal_of

from text_gen import models
from text_gen.checkpoint.config import Config, NotNative
from text_gen.errors import Failure
from text_gen.layers.split import Rank

# Why text-gen's families need not read these. A key that transformers adds must be read, or be added here.
UNREAD = {
    "only for training": r"\w*(dropout|pdrop)|layerdrop|init_std|initializer_(range|factor)|gradient_checkpointing"
    r"|router_(aux_loss_coef|jitter_noise)",
    "only for heads that do not generate text": r"summary_\w+|id2label|label2id|num_labels|problem_type|sep_token_id",
    "says what is returned": r"output_(attentions|hidden_states|router_logits)|return_dict|use_cache",
    "chooses between ways to the same result": r"_?(attn|experts)_implementation|chunk_size_feed_forward"
    r"|reorder_and_upcast_attn|pretraining_tp|fusion_config|distributed_config",
    "describes the file": r"architectures|transformers_version|_?name_or_path|_commit_hash|(torch_)?dtype",
    "read before the family is": r"(bos|eos|pad)_token_id|transformers_weights",
    "only in an example in GPT-NeoX's documentation": r"is_decoder",
}
# The code that every family's model runs through.
SHARED = [transformers.masking_utils, transformers.cache_utils, transformers.modeling_rope_utils]
SHARED += [transformers.utils.generic, transformers.modeling_utils]


def fields_of(case):
    return {"vocab_size": 10} | families.fields_of(case)


def describe(fields):
    return models.describe(Config(Path("config.json"), fields), Rank())


def keys_of_transformers(family):
    """Those of the config class and its bases, their other spellings, and any that code looks up without a field."""
    config_class = transformers.CONFIG_MAPPING[family]
    keys = {field.name for field in dataclasses.fields(config_class)}
    keys |= {*config_class.attribute_map, *config_class.attribute_map.values()}
    for base in {config_class, transformers.PreTrainedConfig}:
        for method in (base.__post_init__, base.convert_rope_params_to_dict):
            keys |= set(re.findall(r'kwargs\.(?:pop|get|setdefault)\("(\w+)"', inspect.getsource(method)))
    modeling = importlib.import_module(config_class.__module__.replace(".configuration_", ".modeling_"))
    for module in [modeling, *SHARED]:
        keys |= set(re.findall(r'(?:get|has)attr\((?:self\.|layer_)?config, "(\w+)"', inspect.getsource(module)))
    return keys


def is_out_of_reach(family, key):
    """Shared code looks these up only for a feature that the family lacks."""
    defaults = transformers.AutoConfig.for_model(family)
    rope_keys = ("head_dim", "rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")
    if key in rope_keys and not hasattr(defaults, "rope_parameters"):
        return True
    # A property cannot be set from the file, and spare convolution states in transformers' cache go unused.
    is_fixed = isinstance(member := getattr(type(defaults), key, None), property) and member.fset is None
    return is_fixed or key == "number_of_conv_states"


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_of_transformers_is_read_or_known_not_to_matter(family, monkeypatch):
    read, has = set(), Config.has

    def noting(config, name):
        read.add(config.section + name)
        return has(config, name)

    monkeypatch.setattr(Config, "has", noting)
    for case in [family, *(case for case in VARIANTS if case.split()[0] == family)]:
        describe(fields_of(case))
    harmless = "|".join([*UNREAD.values(), *families.UNREAD.get(family, {}).values()])
    unread = {key for key in keys_of_transformers(family) - read if not re.fullmatch(harmless, key)}
    assert {key for key in unread if not is_out_of_reach(family, key)} == set()


def resolved(fields):
    """With every default and other spelling as transformers fills them in."""
    return transformers.AutoConfig.for_model(**copy.deepcopy(fields)).to_dict()


@pytest.mark.parametrize("case", [*FAMILIES, *VARIANTS])
def test_a_key_that_is_left_out_has_the_default_of_transformers_or_is_asked_for(case):
    given = fields_of(case)
    assert repr(describe(given)) == repr(describe(resolved(given)))
    for key in given.keys() - {"model_type"}:
        fields = {name: value for name, value in given.items() if name != key}
        try:
            ours = describe(fields)
        except Failure as failure:
            # Either there is no default, or it does not go with the other sizes.
            assert re.search(r"is missing|must be (a divisor|at most|a list with)", failure.why), key
        else:
            assert repr(ours) == repr(describe(resolved(fields))), key


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}),
        ("llama", {"is_encoder_decoder": True}),
        ("llama", {"sliding_window": 8}),
        ("llama", {"attention_chunk_size": 8}),
        ("llama", {"kv_sharing_modes": ["own", "reuse"]}),
        ("llama", {"layer_types": ["linear_attention", "full_attention"]}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 500}}}),
        ("gemma2", {"rope_scaling": {"sliding_attention": {"rope_theta": 500}}}),
        ("gpt2", {"add_cross_attention": True}),
        ("gpt_neox", {"head_dim": 8}),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}),
        ("falcon 40B", {"parallel_attn": False}),
        ("falcon sequential", {"num_kv_heads": 2}),
    ],
)
def test_what_no_family_computes_goes_to_transformers(case, changes):
    with pytest.raises(NotNative, match=f"`{next(iter(changes))}"):
        describe(fields_of(case) | changes)


@pytest.mark.parametrize(
    "changes", [{"is_causal": True}, {"per_layer_config": {}}, {"sliding_window": None}, {"sliding_window": 512}]
)
def test_a_value_that_changes_nothing_stays_native(changes):
    assert repr(describe(fields_of("llama") | changes)) == repr(describe(fields_of("llama")))


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("mixtral", {"num_local_experts": ..., "num_experts": 5}),
        ("gemma2", {"mlp_bias": True}),
        ("falcon sequential", {"multi_query": None, "parallel_attn": None}),
        ("llama yarn tuned", {"rope_parameters": YARN | {"truncate": None}}),
        ("gpt_neox", {"head_dim": 16}),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}),
    ],
)
def test_rare_keys_give_what_transformers_gives(tmp_path, case, changes):
    edit_json(save_case(tmp_path, case) / "config.json", **changes)
    assert_matches(tmp_path, *answer_of(tmp_path))


def test_a_window_that_only_the_cache_of_transformers_reads_is_kept(tmp_path):
    edit_json(save_tiny(tmp_path) / "config.json", sliding_window=8)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = torch.cat(load_reference(tmp_path).generate(torch.tensor([PROMPT]), **options).logits).log_softmax(1)
    np.testing.assert_allclose(answer_of(tmp_path)[1][-3:], expected.amax(1), atol=2e-4)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", {"is_causal": False}),
        ("llama", {"is_causal": None}),
        ("arcee", {"is_causal": False}),
        ("llama", {"configuration_files": ["config.4.0.0.json"]}),
        ("llama", {"is_encoder_decoder": True}),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 500}}}),
    ],
)
def test_what_transformers_cannot_generate_with_is_refused_by_name(tmp_path, case, changes):
    edit_json(save_case(tmp_path, case) / "config.json", **changes)
    assert f"`{next(iter(changes))}" in refusal_of(tmp_path)


@pytest.mark.parametrize("case", ["llama", "mamba2"])
@pytest.mark.parametrize("infinity", [float("inf"), {"__float__": "Infinity"}], ids=["bare", "tagged"])
def test_numbers_that_are_not_finite_load(tmp_path, case, infinity):
    path = save_case(tmp_path, case) / "config.json"
    edit_json(path, time_step_limit=[0.0, infinity], best_loss=float("nan"))
    assert "NaN" in path.read_text()
    assert_matches(tmp_path, *answer_of(tmp_path))


OWN_CODE = """
import transformers


class Config(transformers.LlamaConfig):
    pass


class Doubled(transformers.LlamaForCausalLM):
    config_class = {config_class}

    def __init__(self, config):
        super().__init__(config)
        self.lm_head.register_forward_hook(lambda module, inputs, logits: 2 * logits)
"""


@pytest.mark.parametrize("own_config", [False, True])
def test_a_models_own_code_runs_whatever_its_type(tmp_path, own_config, caplog, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = save_tiny(tmp_path / "model")
    doubled = load_reference(folder)
    doubled.lm_head.weight.data *= 2
    doubled.save_pretrained(tmp_path / "doubled")
    (folder / "own.py").write_text(OWN_CODE.format(config_class="Config" if own_config else "transformers.LlamaConfig"))
    classes = {"AutoModelForCausalLM": "own.Doubled"} | ({"AutoConfig": "own.Config"} if own_config else {})
    edit_json(folder / "config.json", auto_map=classes)

    assert plan_of(folder).backend == "native"
    assert re.search(r"Skipping the model's own code \(.*own\.Doubled.*--trust-remote-code", caplog.text)
    caplog.clear()
    assert plan_of(folder, trust_remote_code=True).backend.startswith("transformers")
    assert "Skipping" not in caplog.text
    assert_matches(tmp_path / "doubled", *answer_of(folder, trust_remote_code=True))


def test_own_code_that_fails_names_the_way_round_it(tmp_path):
    edit_json(save_tiny(tmp_path) / "config.json", auto_map={"AutoConfig": "absent.Config"})
    assert "Without --trust-remote-code, it is served as a standard `llama`" in refusal_of(
        tmp_path, trust_remote_code=True
    )


def test_code_for_other_tasks_leaves_a_model_native(tmp_path, caplog):
    edit_json(save_tiny(tmp_path) / "config.json", auto_map={"AutoModel": "own.Embedder"})
    assert plan_of(tmp_path, trust_remote_code=True).backend == "native"
    assert plan_of(tmp_path).backend == "native" and "Skipping" not in caplog.text
