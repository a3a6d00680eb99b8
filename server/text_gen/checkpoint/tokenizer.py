"""Gives the router a folder with a `tokenizer.json` and its settings, all in strict JSON and UTF-8."""

import json
import logging
from pathlib import Path
from typing import Any

from text_gen.checkpoint import files
from text_gen.checkpoint.find import Found
from text_gen.checkpoint.text import cannot_read, read_json, read_text, refuse_pointer
from text_gen.checkpoint.tokenizer_settings import with_settings
from text_gen.errors import Failure

logger = logging.getLogger(__name__)


def clean_tokenizer(found: Found, scratch: Path, *, trust_remote_code: bool) -> Path:
    """The model's own file if it and its settings are clean, else a copy in `scratch`."""
    files.require_tokenizer(found.id, found.present)
    needs_export = files.TOKENIZER not in found.present
    names = (*files.OLDER_TOKENIZER, files.CONFIG) if needs_export else (files.TOKENIZER,)
    sources = [found.folder / name for name in (*names, *files.TOKENIZER_SETTINGS) if name in found.present]
    contents = {source: _clean(source) for source in sources}
    if not needs_export:
        contents[found.tokenizer] = with_settings(found.tokenizer, contents)
    if not needs_export and all(source.read_bytes() == content for source, content in contents.items()):
        return found.tokenizer
    copy = scratch / "tokenizer"
    try:
        for source, content in contents.items():
            target = copy / source.relative_to(found.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
        if needs_export:
            for source in found.folder.glob("*.py") if trust_remote_code else ():
                (copy / source.name).write_bytes(source.read_bytes())
    except OSError as error:
        raise _cannot_copy(copy, error) from None
    if needs_export:
        _export(found, copy, trust_remote_code=trust_remote_code)
    return copy / files.TOKENIZER


def clean_tokenizer_config(path: Path, scratch: Path) -> Path:
    """A copy of the file that `--tokenizer-config-path` names."""
    try:
        content = read_json(path)[1]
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
        return read_json(source)[1].encode()
    if source.suffix != ".model":
        return read_text(source).encode()
    try:
        content = source.read_bytes()
    except OSError as error:
        raise cannot_read(source, error) from None
    refuse_pointer(source, content)
    return content


def _export(found: Found, folder: Path, *, trust_remote_code: bool) -> None:
    logger.info("Converting the tokenizer with transformers, since %s has no %s", found.id, files.TOKENIZER)
    if "tokenizer_config.json" not in found.present:
        logger.warning("With no tokenizer_config.json, prompts may lack a first token that the model expects (BOS)")
    import transformers

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        # Where files are lacking, transformers makes a tokenizer of the special tokens alone.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ValueError("its vocabulary came out empty")
        tokenizer.backend_tokenizer.save(str(folder / files.TOKENIZER))
        # These may be the defaults of the tokenizer's class, which no file states.
        (folder / "special_tokens_map.json").write_text(json.dumps(tokenizer.special_tokens_map))
    except Exception as error:
        why = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        remedy = f"Pass --tokenizer-id with a folder or Hub id that has a {files.TOKENIZER}"
        raise Failure(f"transformers cannot convert the tokenizer of {found.id}", why, remedy) from error
