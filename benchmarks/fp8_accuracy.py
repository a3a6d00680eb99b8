"""Measures what FP8 weights cost, and what FP8 activations add: `python -m benchmarks.fp8_accuracy [MODEL]`.

The rounding is simulated in transformers, in float32, so it needs no GPU.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional
from transformers import AutoModelForCausalLM

from benchmarks.perplexity import Logprobs, losses, read_passages, row
from text_gen.checkpoint.find import find


def rounded(values: torch.Tensor, rows: int, columns: int | None) -> torch.Tensor:
    """To e4m3 and back, with a scale for each block of that size."""
    matrix = values.flatten(0, -2)
    columns = columns or matrix.shape[1]
    largest = functional.max_pool2d(matrix.abs()[None], (rows, columns), ceil_mode=True)[0].clamp(min=1e-20)
    scales = torch.kron(largest / 448, torch.ones(rows, columns))[: len(matrix), : matrix.shape[1]]
    return ((matrix / scales).to(torch.float8_e4m3fn).float() * scales).view(values.shape)


@torch.no_grad()
def score(
    folder: Path, passages: list[NDArray[np.uint32]], block: tuple[int, int | None] | None, *, rounds_inputs: bool
) -> list[Logprobs]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for layer in model.base_model.modules():
        if block and isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(rounded(layer.weight, *block))
            if rounds_inputs:
                layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], 1, block[1]))
    return [model(torch.tensor([ids[:-1].tolist()])).logits[0].log_softmax(-1).numpy() for ids in passages]


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model = find(name)
    passages = read_passages(Path(__file__).with_name("prose.txt"), model)
    exact = score(model.folder, passages, None, rounds_inputs=False)
    print("| | Perplexity | Change | Mean shift of a logprob | KL divergence |\n|---|--:|--:|--:|--:|")
    print(f"| float32 | {np.exp(losses(exact, passages).mean()):.3f} | | | |", flush=True)
    for label, block in (("By block", (128, 128)), ("By channel", (1, None))):
        for rounds_inputs in (False, True):
            own = score(model.folder, passages, block, rounds_inputs=rounds_inputs)
            print(row(label + ", with FP8 activations" * rounds_inputs, own, exact, passages), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
