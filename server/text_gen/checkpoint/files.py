"""Which of a model's files are needed to serve it."""

import json
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from text_gen.errors import Failure

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_OPTIONAL = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


def descriptive_files(model: str, present: Collection[str]) -> list[str]:
    """All that is needed but the weights. Fails if the files `present` do not make a model."""
    contents = f"it holds {_some(sorted(present))}" if present else "it is empty"
    if CONFIG not in present:
        remedy = f"Give a model in transformers' format, with {CONFIG} at its top"
        raise Failure(f"There is no model in {model}", f"it has no {CONFIG}; {contents}", remedy)
    if WEIGHTS not in present and INDEX not in present:
        why = f"it has neither {WEIGHTS} nor {INDEX}; {contents}"
        raise Failure(f"There are no weights to load in {model}", why, "Save the model with save_pretrained")
    if TOKENIZER not in present:
        remedy = "Load the tokenizer with transformers' AutoTokenizer, and save it beside the weights"
        raise Failure(f"There is no tokenizer to load in {model}", f"it has no {TOKENIZER}; {contents}", remedy)
    return [name for name in (CONFIG, TOKENIZER, INDEX, *_OPTIONAL) if name in present]


def weight_files(model: str, present: Collection[str], folder: Path) -> list[str]:
    """The files that hold the tensors. `folder` must have the descriptive files."""
    names = _indexed(folder / INDEX) if INDEX in present else [WEIGHTS]
    if missing := [name for name in names if name not in present]:
        why = f"{INDEX} names {_some(missing)}, which it does not have"
        raise Failure(f"Some weights are missing from {model}", why, "Copy or download the model again")
    return names


def list_folder(folder: Path) -> set[str]:
    """What is in a folder and in those just below it. A link to nothing does not count."""
    paths = (path for top in folder.iterdir() for path in (top, *top.glob("*")) if not top.name.startswith("."))
    return {path.relative_to(folder).as_posix() for path in paths if path.exists()}


def _indexed(index: Path) -> list[str]:
    try:
        # From bytes, json detects a byte order mark and UTF-16 by itself.
        names = json.loads(index.read_bytes())["weight_map"].values()
        return sorted({str(PurePosixPath(name)) for name in names})
    except (OSError, ValueError) as error:
        why = str(error)
    except (AttributeError, KeyError, TypeError):
        why = "it has no weight_map from tensor names to file names"
    raise Failure(f"Cannot read {index}", why, "Copy or download the model again")


def _some(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
