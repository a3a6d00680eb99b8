"""Words the faults of a GGUF in its own terms. Its user has never seen the config that was made from it."""

import re
from collections.abc import Iterator, Mapping

from text_gen.check.unused import unaccounted
from text_gen.checkpoint import files
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.find import Found
from text_gen.checkpoint.gguf.folder import Unpacked
from text_gen.checkpoint.gguf.model import UNKNOWN
from text_gen.checkpoint.tensors import FLOATS, Tensor
from text_gen.errors import Failure

_WHAT = "The tensors do not match the metadata"
_AGAIN = "Download the file again, or give the model that it was converted from"
_TENSOR = re.compile(r"`([^`]+)`")


def tensor_faults(
    config: Config,
    needed: Mapping[str, tuple[int, ...]],
    dtypes: Mapping[str, tuple[str, ...]],
    stored: Mapping[str, Tensor],
) -> Iterator[Failure]:
    """They have the family's names for tensors until they are `reworded`."""
    faults = []
    for name, shape in needed.items():
        if name not in stored:
            faults.append(f"`{name}` is missing")
        elif stored[name].shape != shape:
            faults.append(f"`{name}` gives the shape {list(stored[name].shape)}, where {list(shape)} is needed")
        elif stored[name].dtype not in dtypes.get(name, FLOATS):
            faults.append(f"`{name}` is {stored[name].dtype}, but must be floats")
    unknown = [name for name in stored if name.startswith(UNKNOWN)]
    unused = unknown + unaccounted(
        config, [name for name in stored if name not in needed and not name.startswith(UNKNOWN)]
    )
    for own in filter(None, (faults, [f"`{name}` would not be used" for name in unused])):
        yield Failure(_WHAT, "; ".join(own[:3]) + (f"; and {len(own) - 3} more" if own[3:] else ""), _AGAIN)


def reworded(faults: list[Failure], found: Found | None) -> list[Failure]:
    if not isinstance(found, Unpacked) or not (model := found.model):
        return faults

    def reword(fault: Failure) -> Failure:
        if fault.what == _WHAT:
            why = _TENSOR.sub(lambda match: f"`{model.stored_name(match[1])}`", fault.why)
            return Failure(f"The tensors in {model.header.path} do not match its metadata", why, _AGAIN)
        if str(found.folder) in fault.what and files.TOKENIZER in fault.what:
            return Failure(f"Cannot use the tokenizer in {model.header.path}", fault.why, fault.remedy)
        if str(found.folder) in fault.what:
            return Failure(f"Cannot use {model.header.path}", f"by its metadata, {fault.why}", _AGAIN)
        return fault

    return list(map(reword, faults))
