"""The options of the launcher's children. It sends them all its flags, and each class takes those that it names."""

from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

from text_gen.errors import Failure

_T = TypeVar("_T")

Attention = Literal["auto", "triton", "flash3", "flash", "varlen", "sdpa"]
KvCacheDtype = Literal["int8", "float16", "bfloat16"]
Rounding = Literal["int8", "int4"]
Bitsandbytes = Literal["bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4"]
# The last five round nothing, and only say what the checkpoint must be.
Quantize = Literal[Rounding, Bitsandbytes, "fp8", "compressed-tensors", "gptq", "awq", "marlin"]
# What each value does to a checkpoint that is not quantized.
ROUNDINGS: dict[Quantize | None, Rounding] = {
    "int8": "int8",
    "int4": "int4",
    "bitsandbytes": "int8",
    "bitsandbytes-nf4": "int4",
    "bitsandbytes-fp4": "int4",
}


@dataclass(frozen=True)
class GpuOptions:
    attention: Attention = "auto"
    memory_fraction: float = 1.0
    """The share of each GPU's memory that its shard may use: above 0, and at most 1."""
    graph_sizes: tuple[int, ...] | None = None
    """The batch sizes to capture as CUDA graphs, in rising order. Empty turns capture off; None covers all slots."""


@dataclass(frozen=True)
class NamedAdapter:
    name: str
    source: str
    """A folder, or a Hub id that may end in `@revision`."""


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How the model is run. The check plans by the same values as the shards load by."""

    shards: int = 1
    on_gpu: bool = False
    dtype: str | None = None
    quantize: Quantize | None = None
    kv_cache_dtype: KvCacheDtype | None = None
    trust_remote_code: bool = False
    gpu: GpuOptions = GpuOptions()
    speculate: int = 8
    draft_model: str | None = None
    hub_cache: Path | None = None
    max_loras: int | None = None
    """How many adapters are in memory at once. The check settles this and the rank, and the shards get its values."""
    max_lora_rank: int | None = None
    max_images: int = 32
    max_image_pixels: int = 64_000_000
    max_image_tokens: int | None = None
    max_input_tokens: int | None = None

    @property
    def int8_cache(self) -> bool:
        return self.kv_cache_dtype == "int8"

    @property
    def wants_mtp(self) -> bool:
        """Whether the checkpoint's own head is to draft, if it has one."""
        return self.speculate > 0 and not self.draft_model

    @property
    def draft_quantize(self) -> Quantize | None:
        """Rounding a draft model changes no output. On a CPU it halves the time, and 4 bits would cost many drafts."""
        return "int8" if self.quantize in ROUNDINGS or not self.on_gpu else None


@dataclass(frozen=True, kw_only=True)
class CheckOptions(ModelOptions):
    model: str
    revision: str | None = None
    lora_adapters: tuple[NamedAdapter, ...] = ()
    lora_directory: Path | None = None
    weights_folder: Path | None = None
    tokenizer_id: str | None = None
    tokenizer_config: Path | None = None
    rope_scaling: str | None = None
    rope_factor: float = 1.0
    max_total_tokens: int | None = None
    cache_tokens: int | None = None
    slots: int = 128
    log_environment: bool = False
    run_directory: Path | None = None
    """None if no start follows the check."""


@dataclass(frozen=True, kw_only=True)
class ShardOptions(ModelOptions):
    folder: Path
    rendezvous_file: Path
    draft_folder: Path | None = None
    rank: int = 0
    capture_failed: bool = False
    """An earlier shard could not capture a CUDA graph, so this one does not try."""
    shared_memory_fd: int | None = None
    socket: Path | None = None
    ip: str | None = None
    """To listen on if there is no `socket`, for the one caller that has the key of `router_certificate`."""
    router_certificate: str = ""
    otlp_endpoint: str | None = None
    otlp_service_name: str = "text-gen"


def from_json(kind: type[_T], value: Any) -> _T:
    """Builds dataclasses, paths and tuples where the annotations of `kind` ask for them."""
    annotation: Any = get_args(kind)[0] if isinstance(kind, UnionType) else kind
    wanted = get_origin(annotation) or annotation
    if isinstance(wanted, type) and is_dataclass(wanted):
        types: dict[str, Any] = {field.name: field.type for field in fields(wanted)}
        value = wanted(**{name: from_json(types[name], value[name]) for name in types if name in value})
    elif wanted is tuple and value is not None:
        value = tuple(from_json(get_args(annotation)[0], item) for item in value)
    elif wanted is Path and value is not None:
        value = Path(value)
    return cast(_T, value)


def no_int8_cache() -> Failure:
    why = "it runs through transformers and keeps transformers' own cache"
    remedy = "Leave --kv-cache-dtype out, or choose a native or a paged model from docs/models.md"
    return Failure("--kv-cache-dtype cannot give this model an 8-bit cache", why, remedy)


def cannot_quantize(quantize: Quantize) -> Failure:
    why = "it runs through transformers, and only native families are quantized"
    remedy = "Leave --quantize out, or choose a native family from docs/models.md"
    return Failure(f"--quantize {quantize} cannot be used with this model", why, remedy)
