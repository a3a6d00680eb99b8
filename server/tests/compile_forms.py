"""Compiles the kernels that read each stored form, and holds them to the demands of `fake_cuda.py`.

A whole model in each form would take hours. This takes the first tile size for few rows and for many, and the
widening for cuBLAS. It prints the name of each form that it has compiled.
"""

import argparse
import sys

import torch
from fake_cuda import GPU, GPUS, LAUNCHED, Compiler
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.gpu.stored import FORMS, form_for
from text_gen.backends.torch.kernels.matmul import matmul
from text_gen.backends.torch.matrices import empty_matrix
from text_gen.backends.torch.weights import LinearWeights

WIDTH = 4096


def launch_all(name, dtype, specs):
    form = form_for(name, WIDTH)
    own = LinearWeights(empty_matrix(form, (WIDTH, WIDTH), dtype, GPU))
    for rows in (1, 128, 1024):
        matmul(specs, torch.empty(rows, WIDTH, dtype=dtype, device=GPU), own, None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtype")
    parser.add_argument("capability", type=int, choices=GPUS)
    parser.add_argument("forms", nargs="+", choices=FORMS)
    arguments, faults = parser.parse_args(), []
    specs, compiler = GPUS[arguments.capability], Compiler(arguments.capability)
    for name in arguments.forms:
        LAUNCHED.clear()
        with compiler.installed:
            launch_all(name, getattr(torch, arguments.dtype), specs)
        firsts = [own for key in LAUNCHED if not (own := compiler.variants[key]).is_optional and "FORM=" in own.name]
        assert firsts, "no kernel has read the weights"
        faults += [f"{specs.name}: {own.name} {fault}" for own in firsts for fault in own.faults(specs)]
        print(name, flush=True)
    return "\n".join(faults) or None


if __name__ == "__main__":
    with FakeTensorMode():
        sys.exit(main())
