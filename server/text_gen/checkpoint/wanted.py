"""Which parts of a model a start takes from one source, and whether a cached snapshot has them."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from text_gen.checkpoint import files
from text_gen.errors import Failure

_TOKENIZER = (files.TOKENIZER, *files.OLDER_TOKENIZER, *files.TOKENIZER_SETTINGS)


@dataclass(frozen=True)
class Wanted:
    weights: bool = True
    config: bool = True
    tokenizer: bool = True
    trust_remote_code: bool = False

    def runs_code(self, present: Collection[str]) -> bool:
        """A tokenizer's own code is needed only to make a `tokenizer.json`."""
        return self.trust_remote_code and (self.config or not self.tokenizer or files.TOKENIZER not in present)

    def lacking(self, snapshot: Path, listing: Collection[str] | None) -> list[str]:
        """`listing` names all the commit's files. Without it, only those that every model has can be missed."""
        present = files.list_folder(snapshot)
        if listing is None:
            lacking = [files.CONFIG] if self.config and files.CONFIG not in present else []
            lacking += [] if self.weights or not self.tokenizer or files.has_tokenizer(present) else [files.TOKENIZER]
        else:
            lacking = [
                name for name in files.small_files(listing) if name not in present and self._needs(name, listing)
            ]
        # By what is present, since the weights in any one format will do.
        try:
            if self.weights:
                files.weight_files(snapshot.name, present, snapshot)
        except Failure:
            lacking.append("weights")
        return lacking

    def _needs(self, name: str, listing: Collection[str]) -> bool:
        if name.endswith(".py"):
            return self.runs_code(listing)
        return self.tokenizer if name in _TOKENIZER else self.config and not name.endswith(".index.json")
