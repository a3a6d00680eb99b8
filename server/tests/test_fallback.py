"""Models with no native family, on the engine itself, against transformers."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from checkpoints import LLAMA, assert_matches, edit_json, load_reference, random_ids, reference_logprobs, save_tiny
from driving import admit, complete, in_group, load_backend, start_engine, step
from families import FOREIGN, save_case
from safetensors.torch import load_file, save_file
from serving import answer_of, plan_of

from text_gen.backends.fallback import traits, widening
from text_gen.backends.fallback.source import Source
from text_gen.backends.fallback.survey import survey
from text_gen.backends.torch.collectives import SharedMemory
from text_gen.checkpoint.tensors import Tensor, read_tensors
from text_gen.engine.messages import SAMPLE
from text_gen.errors import Failure
from text_gen.layers.cache import CacheFormat, CacheLayout

PROMPT = random_ids(70)


def run(backend, is_driver=True):
    return complete(start_engine(backend, is_driver), PROMPT, 5, chunk=40 if backend.info.can_chunk else len(PROMPT))


def run_on_two_ranks(folder, dtype="float32"):
    """With the cache layout of each."""

    def run_rank(rank, group):
        backend = load_backend(folder, "fallback", group=SharedMemory(rank, group), dtype=dtype)
        return run(backend, is_driver=rank.index == 0), backend.cache_layout

    (answer, layout), (_, other_layout) = in_group(2, run_rank)
    return answer, [layout, other_layout]


@pytest.mark.parametrize("case", FOREIGN)
def test_matches_transformers_on_one_and_two_ranks(tmp_path, case, caplog, loading_in_turns):
    caplog.set_level("INFO", "text_gen")
    backend = load_backend(save_case(tmp_path, case), "fallback")
    assert backend.info.can_share_blocks == backend.info.can_verify_drafts == (FOREIGN[case].route != "own cache"), (
        caplog.text
    )
    assert_matches(tmp_path, *run(backend))
    answer, layouts = run_on_two_ranks(tmp_path)
    assert_matches(tmp_path, *answer)
    # The check plans by the layout that the shards have.
    surveyed = survey(Source.find(tmp_path, trust_remote_code=False), read_tensors(tmp_path), 2).cache_by_rank
    for specs, layout in zip(surveyed, layouts, strict=True):
        assert replace(CacheLayout.of(specs, CacheFormat(32, 4)), placements=layout.placements) == layout
    assert ("modules split" in caplog.text) == (FOREIGN[case].route == "split")
    assert ("every shard holds all of it" in caplog.text) == (FOREIGN[case].route != "split")


@pytest.mark.parametrize("case", ["mamba", "bloom post-norm", "lfm2", "gpt_oss"])
def test_the_probe_catches_a_model_that_mixes_tokens_behind_the_hook(tmp_path, case, monkeypatch):
    monkeypatch.setattr(traits, "why_not_paged", lambda model: None)
    backend = load_backend(save_case(tmp_path, case), "fallback")
    assert not backend.info.can_share_blocks
    assert_matches(tmp_path, *run(backend))


def test_a_split_that_changes_the_answer_is_given_up(tmp_path, caplog, monkeypatch, loading_in_turns):
    # An activation that looks at the whole width, of which the plan knows nothing.
    monkeypatch.setitem(transformers.activations.ACT2FN, "softmax", (torch.nn.Softmax, {"dim": -1}))
    save_tiny(tmp_path, hidden_act="softmax")
    assert_matches(tmp_path, *run_on_two_ranks(tmp_path)[0])
    assert "every shard holds all of it" in caplog.text


def test_requests_on_their_own_caches_interleave_and_resume(tmp_path):
    # With a dynamic rope, the long request would change the scale of the short one.
    rope = {"rope_type": "dynamic", "factor": 4.0}
    save_tiny(tmp_path, "granite", **LLAMA | {"max_position_embeddings": 32, "rope_parameters": rope})
    engine, prompts = start_engine(load_backend(tmp_path, "fallback")), [PROMPT, PROMPT[:40]]
    results = [step(engine, [(0, 0, 70, SAMPLE), (1, 0, 40, SAMPLE)], [admit(0, prompts[0]), admit(1, prompts[1])])]
    results += [step(engine, [(0, 70 + index, 1, SAMPLE), (1, 40 + index, 1, SAMPLE)]) for index in range(3)]
    for row, prompt in enumerate(prompts):
        options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        expected = torch.cat(load_reference(tmp_path).generate(torch.tensor([prompt]), **options).logits).log_softmax(1)
        assert [result.tokens[row] for result in results] == expected.argmax(1).tolist()
        np.testing.assert_allclose([result.logprobs[row] for result in results], expected.amax(1), atol=2e-4)
    known = [*PROMPT, *(result.tokens[0] for result in results[:3])]
    resumed = step(engine, [(1, 0, 73, SAMPLE)], [admit(1, known, prompt_length=70)])
    assert resumed.logprobs == results[3].logprobs[:1]


def test_prompts_on_their_own_caches_come_in_chunks_beside_each_other(tmp_path):
    backend = load_backend(save_case(tmp_path, "gpt_oss"), "fallback")
    assert backend.info.can_chunk and not backend.info.can_share_blocks
    engine, prompts = start_engine(backend), [PROMPT, PROMPT[:30:-1]]
    step(engine, [(0, 0, 33, 0), (1, 0, 1, 0)], [admit(0, prompts[0]), admit(1, prompts[1])])
    step(engine, [(0, 33, 36, 0), (1, 1, 20, 0)])
    first = step(engine, [(0, 69, 1, SAMPLE), (1, 21, 18, SAMPLE)])
    second = step(engine, [(0, 70, 1, SAMPLE), (1, 39, 1, SAMPLE)])
    for row, prompt in enumerate(prompts):
        expected = reference_logprobs(load_reference(tmp_path), [*prompt, first.tokens[row]])[-2:].amax(1)
        np.testing.assert_allclose([first.logprobs[row], second.logprobs[row]], expected, atol=2e-4)
    # After a preemption, a row may hold the end of the prompt and some output.
    step(engine, [(2, 0, 50, 0)], [admit(2, [*PROMPT, first.tokens[0]], prompt_length=70)])
    np.testing.assert_allclose(step(engine, [(2, 50, 21, SAMPLE)]).logprobs, second.logprobs[:1], atol=2e-4)


def test_matrices_stay_in_their_stored_type_and_the_plan_counts_them_so(tmp_path, monkeypatch):
    monkeypatch.setattr(widening, "_VALUES_PER_THREAD", 1000)
    fields = FOREIGN["olmoe"].fields | {"tie_word_embeddings": True}
    tensors = load_file(file := save_tiny(tmp_path, "olmoe", dtype=torch.bfloat16, **fields) / "model.safetensors")
    routers = {name: 1.001 * one.float() for name, one in tensors.items() if name.endswith("mlp.gate.weight")}
    save_file({name: one.clone() for name, one in (tensors | routers).items()}, file, {"format": "pt"})
    model = Source.find(tmp_path, trust_remote_code=False).load(
        torch.float32, widening.Storage.of(read_tensors(tmp_path))
    )
    held = {name: getattr(one, "stored", one) for name, one in model.named_parameters()}
    assert all((one.dtype == torch.bfloat16) == (one.dim() > 1 and name not in routers) for name, one in held.items())
    plan = plan_of(tmp_path)
    assert (plan.dtype, plan.weight_dtype) == ("float32", "bfloat16")
    assert plan.shards[0].weight_bytes == sum(one.nbytes for one in held.values())
    assert plan_of(tmp_path, dtype="float32").shards[0].weight_bytes == 4 * sum(map(torch.numel, held.values()))
    assert_matches(tmp_path, *run(load_backend(tmp_path, "fallback", dtype=None)))


def test_matrices_in_their_stored_type_are_split_too(tmp_path, caplog, loading_in_turns):
    caplog.set_level("INFO", "text_gen")
    save_tiny(tmp_path, "arcee", dtype=torch.float16, **LLAMA)
    assert_matches(tmp_path, *run_on_two_ranks(tmp_path, dtype=None)[0])
    assert "Keeping the matrices in float16" in caplog.text and "modules split" in caplog.text


def test_a_wrappers_text_model_is_loaded_without_its_tower(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    save_tiny(tmp_path, "llava", text_config=LLAMA | {"model_type": "arcee"}, vision_config=tower)
    text = sum(math.prod(one.shape) for name, one in read_tensors(tmp_path).items() if "language_model" in name)
    plan = plan_of(tmp_path)
    assert (plan.backend, plan.shards[0].weight_bytes) == ("transformers with paged attention", 4 * text)
    assert_matches(tmp_path, *answer_of(tmp_path))


def test_the_plan_knows_from_shapes_alone_that_attention_cannot_be_paged(tmp_path):
    sizes = {"num_key_value_heads": 6, "first_k_dense_replace": 2, "kv_lora_rank": 24, "v_head_dim": 8}
    plan = plan_of(save_tiny(tmp_path, "deepseek_v2", **LLAMA | sizes), shards=2)
    assert plan.backend == "transformers with its own cache, because its keys and values differ in size"
    assert all(word in str(plan) for word in ("no batching", "no prefix cache", "no splitting", "no --quantize"))


def test_a_survey_needs_only_names_and_shapes(tmp_path):
    tensors = load_file(save_case(tmp_path, "olmoe") / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    source, shapes = (
        Source.find(tmp_path, trust_remote_code=False),
        {n: Tensor("float32", tuple(t.shape)) for n, t in tensors.items()},
    )
    found = survey(source, shapes, 1)
    assert (found.faults, found.why_not_paged, found.context_length) == ([], None, 512)
    assert found.parameters_by_rank == (found.parameters,) == (sum(tensor.numel() for tensor in tensors.values()),)
    del shapes["model.norm.weight"]
    assert survey(source, shapes | {"lm_head.weight": Tensor("float32", (3, 3))}, 1).faults == [
        "`model.norm.weight` is missing",
        "`lm_head.weight` has shape [3, 3], not [211, 72]",
    ]


def test_a_survey_counts_what_each_rank_keeps(tmp_path):
    stored = read_tensors(save_case(tmp_path, "granite"))
    found = survey(Source.find(tmp_path, trust_remote_code=False), stored, 2)
    replicated = 2 * 211 * 72 + 5 * 72
    assert sum(found.parameters_by_rank) == found.parameters + replicated


def test_bin_files_load(tmp_path):
    file = save_case(tmp_path, "granite") / "model.safetensors"
    expected = run(load_backend(tmp_path, "fallback"))
    torch.save(load_file(file), tmp_path / "pytorch_model.bin")
    file.unlink()
    assert run(load_backend(tmp_path, "fallback")) == expected


def test_a_missing_tensor_is_not_made_up(tmp_path):
    tensors = load_file(file := save_case(tmp_path, "granite") / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file)
    with pytest.raises(Failure, match=r"`model\.norm\.weight` is missing"):
        load_backend(tmp_path, "fallback")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"model_type": "llama9"},
            f"`llama9` is unknown.*transformers {transformers.__version__}.*pip install --upgrade",
        ),
        ({"model_type": "llama9", "auto_map": {"AutoConfig": "code.Config"}}, "--trust-remote-code"),
        ({"model_type": "bert"}, "does not generate text"),
        ({"model_type": "vit"}, "does not generate text"),
    ],
)
def test_refusals(tmp_path, fields, message):
    (tmp_path / "config.json").write_text("{}")
    edit_json(tmp_path / "config.json", **fields)
    with pytest.raises(Failure, match=message):
        Source.find(tmp_path, trust_remote_code=False)
