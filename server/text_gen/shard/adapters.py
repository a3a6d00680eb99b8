"""From an adapter's files to a slot of this rank's back end."""

import logging
from collections.abc import Callable, Mapping
from threading import Lock

from text_gen.backends.base import Backend
from text_gen.backends.lora import slice_adapter
from text_gen.checkpoint.tensors import Tensor
from text_gen.layers.decoder import Decoder
from text_gen.options import ShardOptions

logger = logging.getLogger(__name__)


class Adapters:
    """Any thread may call it."""

    def __init__(self, backend: Backend, model: Decoder, tensors: Mapping[str, Tensor], options: ShardOptions) -> None:
        # A start with no adapters does not pay for this import.
        from text_gen.adapters.reader import AdapterReader

        self._backend, self._model, self._tensors, self._reader = backend, model, tensors, AdapterReader(options)
        self.slots, self.max_rank = options.max_loras or 0, options.max_lora_rank or 0
        self._writing = {slot: Lock() for slot in range(1, self.slots + 1)}

    def check(self, source: str) -> str:
        """Returns the fingerprint."""
        return self._reader.check(source)

    def load(self, slot: int, source: str, fingerprint: str, is_wanted: Callable[[], bool] = lambda: True) -> None:
        weights = slice_adapter(self._reader.read(source, fingerprint), self._model, self._tensors)
        with self._writing[slot]:
            # If the files were slow, the router may have given up and put another adapter there.
            if is_wanted():
                self._backend.load_adapter(slot, weights)
            else:
                logger.warning("The files of the adapter in %s came too late to be loaded", source)
