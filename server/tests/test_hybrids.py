"""What the families with a scan need beyond test_family_matrix.py."""

import math
from pathlib import Path

import pytest
from checkpoints import assert_matches, random_ids
from driving import complete, in_group, load_cuda, start_engine
from families import fields_of, save_case

from text_gen import models
from text_gen.backends.torch.collectives import SharedMemory
from text_gen.checkpoint.config import Config
from text_gen.errors import Failure
from text_gen.layers.forms import Floats, Integers
from text_gen.layers.quantization import rounded, with_weights
from text_gen.layers.recurrent import GatedAttention, Recurrent
from text_gen.layers.scan import Scan
from text_gen.layers.split import Rank
from text_gen.layers.weights import find_all


def describe(case, rank=Rank(), **changes):  # noqa: B008
    return models.describe(Config(Path("config.json"), fields_of(case) | {"vocab_size": 10} | changes), rank)


@pytest.mark.parametrize("case", ["qwen3_5_text", "qwen3_next", "nemotron_h"])
def test_quantizing_leaves_the_steps_and_the_filters_exact(case):
    model = with_weights(describe(case), rounded(describe(case), "int4"))
    layer = find_all(Recurrent, model)[0]
    gates = [attention.gate for attention in find_all(GatedAttention, model)]
    assert {matrix.form for matrix in (layer.qkv, layer.gate, layer.output, *gates)} == {Integers(4)}
    assert layer.steps.form == layer.convolution.filters.form == Floats()


@pytest.mark.parametrize(("ranks", "spans_ranks"), [(1, False), (2, True), (3, False), (7, True)])
def test_ranks_share_the_state_evenly_and_sum_squares_only_for_a_group_that_they_cut(ranks, spans_ranks):
    layers = [find_all(Recurrent, describe("nemotron_h", Rank(index, ranks)))[0] for index in range(ranks)]
    states = [layer.scan.cache for layer in layers]
    assert sum(state.values for state in states) == states[0].total_values
    assert max(layer.scan.num_heads for layer in layers) == math.ceil(6 / ranks)
    assert {layer.gated_norm.norm.spans_ranks for layer in layers} == {spans_ranks}


@pytest.mark.parametrize("ranks", [2, pytest.param(7, marks=pytest.mark.thorough)])
def test_on_the_torch_back_end_a_group_may_span_ranks_and_a_rank_may_have_no_head(tmp_path, without_triton, ranks):
    def run(rank, group):
        backend = load_cuda(tmp_path, collectives=SharedMemory(rank, group))
        return complete(start_engine(backend, is_driver=rank.index == 0), random_ids(80), 3, chunk=70)

    assert_matches(save_case(tmp_path, "nemotron_h"), *in_group(ranks, run)[0])


@pytest.mark.parametrize("infinity", [math.inf, 1e308, {"__float__": "Infinity"}])
def test_the_published_spellings_of_no_upper_limit(infinity):
    scan = find_all(Scan, describe("nemotron_h", time_step_limit=[0.5, infinity]))[0]
    assert (scan.least_step, scan.most_step) == (0.5, math.inf)


@pytest.mark.parametrize(
    ("case", "field", "value"),
    [
        ("qwen3_5_text", "linear_num_key_heads", 4),
        ("nemotron_h", "n_groups", 4),
        ("nemotron_h", "hybrid_override_pattern", "MX"),
        ("nemotron_h", "layers_block_type", ["mamba", 3]),
        ("nemotron_h", "time_step_limit", [1.0, 0.5]),
        ("nemotron_h", "time_step_limit", [0.0, math.nan]),
        ("granitemoehybrid", "mamba_n_heads", 7),
        ("granitemoehybrid", "mamba_d_head", 5),
    ],
)
def test_sizes_that_do_not_go_together_are_refused_by_name(case, field, value):
    with pytest.raises(Failure, match=f"`{field}` is"):
        describe(case, **{field: value})
