"""An adapter that is given as the model: its base model, and its tokenizer."""

from collections.abc import Collection
from pathlib import Path

from text_gen.adapters.config import LoraConfig
from text_gen.adapters.source import AdapterSource
from text_gen.adapters.stored import read_config
from text_gen.checkpoint import files
from text_gen.checkpoint.find import Found, Progress, locate
from text_gen.checkpoint.overlay import overlay
from text_gen.checkpoint.text import read_json_object, read_text
from text_gen.checkpoint.tokenizer_settings import SETTINGS
from text_gen.checkpoint.wanted import Wanted
from text_gen.errors import Failure

_TEMPLATE = "chat_template.jinja"
_TEMPLATES = (_TEMPLATE, "chat_template.json", "additional_chat_templates/tool_use.jinja")
_TOKENIZER = (files.TOKENIZER, *files.OLDER_TOKENIZER, *files.TOKENIZER_SETTINGS)


def with_base_model(
    given: Found, cache: Path | None, progress: Progress | None, wanted: Wanted
) -> tuple[Found, AdapterSource | None]:
    """The model to load, and the adapter to apply to it if `given` has one."""
    if files.ADAPTER_CONFIG not in given.present or given.gguf_files:
        return given, None
    if not files.is_only_adapter(given.present):
        return given, AdapterSource.of(given)
    given = given.completed()
    config = LoraConfig(read_config(given.folder, given.present))
    remedy = f"Name the base model yourself, with --model-id BASE_MODEL --lora-adapters NAME={given.id}"
    if not config.base_model:
        why = f"its {files.ADAPTER_CONFIG} has no `base_model_name_or_path`"
        raise Failure(f"{given.id} is an adapter for an unknown model", why, remedy)
    try:
        base = locate(config.base_model, config.base_revision, cache, progress, wanted=wanted)
    except Failure as failure:
        what = f"Cannot get {config.base_model}, the base model of the adapter {given.id}"
        raise Failure(what, failure.why, f"{failure.remedy}. Or: {remedy}") from None
    if files.ADAPTER_CONFIG in base.present:
        why = f"its base model, {config.base_model}, has an adapter too, and a request can have only one"
        raise Failure(f"Cannot serve the adapter {given.id}", why, "Merge that one with peft, and name the result")
    return base, AdapterSource.of(given)


def with_own_tokenizer(adapter: Path, base: Found, scratch: Path) -> Found | None:
    """The base model's tokenizer files with the adapter's in their place. None if the adapter has none."""
    present = files.list_folder(adapter)
    if not (own := [name for name in _TOKENIZER if name in present]):
        return None
    kept = {files.CONFIG, *(name for name in base.present if name.endswith(".py") and "/" not in name)}
    kept |= set() if files.has_tokenizer(present) else {*_TOKENIZER} - {*_TEMPLATES}
    contents: dict[str, bytes | Path] = {}
    if not chat_template(adapter, present):
        kept |= set(_TEMPLATES)
        if isinstance(template := chat_template(base.folder, base.present), str):
            contents[_TEMPLATE] = template.encode()
    contents = {name: base.folder / name for name in kept if name in base.present} | contents
    contents |= {name: adapter / name for name in own}
    folder = overlay(None, scratch / "adapter-tokenizer", contents)
    return Found(str(adapter), folder, set(contents))


def chat_template(folder: Path, present: Collection[str]) -> object:
    """A text, a list of named ones, or None."""
    if _TEMPLATE in present:
        return read_text(folder / _TEMPLATE)
    holders = (read_json_object(folder / name) for name in ("chat_template.json", SETTINGS) if name in present)
    return next(filter(None, (fields.get("chat_template") for fields in holders)), None)
