"""Code that a model's `auto_map` takes from another repository, as in `owner/name--module.Class`.

transformers would fetch its newest commit each time a shard starts. So it is fetched once, and put beside the model.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from text_gen.checkpoint.find import Found, locate
from text_gen.checkpoint.overlay import overlay
from text_gen.checkpoint.remote_code import NAMING_CODE
from text_gen.checkpoint.text import read_json_object
from text_gen.checkpoint.wanted import Wanted
from text_gen.errors import Failure

_REPOSITORY = re.compile(r'(?<=")([^"]+?)--')
_OWN_CLASS = re.compile(r'"\w+\.\w+"')
_CODE = Wanted(weights=False, config=False, tokenizer=False, trust_remote_code=True)


def borrowed_code(folder: Path) -> dict[str, bytes | Path]:
    """The changes to the model's folder that make that code its own."""
    changes: dict[str, bytes | Path] = {}
    repositories, code = set(), {}
    for path in filter(Path.exists, (folder / name for name in NAMING_CODE)):
        fields = read_json_object(path)
        classes = json.dumps(fields.get("auto_map"))
        if _OWN_CLASS.search(classes):
            code = {file.name: file for file in folder.glob("*.py")}
        if named := _REPOSITORY.findall(classes):
            repositories.update(named)
            changes[path.name] = json.dumps(fields | {"auto_map": json.loads(_REPOSITORY.sub("", classes))}).encode()
    for repository in sorted(repositories):
        # In the default cache, which is where transformers keeps such code.
        for file in locate(repository, wanted=_CODE).folder.glob("*.py"):
            if (other := code.setdefault(file.name, file)).read_bytes() != file.read_bytes():
                why = f"`auto_map` takes code from both {other.parent} and {repository}, whose {file.name} differ"
                remedy = "Copy the code into the model's folder, and name only that in `auto_map`"
                raise Failure(f"Cannot gather the code of {folder}", why, remedy)
    return changes | code if repositories else {}


def with_code(found: Found, changes: Mapping[str, bytes | Path], scratch: Path) -> Found:
    if not changes:
        return found
    return replace(found, folder=overlay(found.folder, scratch / "code", changes), present={*found.present, *changes})
