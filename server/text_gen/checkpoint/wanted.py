"""Which parts of a model a start takes from one source, and whether a cached snapshot has them."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from text_gen.checkpoint import files
from text_gen.checkpoint.gguf import file_names
from text_gen.errors import Failure

_TOKENIZER = (files.TOKENIZER, *files.OLDER_TOKENIZER, *files.TOKENIZER_SETTINGS)
_TEMPLATE_HOLDERS = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


@dataclass(frozen=True)
class Wanted:
    weights: bool = True
    config: bool = True
    tokenizer: bool = True
    trust_remote_code: bool = False
    # What follows the colon in `owner/name:Q4_K_M`.
    gguf_type: str | None = None
    # Only an adapter's own files, and those that show its chat template.
    adapter: bool = False

    def small_files(self, names: Collection[str]) -> list[str]:
        if self.adapter:
            return [*files.adapter_files(names), *(name for name in _TEMPLATE_HOLDERS if name in names)]
        return [name for name in files.small_files(names) if self.config or name not in files.ADAPTER_WEIGHTS]

    def takes_gguf(self, names: Collection[str]) -> bool:
        """Unless a type is named, only if those files have what is wanted in no other form."""
        if self.gguf_type:
            return True
        if files.ADAPTER_CONFIG in names and self.weights:
            return False
        lacks_tokenizer = self.tokenizer and not self.config and not files.has_tokenizer(names)
        is_lacking = not files.has_weights(names) if self.weights else lacks_tokenizer
        return is_lacking and any(name.lower().endswith(files.GGUF) for name in names)

    def gguf_files(self, model: str, names: Collection[str], *, has_default: bool = True) -> tuple[str, ...]:
        """Empty if the model is not to be taken from GGUF files."""
        if not self.takes_gguf(names):
            return ()
        return tuple(file_names.choose(model, names, self.gguf_type, has_default=has_default))

    def runs_code(self, present: Collection[str]) -> bool:
        """A tokenizer's own code is needed only to make a `tokenizer.json`."""
        return self.trust_remote_code and (self.config or not self.tokenizer or files.TOKENIZER not in present)

    def lacking(self, snapshot: Path, listing: Collection[str] | None) -> list[str]:
        """`listing` names all the commit's files. Without it, only those that every model has can be missed."""
        present = list_snapshot(snapshot)
        if self.takes_gguf(listing or present):
            try:
                return [name for name in self.gguf_files("", listing or present) if name not in present]
            except Failure:
                return [f"a GGUF file of type {self.gguf_type}" if self.gguf_type else "a GGUF model"]
        if listing is None:
            is_adapter = self.adapter or (self.config and files.is_only_adapter(present))
            config = files.ADAPTER_CONFIG if is_adapter else files.CONFIG
            lacking = [config] if (is_adapter or self.config) and config not in present else []
            lacking += [files.ADAPTER_WEIGHTS[0]] if is_adapter and not files.adapter_weights(present) else []
            lacking += [] if self.weights or not self.tokenizer or files.has_tokenizer(present) else [files.TOKENIZER]
        else:
            lacking = [name for name in self.small_files(listing) if name not in present and self._needs(name, listing)]
        # By what is present, since the weights in any one format will do.
        try:
            if self.weights and not files.is_only_adapter(listing or present):
                files.weight_files(snapshot.name, present, snapshot)
        except Failure:
            lacking.append("weights")
        return lacking

    def _needs(self, name: str, listing: Collection[str]) -> bool:
        if self.adapter:
            return name not in _TEMPLATE_HOLDERS
        if name.endswith(".py"):
            return self.runs_code(listing)
        return self.tokenizer if name in _TOKENIZER else self.config and not name.endswith(".index.json")


ONLY_ADAPTER = Wanted(weights=False, config=False, tokenizer=False, adapter=True)


def list_snapshot(snapshot: Path) -> set[str]:
    """GGUF files may lie at any depth."""
    deeper = (path for path in snapshot.glob(f"*/*/**/*{files.GGUF}") if path.exists())
    return files.list_folder(snapshot) | {path.relative_to(snapshot).as_posix() for path in deeper}
