"""All that comes before the shards start, reported to the launcher as events."""

import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from text_gen import events, host
from text_gen.check.memory import Machine, Settings
from text_gen.check.needs import NATIVE
from text_gen.check.run import Checked, Refusal, check
from text_gen.checkpoint import files
from text_gen.checkpoint.find import Found, locate
from text_gen.checkpoint.text import read_json


def prepare(
    model: str,
    revision: str | None,
    cache: Path | None,
    settings: Settings,
    *,
    tokenizer_id: str | None,
    trust_remote_code: bool,
    run_directory: Path | None,
) -> None:
    """Without a `run_directory` it stops after the check."""
    found = locate(model, revision, cache, events.progress)
    tokenizer_source = locate(tokenizer_id, None, cache, events.progress, tokenizer_only=True) if tokenizer_id else None
    machine = Machine(host.available_memory(), host.gpus() if settings.on_gpu else None)

    def run_check(found: Found) -> Checked:
        with ExitStack() as stack:
            scratch = run_directory or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="text-gen-")))
            try:
                checked = check(
                    found,
                    settings,
                    machine,
                    scratch,
                    tokenizer_source=tokenizer_source,
                    trust_remote_code=trust_remote_code,
                    starting=run_directory is not None,
                )
            except Refusal as refusal:
                faults = [{"what": fault.what, "why": fault.why, "remedy": fault.remedy} for fault in refusal.faults]
                events.emit("refused", faults=faults)
                sys.exit(1)
        events.emit("plan", text=str(checked.plan), facts=asdict(checked.plan))
        return checked

    checked = run_check(found)
    if run_directory is None:
        return
    whole = found.completed()
    if whole.folder != found.folder or not checked.plan.tensors_checked:
        checked = run_check(whole)
    folder = whole.folder if checked.plan.backend == NATIVE else _for_transformers(whole, run_directory)
    events.emit("prepared", id=whole.id, sha=whole.sha, folder=str(folder), tokenizer=str(checked.tokenizer))


def _for_transformers(found: Found, scratch: Path) -> Path:
    """transformers reads only strict JSON in UTF-8. For any other it gets a folder of links and clean copies."""
    configs = (files.CONFIG, "generation_config.json")
    names = [name for name in files.small_files(found.present) if name in configs or name.endswith(".index.json")]
    clean = {name: read_json(found.folder / name)[1].encode() for name in names}
    if all((found.folder / name).read_bytes() == content for name, content in clean.items()):
        return found.folder
    (copy := scratch / "model").mkdir()
    for path in found.folder.iterdir():
        if path.name in clean:
            (copy / path.name).write_bytes(clean[path.name])
        else:
            (copy / path.name).symlink_to(path)
    return copy
