"""`--trust-remote-code` trusts the code that the user could have read, and not whatever is pushed later."""

from pathlib import Path
from typing import Any

from text_gen.checkpoint import files
from text_gen.checkpoint.text import read_json_object
from text_gen.errors import Failure

# Their `auto_map` says which classes are run.
NAMING_CODE = (files.CONFIG, "tokenizer_config.json")


def require_unchanged(model: str, old: Path, new: Path, *, is_borrowed: bool) -> None:
    """Both are snapshots, and `new` has its small files. Borrowed code is named by another model's `auto_map`."""
    if old == new or not (is_borrowed or any(_auto_map(new / name) for name in NAMING_CODE)):
        return
    changed = [f"`auto_map` in {name}" for name in NAMING_CODE if _auto_map(old / name) != _auto_map(new / name)]
    for path in sorted(new.glob("*.py")):
        if not (old / path.name).exists() or (old / path.name).read_bytes() != path.read_bytes():
            changed.append(path.name)
    if changed:
        why = f"commit {new.name} differs from the cached commit {old.name} in {files.some(changed)}"
        remedy = (
            f"Read the code in {new}, and pass --revision {new.name} to run it, or --revision {old.name} to keep the "
            "cached code. For --tokenizer-id, give the commit's folder"
        )
        if is_borrowed:
            remedy = f"Read the code in {new}, and accept it with: hf download {model} --include '*.py'"
        raise Failure(f"The code that comes with {model} has changed", why, remedy)


def _auto_map(path: Path) -> Any:
    return read_json_object(path).get("auto_map") if path.exists() else None
