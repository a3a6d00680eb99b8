"""Keeps a model's matrices in the 16-bit type that they are stored in, while it computes in float32.

Widening is exact, so the results are those of a float32 model at half its memory. The model sees float32 tensors, and
needs no change: a product widens a part of the matrix at a time, and a lookup only the rows that it takes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_map_only

from text_gen.checkpoint import tensors

aten = torch.ops.aten
# Widened at once for each thread, so that the product finds them in the core's own cache.
_VALUES_PER_THREAD = 1 << 17
_LOOKUPS = (aten.embedding.default, aten.index_select.default, aten.index.Tensor)


@dataclass(frozen=True)
class Storage:
    """The 16-bit type of most of a checkpoint's matrices."""

    dtype: torch.dtype
    # The sizes of the matrices that are stored in another type, such as routers. transformers renames tensors as it
    # loads them, so a parameter of such a size stays float32.
    other_sizes: frozenset[int]

    @staticmethod
    def of(stored: Mapping[str, tensors.Tensor]) -> "Storage | None":
        matrices = [one for one in stored.values() if len(one.shape) > 1 and one.dtype in tensors.FLOATS]
        values: Counter[str] = Counter()
        for one in matrices:
            values[one.dtype] += math.prod(one.shape)
        if (usual := max(values, key=values.__getitem__, default="float32")) == "float32":
            return None
        return Storage(getattr(torch, usual), frozenset(math.prod(one.shape) for one in matrices if one.dtype != usual))

    @staticmethod
    def declared(config: Any) -> "Storage | None":
        """By the config's word, for a plan that cannot see the tensors."""
        return Storage(config.dtype, frozenset()) if config.dtype in (torch.float16, torch.bfloat16) else None

    @contextmanager
    def narrowing(self, vocab_size: int) -> Iterator[None]:
        """A model that is built meanwhile has its matrices in this type, and transformers loads them as they are."""

        def narrow(module: nn.Module, _: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
            if parameter is None or not parameter.is_meta or parameter.dtype != torch.float32 or parameter.dim() < 2:
                return None
            # A table of positions may be computed, and not stored.
            is_small_table = isinstance(module, nn.Embedding) and len(parameter) < vocab_size
            if is_small_table or parameter.numel() in self.other_sizes:
                return None
            return nn.Parameter(parameter.to(self.dtype), parameter.requires_grad)

        with register_module_parameter_registration_hook(narrow):  # type: ignore[arg-type]
            yield

    def widen(self, model: Any) -> None:
        """Makes the narrow parameters of a loaded model look like float32. Those that are tied stay so."""
        widened: dict[Tensor, nn.Parameter] = {}
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if parameter.dtype == self.dtype:
                    if parameter not in widened:
                        widened[parameter] = nn.Parameter(Widened(parameter.detach()), requires_grad=False)
                    setattr(module, name, widened[parameter])
        # The other ways would widen every expert at each step, where this takes only the chosen ones.
        model.set_experts_implementation("eager")


class Widened(Tensor):
    """A float32 tensor whose values are kept in `stored`."""

    stored: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, stored: Tensor) -> "Widened":
        self: Widened = Tensor._make_wrapper_subclass(
            cls, stored.shape, stored.stride(), stored.storage_offset(), dtype=torch.float32, device=stored.device
        )
        self.stored = stored
        return self

    def __init__(self, stored: Tensor) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if operation in (aten.mm.default, aten.addmm.default) and isinstance(args[-1], Widened) and not kwargs:
            *bias, x = tree_map_only(Widened, _whole, args[:-1])
            product = _multiply(x, args[-1].stored)
            return product.add_(bias[0]) if bias else product
        if operation is aten.bmm.default and isinstance(args[1], Widened):
            return torch.stack([_multiply(*pair) for pair in zip(_whole(first), args[1].stored, strict=True)])
        if isinstance(first, Widened):
            if (operation.is_view and operation is not aten.view.dtype) or operation is aten.clone.default:
                return tree_map_only(Tensor, Widened, operation(first.stored, *args[1:], **kwargs))
            if operation in _LOOKUPS:
                return operation(first.stored, *args[1:], **kwargs).float()
            if operation._schema.is_mutable:
                return _change(
                    first, lambda whole: operation(whole, *tree_map_only(Widened, _whole, args[1:]), **kwargs)
                )
        return operation(*tree_map_only(Widened, _whole, args), **tree_map_only(Widened, _whole, kwargs))


def _whole(tensor: Tensor) -> Tensor:
    return tensor.stored.float() if isinstance(tensor, Widened) else tensor


def _change(tensor: Widened, change: Callable[[Tensor], object]) -> Widened:
    """The result may not fit 16 bits, so the parameter is float32 from then on. RWKV rescales its weights so."""
    if not isinstance(tensor, nn.Parameter):
        raise RuntimeError("the model changes a part of a weight in place, which needs --dtype float32")
    tensor.stored = tensor.stored.float()
    change(tensor.stored)
    return tensor


def _multiply(x: Tensor, matrix: Tensor) -> Tensor:
    """With many rows it takes as many columns at once, since each part reads all the rows again."""
    columns = max(_VALUES_PER_THREAD * torch.get_num_threads() // max(len(matrix), 1), min(len(x), 1024), 16)
    parts = [x @ part.float() for part in torch.split(matrix, columns, dim=1)]
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
