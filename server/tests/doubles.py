"""Test doubles for the torch runner."""

from dataclasses import replace

from text_gen.backends.torch.attention.sdpa import SdpaAttention
from text_gen.backends.torch.stand_in import StandInDevice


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
