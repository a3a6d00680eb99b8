"""All that comes before the shards start, reported to the launcher as events."""

import logging
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from text_gen import events
from text_gen.adapters.as_model import with_base_model, with_own_tokenizer
from text_gen.check.adapters import Listed, find_listed
from text_gen.check.draft import of_draft_model
from text_gen.check.memory import Machine
from text_gen.check.needs import NATIVE
from text_gen.check.rope import RopeScaling
from text_gen.check.run import Checked, Refusal, check
from text_gen.checkpoint import files
from text_gen.checkpoint.borrowed_code import borrowed_code, with_code
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.find import Found, locate
from text_gen.checkpoint.gguf.folder import unpacked
from text_gen.checkpoint.overlay import overlay, with_weights_from
from text_gen.checkpoint.text import read_json
from text_gen.checkpoint.wanted import Wanted
from text_gen.errors import Failure
from text_gen.garbage import seldom_collected
from text_gen.options import CheckOptions

logger = logging.getLogger(__name__)


@seldom_collected()
def prepare(options: CheckOptions) -> None:
    if options.log_environment:
        from text_gen.check import environment

        events.emit("log", level="info", message=environment.describe())
    cache, weights_folder, run_directory = options.hub_cache, options.weights_folder, options.run_directory
    wanted = Wanted(weights=weights_folder is None, trust_remote_code=options.trust_remote_code)
    given = locate(options.model, options.revision, cache, events.progress, wanted=wanted)
    found, own_adapter = with_base_model(given, cache, events.progress, wanted)
    is_only_adapter = found is not given
    listed = [Listed(given.id, own_adapter, is_default=True)] if own_adapter else []
    listed += find_listed(options, events.progress)
    tokenizer_source = None
    if options.tokenizer_id:
        only_tokenizer = replace(wanted, weights=False, config=False)
        tokenizer_source = locate(options.tokenizer_id, None, cache, events.progress, wanted=only_tokenizer)
    draft = None
    if options.draft_model and not options.speculate:
        logger.warning("Ignoring --draft-model, since --speculate 0 turns speculation off")
    elif options.draft_model:
        with _for_draft_model():
            draft = locate(options.draft_model, None, cache, events.progress)
    machine = Machine.here(on_gpu=options.on_gpu)

    def run_check(found: Found, scratch: Path) -> Checked:
        try:
            checked = check(found, options, machine, scratch, tokenizer_source, draft, listed, events.progress)
        except Refusal as refusal:
            faults = [{"what": fault.what, "why": fault.why, "remedy": fault.remedy} for fault in refusal.faults]
            events.emit("refused", faults=faults)
            sys.exit(1)
        events.emit("plan", text=str(checked.plan), facts=asdict(checked.plan))
        return checked

    with ExitStack() as stack:
        scratch = run_directory or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="text-gen-")))
        if weights_folder:
            found = with_weights_from(found, weights_folder, scratch)
        unpack = partial(unpacked, may_download=run_directory is not None)
        found = unpack(found, scratch / "gguf")
        if tokenizer_source:
            tokenizer_source = unpack(tokenizer_source, scratch / "gguf-tokenizer", only_tokenizer=True)
        elif own_adapter and is_only_adapter:
            tokenizer_source = with_own_tokenizer(own_adapter.folder, found, scratch)
        if draft:
            with _for_draft_model():
                draft = unpack(draft, scratch / "gguf-draft")
        code = borrowed_code(found.folder) if options.trust_remote_code else {}
        checked = run_check(with_code(found, code, scratch), scratch)
    if run_directory is None:
        return
    whole = found.completed()
    is_other_commit = whole.folder != found.folder
    if draft:
        with _for_draft_model():
            draft, checked_folder = draft.completed(), draft.folder
        is_other_commit |= draft.folder != checked_folder
    if is_other_commit and options.trust_remote_code:
        code = borrowed_code(whole.folder)
    whole = with_code(whole, code, run_directory)
    if is_other_commit or not checked.plan.tensors_checked or checked.plan.awaits_values:
        checked = run_check(whole, run_directory)
    if checked.replacements:
        whole = checked.replacements.laid_over(whole, run_directory)
    changes = {} if checked.plan.backend == NATIVE else _in_strict_json(whole)
    if rope := RopeScaling.of(options):
        changes[files.CONFIG] = rope.config_file(Config.read(whole.folder))
    events.emit(
        "prepared",
        id=given.id,
        sha=own_adapter.sha if own_adapter and is_only_adapter else whole.sha,
        folder=str(overlay(whole.folder, run_directory / "model", changes) if changes else whole.folder),
        draft_folder=draft and str(draft.folder),
        tokenizer=str(checked.tokenizer),
        tokenizer_config=checked.tokenizer_config and str(checked.tokenizer_config),
        **(checked.adapters.for_launcher() if checked.adapters else {}),
    )


@contextmanager
def _for_draft_model() -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise of_draft_model(failure) from None


def _in_strict_json(found: Found) -> dict[str, bytes]:
    """Clean copies of the files that transformers could not read: it takes only strict JSON in UTF-8."""
    configs = (files.CONFIG, "generation_config.json")
    names = [name for name in files.small_files(found.present) if name in configs or name.endswith(".index.json")]
    clean = {name: read_json(found.folder / name)[1].encode() for name in names}
    return {name: content for name, content in clean.items() if (found.folder / name).read_bytes() != content}
