"""What the CPU's default rounding costs real models: far less than transformers in bfloat16 loses.

`make test-rounding` runs it on all the models, and prints their figures.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from checkpoints import load_reference, reference_logprobs
from driving import load_backend
from harness import SMOL
from tokenizers import Tokenizer

from text_gen.backends.base import Batch
from text_gen.checkpoint.find import find

PROSE = Path(__file__).parents[2] / "benchmarks" / "prose.txt"
MODELS = [
    SMOL,
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "EleutherAI/pythia-70m",
    "EleutherAI/pythia-160m",
    "EleutherAI/pythia-410m",
    "openai-community/gpt2",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]


def by_default(folder, ids):
    backend = load_backend(folder, dtype=None)
    block_size, groups = backend.cache_layout.block_size, len(backend.cache_layout.groups)
    backend.allocate([groups * -(-len(ids) // block_size)])
    hidden = backend.forward(Batch.of_prompt(np.array(ids, np.uint32), block_size, groups))
    return torch.from_numpy(backend.logits(hidden)).log_softmax(-1)


@torch.no_grad()
def in_bfloat16(folder, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return model(torch.tensor([ids])).logits[0].float().log_softmax(-1)


def errors(expected, actual, ids):
    """The largest difference in a token's logprob, for the text's tokens and the likeliest, and the mean divergence."""
    tokens = torch.stack([torch.tensor(ids[1:]), expected[:-1].argmax(-1)], 1)
    largest = (expected - actual)[:-1].gather(1, tokens).abs().max()
    # The sum of p log(p / q) - p + q. No term is negative, so float32's rounding does not swamp a small sum.
    shift = actual - expected
    return float(largest), float((expected.exp() * (shift.expm1() - shift)).sum(-1).mean())


@pytest.mark.parametrize(
    ("name", "length"), [(SMOL, 128), *(pytest.param(name, 512, marks=pytest.mark.thorough) for name in MODELS)]
)
def test_the_default_is_within_a_tenth_and_has_a_fifth_of_the_divergence_of_bfloat16(name, length):
    folder = find(name).folder
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(PROSE.read_text()).ids[:length]
    expected = reference_logprobs(load_reference(folder), ids)
    largest, divergence = errors(expected, by_default(folder, ids), ids)
    their_largest, their_divergence = errors(expected, in_bfloat16(folder, ids), ids)
    print(f"{name}: {largest:.2g} and KL {divergence:.2g}; bfloat16 {their_largest:.2g} and KL {their_divergence:.2g}")
    assert largest <= 0.1
    assert divergence <= their_divergence / 5
