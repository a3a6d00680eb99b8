"""Lays a GGUF out as a model's folder: a config, a tokenizer and a chat template, and links to the files.

The rest of the server then treats it as any other model. Only the reading of tensors knows the format.
"""

import json
import logging
from dataclasses import dataclass
from pathlib import Path

from text_gen.checkpoint import files
from text_gen.checkpoint.find import Found
from text_gen.checkpoint.gguf.container import File, Header, LocalFile, read_set
from text_gen.checkpoint.gguf.metadata import Metadata
from text_gen.checkpoint.gguf.model import GgufModel
from text_gen.checkpoint.gguf.tokenizer import tokenizer_files
from text_gen.checkpoint.gguf.vocabulary import Vocabulary
from text_gen.checkpoint.overlay import overlay
from text_gen.errors import Failure

logger = logging.getLogger(__name__)

# What `general.sampling` has, by the names of a generation config.
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"penalty_repeat": "repetition_penalty"}


@dataclass(frozen=True, kw_only=True)
class Unpacked(Found):
    source: Found
    # None if only the tokenizer is wanted.
    model: GgufModel | None
    # It counts only if this tokenizer is used.
    tokenizer_fault: Failure | None

    def weight_files(self) -> list[str]:
        return self.source.weight_files()

    def completed(self) -> Found:
        whole = self.source.completed()
        if whole.folder == self.source.folder:
            return self
        return unpacked(whole, self.folder.with_name(f"{self.folder.name}-cached"))


def unpacked(found: Found, target: Path, *, may_download: bool = True, only_tokenizer: bool = False) -> Found:
    """Any other model is returned as it is. Of a file on the Hub, only the header is fetched, if the Hub allows."""
    if not found.gguf_files or isinstance(found, Unpacked):
        return found
    if (header := _read_header(found)) is None:
        if not may_download:
            why = "a GGUF file holds the model's config, and the Hub gives no parts of files"
            remedy = f"Fetch it first with: text-gen-server download-weights {found.id}"
            raise Failure(f"Cannot check {found.id} before it is downloaded", why, remedy)
        return unpacked(found.completed(), target, only_tokenizer=only_tokenizer)
    model = None if only_tokenizer else GgufModel.of(header)
    vocabulary, fault = Vocabulary(header), None
    contents: dict[str, bytes | Path] = {}
    try:
        contents |= tokenizer_files(vocabulary)
    except Failure as failure:
        fault = failure
    if model:
        # Resolved, so that a link that is later moved to another model changes nothing.
        links = {_link_name(name): (found.folder / name).resolve() for name in found.gguf_files}
        contents |= links | {files.CONFIG: json.dumps(model.config | {files.GGUF_FILES: list(links)}).encode()}
        contents["generation_config.json"] = json.dumps(_generation_config(vocabulary)).encode()
    folder = overlay(None, target, contents)
    return Unpacked(
        found.id, folder, set(contents), found.sha, found.download, source=found, model=model, tokenizer_fault=fault
    )


def _read_header(found: Found) -> Header | None:
    """None if that takes downloading the whole files."""
    names = found.weight_files()
    if not found.download:
        return read_set([LocalFile(found.folder / name) for name in names])
    from text_gen.checkpoint.ranges import NoRanges

    try:
        opened: list[File] = [found.download.open_gguf(name) for name in names]
        return read_set(opened)
    except NoRanges:
        return None


def _link_name(name: str) -> str:
    """A file may have any name, as those in Ollama's store do."""
    return name.rpartition("/")[2].removesuffix(files.GGUF) + files.GGUF


def _generation_config(vocabulary: Vocabulary) -> dict[str, object]:
    sampling = Metadata(vocabulary.header, "general.sampling.")
    config: dict[str, object] = {"eos_token_id": vocabulary.end_ids}
    for key, name in _SAMPLING.items():
        if isinstance(value := sampling.get(key), int | float):
            config[name] = value
    if vocabulary.has("suppress_tokens"):
        config["suppress_tokens"] = vocabulary.array("suppress_tokens").tolist()
    if others := sampling.unread():
        names = files.some([f"`general.sampling.{key}`" for key in others])
        logger.warning("These settings of %s are not applied: %s", vocabulary.header.path.name, names)
    return config
