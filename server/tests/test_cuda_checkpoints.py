"""Quantized checkpoints through Triton's kernels, against transformers on the same weights widened."""

import pytest
from checkpoints import assert_matches, random_ids
from doubles import IS_REAL_GPU, QUICK_ATTENTION
from driving import complete, load_cuda, start_engine
from test_quantized_checkpoints import TOLERANCE
from test_quantized_checkpoints import saved as saved

from text_gen.backends.torch import selection
from text_gen.backends.torch.lookup import look_up
from text_gen.backends.torch.operations.moe import mix_experts
from text_gen.backends.torch.ops import matmul
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.stand_in import StandInDevice

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize(
    "case",
    [
        "gptq with act-order, a ragged group and the head",
        "awq with the first expert left out",
    ],
)
def test_a_checkpoint_matches_transformers(saved, caplog, monkeypatch, case):
    packed, widened = saved(case)
    if not IS_REAL_GPU:
        # The interpreter would take minutes for the self-tests and the other kernels.
        kernels = selection.triton_kernels(StandInDevice().specs)
        some = Kernels({own: kernels[own] for own in (matmul, mix_experts, look_up)})
        monkeypatch.setattr(selection, "choose_kernels", lambda *_: some)
    engine = start_engine(load_cuda(packed, attention=QUICK_ATTENTION, graph_sizes=(2,) * IS_REAL_GPU))
    assert_matches(widened, *complete(engine, random_ids(2), 2), TOLERANCE)
    assert "Using plain torch" not in caplog.text
