"""Gives the router a folder with a `tokenizer.json` and its settings, all in strict JSON and UTF-8."""

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

from text_gen.checkpoint import files, kimi_tokenizer
from text_gen.checkpoint.find import Found
from text_gen.checkpoint.gguf.folder import Unpacked
from text_gen.checkpoint.text import open_file, read_finite_json, read_json, read_json_object, read_text
from text_gen.checkpoint.tokenizer_export import export
from text_gen.checkpoint.tokenizer_settings import SETTINGS, with_settings
from text_gen.errors import Failure

logger = logging.getLogger(__name__)


def clean_tokenizer(found: Found, scratch: Path, *, trust_remote_code: bool) -> Path:
    """The model's own file if it and its settings are clean, else a copy in `scratch`."""
    if isinstance(found, Unpacked):
        if found.tokenizer_fault:
            raise found.tokenizer_fault
        return found.tokenizer
    files.require_tokenizer(found.id, found.present)
    copy = scratch / "tokenizer"
    if files.TOKENIZER not in found.present and files.TIKTOKEN not in found.present:
        logger.info("Converting the tokenizer with transformers, since %s has no %s", found.id, files.TOKENIZER)
        copy_for_transformers(found, copy, trust_remote_code=trust_remote_code)
        export(found.id, copy, trust_remote_code=trust_remote_code)
        return copy / files.TOKENIZER
    contents = _read(found, (files.TOKENIZER, *files.TOKENIZER_SETTINGS))
    if files.TOKENIZER not in contents:
        settings = json.loads(contents.get(SETTINGS, b"{}"))
        contents[files.TOKENIZER] = kimi_tokenizer.convert(found.folder / files.TIKTOKEN, settings)
    config = read_json_object(found.folder / files.CONFIG) if files.CONFIG in found.present else {}
    contents |= with_settings(found.folder, contents, config)
    if all(name in found.present and (found.folder / name).read_bytes() == clean for name, clean in contents.items()):
        return found.tokenizer
    _write(copy, contents)
    return copy / files.TOKENIZER


def copy_for_transformers(found: Found, copy: Path, *, trust_remote_code: bool) -> None:
    """The tokenizer's files with the same meaning, in the only encoding that transformers reads."""
    code = [name for name in files.small_files(found.present) if name.endswith(".py") and trust_remote_code]
    # By a config's type, transformers may pick a class whose rules are not those that a GGUF names.
    config = () if isinstance(found, Unpacked) else (files.CONFIG,)
    names = (files.TOKENIZER, *files.OLDER_TOKENIZER, *files.TOKENIZER_SETTINGS, *config, *code)
    _write(copy, _read(found, names))


def _read(found: Found, names: tuple[str, ...]) -> dict[str, bytes]:
    return {name: _clean(found.folder / name) for name in names if name in found.present}


def _write(copy: Path, contents: Mapping[str, bytes]) -> None:
    # A check that is run again must not find the files of the first.
    shutil.rmtree(copy, ignore_errors=True)
    try:
        for name, content in contents.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(content)
    except OSError as error:
        raise _cannot_copy(copy, error) from None


def clean_tokenizer_config(path: Path, scratch: Path) -> Path:
    """A copy of the file that `--tokenizer-config-path` names."""
    try:
        content = read_finite_json(path)
    except Failure as failure:
        raise Failure(failure.what, failure.why, "Give --tokenizer-config-path a tokenizer_config.json") from None
    copy = scratch / "tokenizer_config.json"
    try:
        copy.write_bytes(content.encode())
    except OSError as error:
        raise _cannot_copy(copy, error) from None
    return copy


def count_tokens(found: Found, tokenizer: Path) -> int:
    """Loads the tokenizer as the router will."""
    from tokenizers import Tokenizer

    try:
        return int(Tokenizer.from_file(str(tokenizer)).get_vocab_size())
    except Exception as error:
        remedy = "Download it again, or pass --tokenizer-id"
        raise Failure(f"{found.tokenizer} is not a tokenizer", str(error), remedy) from None


def _cannot_copy(target: Path, error: OSError) -> Failure:
    remedy = "Make room there, or set TMPDIR to another folder"
    return Failure(f"Cannot copy the tokenizer to {target}", error.strerror or str(error), remedy)


def _clean(source: Path) -> bytes:
    if source.suffix == ".json":
        return (read_finite_json(source) if source.name in files.TOKENIZER_SETTINGS else read_json(source)[1]).encode()
    if source.suffix not in (".model", ".py"):
        return read_text(source).encode()
    with open_file(source) as stream:
        return stream.read()
