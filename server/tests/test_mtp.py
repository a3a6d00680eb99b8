"""A checkpoint's own MTP head. A broken one would only have its drafts rejected, so its logits are checked."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from checkpoints import load_reference, random_ids
from drafting import Request
from families import save_case
from proposing import generate, on_each_rank, start, use_quick_kernels
from safetensors.torch import load_file, save_file
from serving import answer_of, plan_of
from transformers.modeling_layers import MtpLayer, MtpModel

from text_gen import models
from text_gen.backends.cpu.draft import CpuDraftRunner
from text_gen.backends.loading import Loader
from text_gen.backends.torch import native
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import read_tensors
from text_gen.engine.messages import SAMPLE
from text_gen.layers import layout
from text_gen.options import ShardOptions
from text_gen.sampling.types import SamplingParams
from text_gen.shard.backend import load_backend

# The head's block is the model's last one with attention, times this.
FACTOR = -0.9
REQUESTS = [
    Request(random_ids(length, seed), SamplingParams(temperature=1.0, seed=seed), SAMPLE)
    for seed, length in enumerate((70, 3))
]


def save_with_head(folder, case):
    """Returns the head as transformers computes it: from hidden states and the tokens after them, to its output."""
    model = load_reference(save_case(folder, case, **{"mlp_only_layers": []} if case == "qwen3_next" else {}))
    config, tensors = model.config, load_file(folder / "model.safetensors")
    index = max(index for index, layer in enumerate(model.model.layers) if hasattr(layer, "self_attn"))
    if case.startswith("qwen"):
        block, own = "mtp.layers.0", ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"]
    else:
        block = f"model.layers.{config.num_hidden_layers}"
        own = [f"{block}.{name}" for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
        # DeepSeek's files repeat these.
        tensors |= {
            f"{block}.{name}.weight": model.lm_head.weight.clone() for name in ("embed_tokens", "shared_head.head")
        }
    last = f"model.layers.{index}."
    tensors |= {name.replace(last, f"{block}."): FACTOR * one for name, one in tensors.items() if name.startswith(last)}
    width = config.hidden_size
    weights = [*(0.7 + 0.3 * torch.randn(3, width)), 0.15 * torch.randn(width, 2 * width)]
    tensors |= {f"{name}.weight": weight.clone() for name, weight in zip(own, weights, strict=True)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    if case in ("deepseek_v3", "glm4_moe"):
        # It finds the head by the layer numbers of the published models.
        model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{config.num_hidden_layers}\."]
        head = MtpModel.from_pretrained(model).layers[0]
    else:
        layer = model.model.layers[index]
        head = MtpLayer(config, type(layer), type(model.model.norm), index)
        head.mtp_block = copy.deepcopy(layer)
        head.mtp_block.load_state_dict({name: FACTOR * one for name, one in layer.state_dict().items()})
        for part, weight in zip((head.enorm, head.hnorm, head.post_norm, head.eh_proj), weights, strict=True):
            part.weight.data = weight

    def apply(hidden, ids):
        positions, mask = (
            torch.arange(1, len(ids) + 1)[None],
            torch.full((1, 1, len(ids), len(ids)), -torch.inf).triu(1),
        )
        embedded = model.get_input_embeddings()(torch.tensor([ids]))
        return head.eval()(embedded, hidden, model.model.rotary_emb(hidden, positions), mask, positions, None)

    return model, apply


@pytest.fixture
def head_logits(monkeypatch):
    """Every row of logits that a head computes, on either back end."""
    rows = []

    def record(owner, name):
        compute = getattr(owner, name)

        def recording(*arguments):
            logits = compute(*arguments)
            rows.extend(np.array(logits.tolist()))
            return logits

        monkeypatch.setattr(owner, name, recording)

    use_quick_kernels(monkeypatch)
    record(CpuDraftRunner, "_logits")
    record(native._MtpHead, "logits")
    return rows


def starter(kind, folder, *, mtp):
    def start_rank(rank, group):
        model = models.describe(Config.read(folder), rank, mtp=mtp)
        return start(kind, model, Loader(model, layout.arrange(model, read_tensors(folder)).tensors), rank, group)

    return start_rank


@pytest.mark.parametrize(
    ("case", "kind", "ranks"),
    [
        ("glm4_moe", "cpu", 2),
        ("glm4_moe", "torch", 1),
        ("deepseek_v3", "cpu", 1),
        pytest.param("glm4_moe_lite", "torch", 2, marks=pytest.mark.thorough),
        ("qwen3_5_text", "cpu", 1),
        pytest.param("qwen3_5_moe_text", "torch", 1, marks=pytest.mark.thorough),
        pytest.param("qwen3_next", "cpu", 2, marks=pytest.mark.thorough),
    ],
)
@torch.no_grad()
def test_the_head_gives_the_logits_of_transformers_and_changes_no_output(tmp_path, head_logits, case, kind, ranks):
    model, head = save_with_head(tmp_path, case)
    plain = on_each_rank(ranks, starter(kind, tmp_path, mtp=False), lambda step: generate(step, REQUESTS, 0))
    outputs = on_each_rank(ranks, starter(kind, tmp_path, mtp=True), lambda step: generate(step, REQUESTS, 0.5))
    computed = np.array(head_logits)
    for (prompt, _, _), expected, (tokens, logprobs, proposals) in zip(REQUESTS, plain, outputs, strict=True):
        assert tokens == expected.tokens and len(proposals) > 5
        np.testing.assert_allclose(logprobs, expected.logprobs, rtol=0, atol=0 if kind == "cpu" else 1e-4)
        states = model.model(torch.tensor([prompt + tokens])).last_hidden_state
        for known, proposal in proposals.items():
            ids = prompt + tokens[:known]
            hidden = states[:, : len(ids) - 1]
            for token, probability in zip(*proposal, strict=True):
                output = head(hidden, ids[1:])[:, -1:]
                logits = model.lm_head(output)[0, 0]
                assert np.abs(computed - logits.numpy()).max(1).min() < 0.002
                assert abs(np.log(probability) - logits.log_softmax(0)[token]) < 0.002
                ids, hidden = [*ids, token], torch.cat([hidden, output], dim=1)


@torch.no_grad()
def test_a_head_drafts_by_default_and_a_model_starts_without_it(tmp_path, caplog):
    def source(**flags):
        options = replace(ShardOptions(folder=tmp_path, rendezvous_file=tmp_path), **flags)
        found = load_backend(Config.read(tmp_path), options, lambda *_: None).info.draft_source
        assert bool(plan_of(tmp_path, **flags).drafts) == bool(found)
        return found

    save_case(tmp_path, "glm4_moe")
    assert source() is None and not caplog.text
    without, answer = plan_of(tmp_path).shards[0].weight_bytes, answer_of(tmp_path)

    save_with_head(tmp_path, "glm4_moe")
    assert [source(), source(quantize="int8"), source(speculate=0)] == ["MTP_HEAD", "MTP_HEAD", None]
    assert plan_of(tmp_path).shards[0].weight_bytes > plan_of(tmp_path, speculate=0).shards[0].weight_bytes == without
    assert answer_of(tmp_path) == answer

    tensors = {name: one.clone() for name, one in load_file(tmp_path / "model.safetensors").items()}
    del tensors["model.layers.2.hnorm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    assert source() is None and answer_of(tmp_path) == answer
    assert "without the checkpoint's MTP head, since `model.layers.2.hnorm.weight` is missing" in caplog.text
