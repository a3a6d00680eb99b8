"""Which of the GGUF files in a folder or a repository make up the model that the user means."""

import re
from collections.abc import Collection

from text_gen.checkpoint.files import GGUF, some
from text_gen.errors import Failure

_SPLIT = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
# Towers for images, statistics for quantizing, and heads that only draft.
_NO_MODEL = re.compile(r"mmproj|^(mtp|eagle3|dflash|dspark)[-_.]|(^|[._])imatrix(_[a-z]+)?\.gguf$", re.IGNORECASE)
_TYPE = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d(_[a-z0-9]+)*|B?FP?(16|32)|[MN][XV]FP4(_MOE)?)(?=[-.])", re.IGNORECASE)
# llama.cpp's order. After these it takes the first file.
_DEFAULT_TYPES = ("Q4_K_M", "Q8_0")


def split_set(name: str) -> list[str]:
    """All files of the set that this one belongs to, in order."""
    if not (match := _SPLIT.fullmatch(name)) or not 0 < int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]


def models(names: Collection[str]) -> list[str]:
    """The first file of each model, whether or not that one is there."""
    own = (name for name in names if name.lower().endswith(GGUF) and not _NO_MODEL.search(name.rpartition("/")[2]))
    return sorted({_SPLIT.sub(r"\1-00001-of-\3\4", name) for name in own})


def choose(model: str, names: Collection[str], wanted_type: str | None, *, has_default: bool = True) -> list[str]:
    """The files of one model. `wanted_type` is a part of their name, in any case."""
    found = models(names)
    for tag in [wanted_type] if wanted_type else _DEFAULT_TYPES * has_default:
        if matches := [name for name in found if re.search(rf"(^|[-./_]){re.escape(tag)}([-./]|$)", name, re.I)]:
            # So Q4_K_M does not mean UD-Q4_K_M, if there are both.
            return split_set(min(matches, key=lambda name: _type_of(name).upper() != tag.upper()))
    if found and not wanted_type and (has_default or len(found) == 1):
        return split_set(found[0])
    if not found:
        why = f"it holds {some(sorted(names))}" if names else "it is empty"
        remedy = f"Leave `:{wanted_type}` out, or give" if wanted_type else "Give"
        raise Failure(f"There is no GGUF model in {model}", why, f"{remedy} a place that has the model's own file")
    types = [_type_of(name) for name in found]
    types = types if len(set(types)) == len(types) else found
    what = f"has no GGUF file of type {wanted_type}" if wanted_type else "holds several GGUF models"
    raise Failure(f"{model} {what}", f"it has {some(types, 40)}", f"Name one, as in {model}:{types[0]}")


def _type_of(name: str) -> str:
    types = [match[0] for match in _TYPE.finditer(name.rpartition("/")[2])]
    return types[-1] if types else name
