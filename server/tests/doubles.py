"""Test doubles for the torch runner."""

from dataclasses import replace

from text_gen.backends.torch.attention.sdpa import SdpaAttention
from text_gen.backends.torch.device import CudaDevice
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.stand_in import StandInDevice

# Under `--gpu`.
IS_REAL_GPU = issubclass(StandInDevice, CudaDevice)


class CountingDevice(StandInDevice):
    def __init__(self):
        super().__init__()
        self.calls = []

    def upload(self, *arguments):
        self.calls.append("upload")
        return super().upload(*arguments)

    def download(self, values):
        self.calls.append("download")
        download = super().download(values)
        return lambda: self.calls.append("wait") or download()

    def capture(self, work):
        replay, output = super().capture(work)
        return lambda: self.calls.append(f"replay {len(output)}") or replay(), output


class CapturableSdpa(SdpaAttention):
    """Far quicker than Triton's interpreter."""

    can_capture = True

    def decode(self, queries, cache, metadata):
        return super().decode(queries, cache, replace(metadata, seq_lens_cpu=metadata.seq_lens.numpy()))


# What a test asks for that is not about attention, and then passes to `spare_the_interpreter`.
QUICK_ATTENTION = "auto" if IS_REAL_GPU else "sdpa"


def spare_the_interpreter(backend):
    """Leaves it its graphs."""
    if not IS_REAL_GPU:
        backend.attention, backend.kernels = CapturableSdpa(), Kernels()
