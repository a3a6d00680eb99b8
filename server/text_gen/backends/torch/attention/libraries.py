"""The libraries that offer paged attention: which are installed, and what each cannot do."""

import inspect
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from text_gen.backends.torch.attention import Attention
from text_gen.backends.torch.attention.flash import FlashAttention
from text_gen.backends.torch.attention.flash3 import Flash3Attention
from text_gen.backends.torch.attention.varlen import VarlenAttention
from text_gen.backends.torch.device import Specs
from text_gen.backends.torch.self_tests import Unsupported
from text_gen.layers.ops import Heads

# For each `--attention`: its title, and the fields of `Heads` that it cannot serve.
_LIBRARIES = {
    "flash": ("flash-attn", ("sinks",)),
    "flash3": ("FlashAttention 3", ("sinks", "alibi_slopes")),
    "varlen": ("torch's varlen_attn", ("sinks", "alibi_slopes", "softcap")),
}
_FEATURES = {"sinks": "attention sinks", "alibi_slopes": "ALiBi", "softcap": "softcap"}
_FLASH3 = "flash_attn_interface"


def make_adapter(name: str, specs: Specs, dtype: torch.dtype, layers: list[Heads], int8_cache: bool) -> Attention:
    title, lacking = _LIBRARIES[name]
    if int8_cache:
        raise Unsupported(f"{title} cannot read the 8-bit cache of --kv-cache-dtype")
    if dtype == torch.float32:
        raise Unsupported(f"{title} has no float32")
    if size := next((heads.head_dim for heads in layers if heads.head_dim > 256 or heads.head_dim % 8), None):
        raise Unsupported(f"{title} takes no heads of size {size}")
    if field := next((field for field in lacking for heads in layers if getattr(heads, field)), None):
        raise Unsupported(f"{title} has no {_FEATURES[field]}")
    if name == "varlen":
        return VarlenAttention(_paged_varlen_attn())
    if name == "flash" and find_spec("flash_attn"):
        return FlashAttention()
    if name == "flash3" and specs.capability[0] != 9:
        raise Unsupported(f"{title} is for compute capability 9.0")
    # Newer builds keep the module in a package.
    if name == "flash3" and (find_spec(_FLASH3) or find_spec("flash_attn_3")):
        return Flash3Attention(_FLASH3 if find_spec(_FLASH3) else f"flash_attn_3.{_FLASH3}")
    raise Unsupported(f"{title} is not installed")


def installed() -> list[tuple[str, float]]:
    """Changes when a library comes, goes or is replaced. It imports none, since that takes seconds."""
    specs = map(find_spec, ("flash_attn", "flash_attn_3", _FLASH3))
    return [(spec.name, Path(spec.origin).stat().st_mtime if spec.origin else 0) for spec in specs if spec]


def _paged_varlen_attn() -> Callable[..., torch.Tensor]:
    function: Callable[..., torch.Tensor] = import_module("torch.nn.attention.varlen").varlen_attn
    if "block_table" not in inspect.signature(function).parameters:
        raise Unsupported(f"varlen_attn has no paging in torch {torch.__version__}")
    return function
