"""Every family through chunks, decodes, graphs and drafts. `make test-gpu` runs this on Triton's kernels."""

import pytest
from checkpoints import load_reference
from doubles import IS_REAL_GPU
from driving import describe, load_cuda, load_from_transformers
from families import FAMILIES, FOREIGN, VARIANTS, WRAPPERS, save_case
from test_quantize import rounded

from benchmarks.gpu.models import Traffic, require_accuracy, serve
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.layers.moe import MoE
from text_gen.layers.weights import find_all

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("quick_kernels")]
# The first is longer than the cases' windows, than a chunk and than two blocks.
TRAFFIC = Traffic([90, 33, 1, 7, 2], chunk=70, shrinking=1.5)
DTYPES = ["float32", "bfloat16"]


def serve_natively(folder, dtype, caplog, quantize=None):
    backend = load_cuda(folder, dtype, quantize=quantize, graph_sizes=(2, 16))
    answers = serve(backend, TRAFFIC)
    if IS_REAL_GPU:
        # A warning says that something has fallen back to plain torch.
        assert backend.graph_sizes and [own.message for own in caplog.records if own.name.startswith("text_gen")] == []
    return answers


def routes(folder):
    return any(moe.routing.top_k < moe.count for moe in find_all(MoE, describe(folder)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", [*FAMILIES, *VARIANTS, *WRAPPERS])
def test_a_native_model_matches_transformers(tmp_path, caplog, case, dtype):
    answers = serve_natively(save_case(tmp_path, case), dtype, caplog)
    print(require_accuracy(answers, load_reference(tmp_path), dtype, routes=routes(tmp_path)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("case", ["llama", "gpt2", "mixtral", "gpt_oss", "qwen3_next", "deepseek_v3"])
def test_a_quantized_model_matches_transformers(tmp_path, caplog, case, quantize, dtype):
    # In this model, rounding gives an early token other experts, which moves all later logprobs. So it gets all five.
    options = {"num_experts_per_tok": 5} if (case, dtype) == ("mixtral", "bfloat16") else {}
    folder = save_case(tmp_path / "model", case, **options)
    answers = serve_natively(folder, dtype, caplog, quantize)
    print(require_accuracy(answers, load_reference(rounded(folder, quantize)), dtype, routes=routes(folder)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", FOREIGN)
def test_a_model_that_runs_through_transformers_matches_it(tmp_path, case, dtype):
    backend = load_from_transformers(save_case(tmp_path, case), dtype, StandInDevice())
    # Such a model's own code may wait for the GPU.
    answers = serve(backend, TRAFFIC, may_wait=True)
    print(require_accuracy(answers, load_reference(tmp_path), dtype, routes=case in ("olmoe", "gpt_oss")))
