"""How a model that has passed the check will be served."""

from dataclasses import dataclass

from text_gen.checkpoint.files import some
from text_gen.units import size

_NEXT_LINE = f"\n{'':11}"


@dataclass(frozen=True)
class ShardPlan:
    weight_bytes: int
    cache_bytes: int


@dataclass(frozen=True)
class AdapterPlan:
    # The one that came with --model-id.
    default: str | None
    names: list[str]
    # Where more may be loaded from.
    directory: str | None
    slots: int
    max_rank: int | None
    # By shard. On a CPU these count only the adapters that are known.
    nbytes: list[int]

    def __str__(self) -> str:
        lines = [f"{self.default}, for requests that name no other"] if self.default else []
        lines += [some(self.names, 5)] if self.names else []
        lines += [f"any that are loaded from {self.directory}"] if self.directory else []
        limit = f"{self.slots} in memory at once" + (f", of rank up to {self.max_rank}" if self.max_rank else "")
        return _NEXT_LINE.join([*lines, limit])


@dataclass(frozen=True)
class Plan:
    """Its fields are the JSON of `--check`."""

    model: str
    family: str
    backend: str
    # What this back end cannot do that the native one can, in words.
    limits: list[str]
    device: str
    dtype: str
    quantize: str | None
    # The type that most weights stay in, if it is neither `dtype` nor a quantized one.
    weight_dtype: str | None
    shards: list[ShardPlan]
    cache_tokens: int
    # In a model with recurrent layers. No more requests than this can run at once.
    cache_states: int | None
    context_length: int
    max_total_tokens: int
    download_bytes: int
    # False if the tensors can only be seen once they are downloaded.
    tensors_checked: bool
    # What drafts beside the n-gram lookup, in words.
    drafts: str | None = None
    # Some values of a quantized checkpoint say how to read the others, and they are not downloaded yet.
    awaits_values: bool = False
    # None if the cache follows `dtype`.
    kv_cache_dtype: str | None = None
    adapters: AdapterPlan | None = None
    # Whether a model with a vision tower takes images, in words.
    images: str | None = None

    def __str__(self) -> str:
        weights = self.quantize or self.weight_dtype
        states = f", and {self.cache_states} recurrent states, of which each running request takes one"
        if self.cache_states == 1:
            states = ", and 1 recurrent state, which leaves none for the prefix cache"
        bits = f" in {8 if self.kv_cache_dtype == 'int8' else 16} bits" if self.kv_cache_dtype else ""
        rows = {
            "family": f"{self.family}, {self.backend}",
            **({"limits": _NEXT_LINE.join(self.limits)} if self.limits else {}),
            "device": f"{self.device}, {self.dtype}" + (f", with weights in {weights}" if weights else ""),
            **{f"shard {rank}": self._shard(rank) for rank in range(len(self.shards))},
            **({"adapters": str(self.adapters)} if self.adapters else {}),
            **({"images": self.images} if self.images else {}),
            **({"drafts": f"n-grams, and {self.drafts}"} if self.drafts else {}),
            "cache": f"about {self.cache_tokens} tokens{bits}" + (states if self.cache_states else ""),
            "context": f"{self.max_total_tokens} tokens a request; the model has {self.context_length}",
            "disk": f"{size(self.download_bytes)} to download" if self.download_bytes else "nothing to download",
        }
        if not self.tensors_checked:
            if not self.download_bytes:
                rows["disk"] = "unknown"
            rows["tensors"] = "not checked until they are downloaded, since the Hub gives no parts of files"
        elif self.awaits_values:
            rows["tensors"] = "checked again once they are downloaded, since " + (
                "they are quantized" if self.quantize or not self.adapters else "an adapter replaces some"
            )
        return "\n".join([f"Plan for {self.model}:", *(f"  {label:<9}{text}" for label, text in rows.items())])

    def _shard(self, rank: int) -> str:
        shard, adapters = self.shards[rank], self.adapters.nbytes[rank] if self.adapters else 0
        more = f", {size(adapters)} of adapters" if adapters else ""
        return f"{size(shard.weight_bytes)} of weights{more}, up to {size(shard.cache_bytes)} of cache"
