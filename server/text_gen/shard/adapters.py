"""From an adapter's files to a slot of this rank's back end."""

from collections.abc import Mapping

from text_gen.backends.base import Backend
from text_gen.backends.lora import slice_adapter
from text_gen.checkpoint.tensors import Tensor
from text_gen.layers.decoder import Decoder
from text_gen.options import ShardOptions


class Adapters:
    """Any thread may call it."""

    def __init__(self, backend: Backend, model: Decoder, tensors: Mapping[str, Tensor], options: ShardOptions) -> None:
        # A start with no adapters does not pay for this import.
        from text_gen.adapters.reader import AdapterReader

        self._backend, self._model, self._tensors, self._reader = backend, model, tensors, AdapterReader(options)
        self.slots, self.max_rank = options.max_loras or 0, options.max_lora_rank or 0

    def check(self, source: str) -> str:
        """Returns the fingerprint."""
        return self._reader.check(source)

    def load(self, slot: int, source: str, fingerprint: str) -> None:
        adapter = self._reader.read(source, fingerprint)
        self._backend.load_adapter(slot, slice_adapter(adapter, self._model, self._tensors))
