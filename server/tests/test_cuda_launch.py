"""The launches that bypass Triton's search for a variant, which the interpreter never takes."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch

from text_gen.backends.torch.kernels.launch import Chained


class Kernel:
    """Like Triton's, it compiles with no lock, and keeps what was compiled last."""

    def __init__(self):
        self.variants, self.compiles, self.direct = {}, 0, []

    def __getitem__(self, grid):
        def launch(x, count, width, **_):
            if (key := (x.dtype, x.data_ptr() % 16 == 0, width)) not in self.variants:
                self.compiles += 1
                time.sleep(0.05)
                self.variants[key] = Compiled(self.direct)
            return self.variants[key]

        return launch


class Compiled:
    function = 1

    def __init__(self, launches):
        self._launches = launches

    def __getitem__(self, grid):
        return lambda *arguments: self._launches.append((grid[:3], *arguments))


def test_threads_that_need_the_same_variant_compile_it_once():
    chained, x = Chained(kernel := Kernel()), torch.zeros(8)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda count: chained((1,), (x, count), (8,)), range(3)))
    assert kernel.compiles == 1


def test_only_a_known_variant_is_launched_directly():
    chained, x = Chained(kernel := Kernel()), torch.zeros(8)
    for values, width in ((x, 8), (x[1:], 8), (x.half(), 8), (x, 4)):
        chained((1,), (values, 1), (width,))
    chained((2,), (x[4:], 7), (8,))
    assert (kernel.compiles, kernel.direct) == (4, [((2, 1, 1), x[4:].data_ptr(), 7, 8)])
