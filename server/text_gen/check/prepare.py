"""All that comes before the shards start, reported to the launcher as events."""

import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from text_gen import events, host
from text_gen.check.memory import Machine, Settings
from text_gen.check.run import Checked, Refusal, check
from text_gen.checkpoint.find import Found, locate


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
    events.emit("prepared", id=whole.id, sha=whole.sha, folder=str(whole.folder), tokenizer=str(checked.tokenizer))
