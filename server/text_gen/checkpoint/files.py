"""Which of a model's files are needed to serve it."""

from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from text_gen.checkpoint.config import Config
from text_gen.checkpoint.text import read_json_object
from text_gen.errors import Failure

CONFIG = "config.json"
# Where these tools keep their settings. Their older releases leave them out of the config.
MODELOPT_CONFIG, GPTQ_CONFIG, AWQ_CONFIG = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
TOKENIZER = "tokenizer.json"
# These complete the tokenizer, and the router reads some from beside it.
TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
# What a tokenizer.json can be made from, and what may come with that.
TIKTOKEN = "tiktoken.model"
_VOCABULARIES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt", TIKTOKEN)
OLDER_TOKENIZER = (*_VOCABULARIES, "merges.txt")
# How images are prepared for a vision tower.
PROCESSOR = ("preprocessor_config.json", "processor_config.json")
# In transformers' order of preference.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
GGUF = ".gguf"
# In the config that is made from a GGUF, it lists the files.
GGUF_FILES = "gguf_files"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_INDEX = ".safetensors.index.json"


def small_files(present: Collection[str]) -> list[str]:
    """All that may be needed but the model's weights. The check reads an adapter whole, so its own are here."""
    tokenizer = (TOKENIZER,) if TOKENIZER in present else OLDER_TOKENIZER
    index = [name for name in _WEIGHTS if name in present][:1]
    code = sorted(name for name in present if name.endswith(".py") and "/" not in name)
    configs = (CONFIG, MODELOPT_CONFIG, GPTQ_CONFIG, AWQ_CONFIG, *PROCESSOR)
    wanted = [*configs, "generation_config.json", *adapter_files(present), *tokenizer, *TOKENIZER_SETTINGS, *code]
    # The config may name any index, and is not yet there to say which.
    indexes = {name for name in present if name.endswith(_INDEX)} | {name for name in index if name.endswith(".json")}
    return [name for name in wanted if name in present] + sorted(indexes)


def require_config(model: str, present: Collection[str]) -> None:
    if is_only_adapter(present):
        why, remedy = "it only holds changes to another model", "Give that model here, or merge the two with peft"
        raise Failure(f"{model} is a PEFT adapter, not a whole model", why, remedy)
    if CONFIG not in present:
        inside = sorted(name.rpartition("/")[0] for name in present if name.endswith(f"/{CONFIG}"))
        remedy = f"Give a model in transformers' format, with {CONFIG} at its top"
        remedy += f", such as its folder {inside[0]}" if inside else ""
        raise Failure(f"There is no model in {model}", f"it has no {CONFIG}; {contents(present)}", remedy)


def is_only_adapter(present: Collection[str]) -> bool:
    """Some trainers save the model's config with an adapter, so it is the weights that tell."""
    return ADAPTER_CONFIG in present and not has_weights(present)


def adapter_weights(present: Collection[str]) -> str | None:
    return next((name for name in ADAPTER_WEIGHTS if name in present), None)


def adapter_files(present: Collection[str]) -> list[str]:
    names = (ADAPTER_CONFIG, adapter_weights(present)) if ADAPTER_CONFIG in present else ()
    return [name for name in names if name]


def has_weights(present: Collection[str]) -> bool:
    return any(name in present for name in _WEIGHTS)


def has_tokenizer(present: Collection[str]) -> bool:
    return any(name in present for name in (TOKENIZER, *_VOCABULARIES))


def require_tokenizer(model: str, present: Collection[str]) -> None:
    if not has_tokenizer(present):
        why = f"it has no {TOKENIZER}, tokenizer.model or vocab.json; {contents(present)}"
        remedy = "Pass --tokenizer-id with a folder or Hub id that has it, such as the model it was trained from"
        raise Failure(f"There is no tokenizer in {model}", why, remedy)


def weight_files(model: str, present: Collection[str], folder: Path) -> list[str]:
    """The files that hold the tensors, in one format. `folder` must have the small files."""
    config = Config.read(folder) if (folder / CONFIG).exists() else Config(folder / CONFIG, {})
    if isinstance(names := config.fields.get(GGUF_FILES), list) and not has_weights(present):
        return require_whole_set(model, present, list(map(str, names)))
    first = _named_in_config(model, present, config) or next((name for name in _WEIGHTS if name in present), None)
    if first is None:
        why = f"it has neither model.safetensors nor pytorch_model.bin, nor an index of either; {contents(present)}"
        raise Failure(f"There are no weights to load in {model}", why, "Save the model with save_pretrained")
    names = _indexed(folder / first) if first.endswith(".json") else [first]
    if missing := [name for name in names if name not in present]:
        why = f"{first} names {some(missing)}, which it does not have"
        raise Failure(f"Some weights are missing from {model}", why, "Copy or download the model again")
    return names


def require_whole_set(model: str, present: Collection[str], names: list[str]) -> list[str]:
    """`names` are those of a GGUF's files."""
    if missing := [name for name in names if name not in present]:
        why = f"it is split into {len(names)} files, and lacks {some(missing)}" if names[1:] else f"it lacks {names[0]}"
        raise Failure(f"Some weights are missing from {model}", why, "Put all of them in one folder, under those names")
    return names


def list_folder(folder: Path) -> set[str]:
    """What is in a folder and in those just below it. A link to nothing does not count."""
    paths = (path for top in folder.iterdir() for path in (top, *top.glob("*")) if not top.name.startswith("."))
    return {path.relative_to(folder).as_posix() for path in paths if path.exists()}


def some(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _named_in_config(model: str, present: Collection[str], config: Config) -> str | None:
    if not config.has("transformers_weights"):
        return None
    path = PurePosixPath(config.text("transformers_weights"))
    if path.is_absolute() or ".." in path.parts or not path.name.endswith((".safetensors", _INDEX)):
        raise config.invalid("transformers_weights", f"a file of the model that ends in .safetensors or {_INDEX}")
    if str(path) not in present:
        why = f"`transformers_weights` in {CONFIG} names {path}, which it does not have"
        raise Failure(f"Some weights are missing from {model}", why, "Correct that field, or copy the model again")
    return str(path)


def _indexed(index: Path) -> list[str]:
    names = read_json_object(index).get("weight_map")
    if not isinstance(names, dict) or not names or not all(isinstance(name, str) for name in names.values()):
        why = "it has no weight_map from tensor names to file names"
        raise Failure(f"Cannot read {index}", why, "Copy or download the model again")
    return sorted({str(PurePosixPath(name)) for name in set(names.values())})


def contents(present: Collection[str]) -> str:
    return f"it holds {some(sorted(present))}" if present else "it is empty"
