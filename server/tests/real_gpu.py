"""What `pytest --gpu` does: wherever a test asks for the stand-in, it gets the first real GPU."""

from functools import cache

from benchmarks.gpu.checking import Choice
from text_gen.backends.torch import gpu, stand_in, tuning
from text_gen.backends.torch.device import CudaDevice
from text_gen.layers.split import Rank


@cache
def _stream(where):
    return CudaDevice(where)._stream


class RealDevice(CudaDevice):
    """Like the stand-in it may claim other specs, and has little memory, so several workers can share a GPU."""

    def __init__(self, specs=None, memory=4 << 30):
        super().__init__(gpu.claim(Rank()))
        self.specs, self._memory = specs or self.specs._replace(can_time=False), memory
        # Tests mix the tensors of several devices, which is safe only on one stream.
        self._stream = _stream(self.where)
        self.bind()

    def free_bytes(self, gpu_fraction):
        return int(self._memory * gpu_fraction)


@cache
def install(candidate):
    """Nothing is timed, so that a failure repeats."""
    stand_in.StandInDevice, tuning.fastest = RealDevice, Choice(candidate)
