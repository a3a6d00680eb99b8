"""Quantized checkpoints through Triton's kernels and the graphs, against transformers on the same weights widened."""

import pytest
from checkpoints import assert_matches, random_ids
from driving import complete, load_cuda, start_engine
from test_quantized_checkpoints import TOLERANCE
from test_quantized_checkpoints import saved as saved

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize(
    "case",
    [
        "gptq with act-order, a ragged group and the head",
        "gptq with act-order in groups of 48",
        "gptq by layer",
        "awq with the first expert left out",
        "nf4",
        "mixed precision",
        "mxfp4",
    ],
)
def test_a_checkpoint_matches_transformers(saved, caplog, case):
    packed, widened = saved(case)
    assert_matches(widened, *complete(start_engine(load_cuda(packed, graph_sizes=(2,))), random_ids(5), 2), TOLERANCE)
    assert "Using plain torch" not in caplog.text
