"""What a shard does with an adapter before its back end gets it."""

from pathlib import Path
from threading import Lock

from text_gen.adapters.base_model import BaseModel
from text_gen.adapters.matching import Matched, match
from text_gen.adapters.source import find_adapter
from text_gen.adapters.stored import StoredAdapter, require_memory
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import read_tensors
from text_gen.errors import Failure
from text_gen.layers.lora import Adapter
from text_gen.options import ShardOptions

# A value is in memory as it is stored, in float32, and as the back end holds it.
_LOADING_BYTES_A_VALUE = 12


class AdapterReader:
    """Any thread may call it. A source is a folder, or a Hub id that may end in `@revision`."""

    def __init__(self, options: ShardOptions) -> None:
        self._options = options
        self._base: BaseModel | None = None
        self._describing = Lock()

    def check(self, source: str) -> str:
        """The fingerprint of an adapter that the model can use."""
        stored = StoredAdapter.read(self._folder(source))
        self._match(stored)
        return stored.fingerprint

    def read(self, source: str, fingerprint: str) -> Adapter:
        stored = StoredAdapter.read(self._folder(source))
        if stored.fingerprint != fingerprint:
            why = "its files are not those that were checked, and cached prompts hold the work of the old ones"
            remedy = "Put the old files back, unload the adapter and load it again, or restart the server"
            raise Failure("The adapter has changed", why, remedy)
        return self._match(stored).widened()

    def _folder(self, source: str) -> Path:
        return find_adapter(source, self._options.hub_cache, lambda *_: None).folder

    def _match(self, stored: StoredAdapter) -> Matched:
        with self._describing:
            if self._base is None:
                folder = self._options.folder
                self._base = BaseModel(Config.read(folder), read_tensors(folder), self._options)
        matched = match(stored, self._base, self._options.max_lora_rank)
        require_memory(stored.folder, matched.values * _LOADING_BYTES_A_VALUE)
        return matched
