"""Runs every part of the check that can run, so that the user learns of all faults at once."""

import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from text_gen import formats
from text_gen.adapters.base_model import BaseModel
from text_gen.adapters.replacements import Replacements
from text_gen.check import adapters, fit, gguf, memory
from text_gen.check.adapters import CheckedAdapters
from text_gen.check.draft import of_draft_model, require_same_tokens, with_draft_model
from text_gen.check.memory import Machine
from text_gen.check.needs import measure
from text_gen.check.plan import Plan, ShardPlan
from text_gen.check.rope import RopeScaling
from text_gen.checkpoint import files
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.find import Found, Progress
from text_gen.checkpoint.generation import GenerationConfig
from text_gen.checkpoint.gguf.folder import Unpacked
from text_gen.checkpoint.tensors import Tensor, gguf_tensors, read_header
from text_gen.checkpoint.tokenizer import clean_tokenizer, clean_tokenizer_config, count_tokens
from text_gen.errors import Failure
from text_gen.options import CheckOptions
from text_gen.units import size
from text_gen.vision.support import NoImages, Tower, find_tower

logger = logging.getLogger(__name__)


class Refusal(Exception):
    def __init__(self, faults: list[Failure]) -> None:
        super().__init__(*faults)
        self.faults = faults


@dataclass(frozen=True)
class Checked:
    plan: Plan
    tokenizer: Path
    tokenizer_config: Path | None
    adapters: CheckedAdapters | None = None
    replacements: Replacements | None = None


def check(
    found: Found,
    options: CheckOptions,
    machine: Machine,
    scratch: Path,
    tokenizer_source: Found | None = None,
    draft: Found | None = None,
    listed: Sequence[adapters.Listed] = (),
    progress: Progress = lambda *_: None,
) -> Checked:
    """Raises `Refusal`. A tokenizer that has to be rewritten goes into `scratch`."""
    faults: list[Failure] = []
    with _noting(faults):
        files.require_config(found.id, found.present)
    if faults:
        raise Refusal(faults)

    stored, download_bytes = _check_weight_files(found, faults)
    draft_faults: list[Failure] = []
    draft_stored = None
    if draft:
        with _noting(draft_faults):
            files.require_config(draft.id, draft.present)
            draft_stored, download_bytes = _check_weight_files(draft, draft_faults, download_bytes)
    # Without a config, nothing more can be said of it.
    draft = draft if draft and files.CONFIG in draft.present else None

    needs, generation = None, GenerationConfig()
    checked_adapters, replacements, tower = None, None, None
    with _noting(faults):
        config = Config.read(found.folder)
        with _noting(faults):
            generation = GenerationConfig.read(config)
        formats.stored_format(config)
        if stored and (replacements := adapters.replacements_of(listed, config, stored, options)):
            config, stored = replacements.config, stored | replacements.tensors
        if rope := RopeScaling.of(options):
            config = rope.apply(config, scratch, trust_remote_code=options.trust_remote_code)
        needs = measure(config, stored, options)
        if draft:
            with _noting(draft_faults):
                needs = with_draft_model(needs, draft, draft_stored, options)
        if needs.is_native and isinstance(tower := find_tower(config, stored, options), Tower):
            needs = replace(needs, tower=tower)
        # An adapter cannot be judged against a model that is itself at fault.
        if (listed or options.lora_directory) and not needs.faults:
            with _noting(faults):
                base = BaseModel(config, stored, options)
                checked_adapters = adapters.check_adapters(listed, found, base, options, faults, progress)
                needs = adapters.with_adapters(needs, checked_adapters, config)
                options = replace(options, max_loras=checked_adapters.slots)
        faults += [*needs.faults, *fit.faults(needs, options, machine)]

    tokenizer, tokens, source = None, 0, tokenizer_source or found
    with _noting(faults):
        tokenizer = clean_tokenizer(source, scratch, trust_remote_code=options.trust_remote_code)
        # At a start that nothing else delays, the router is about to do the same while the weights load.
        if not options.run_directory or faults or download_bytes or tokenizer_source:
            tokens = count_tokens(source, tokenizer)

    if draft and tokenizer:
        with _noting(draft_faults):
            require_same_tokens(draft, tokenizer, scratch)
    faults = gguf.reworded(faults, found) + list(map(of_draft_model, gguf.reworded(draft_faults, draft)))

    tokenizer_config = None
    with _noting(faults):
        tokenizer_config = options.tokenizer_config and clean_tokenizer_config(options.tokenizer_config, scratch)

    if faults or needs is None or tokenizer is None:
        # A damaged config.json stops the model and the tokenizer's conversion alike.
        raise Refusal(list({fault.args: fault for fault in faults}.values()))
    adapter_notes = adapters.notes(checked_adapters, found) if checked_adapters else []
    for note in [*needs.notes, *generation.notes, *adapter_notes, *fit.warnings(needs, options, machine)]:
        logger.warning("%s", note)
    if tokens > needs.vocab_size:
        logger.warning(
            "The tokenizer has %d tokens and the model only %d; is it the right one?", tokens, needs.vocab_size
        )
    planned = memory.footprint(needs, options, machine)
    cache_bytes = [cache.total_bytes(planned.blocks, options.slots) for cache in planned.caches]
    layout = planned.caches[0]
    has_states = layout.groups[-1].kind == "state"
    plan = Plan(
        model=found.id,
        family=needs.family,
        backend=needs.route,
        limits=needs.limits,
        device="cuda" if options.on_gpu else "cpu",
        dtype=planned.dtype,
        quantize=needs.quantization,
        weight_dtype=needs.stored_dtype if needs.narrow_share and not (options.dtype or options.on_gpu) else None,
        shards=[ShardPlan(*sizes) for sizes in zip(planned.weight_bytes, cache_bytes, strict=True)],
        cache_tokens=planned.cache_tokens,
        cache_states=layout.pool_blocks(planned.blocks, options.slots)[-1] if has_states else None,
        context_length=needs.context_length,
        max_total_tokens=planned.longest(options.max_total_tokens or needs.context_length),
        download_bytes=download_bytes,
        tensors_checked=stored is not None and (not draft or draft_stored is not None),
        awaits_values=needs.awaits_values,
        drafts=draft.id if draft else "the checkpoint's MTP head" if needs.uses_mtp else None,
        kv_cache_dtype=options.kv_cache_dtype,
        adapters=checked_adapters.plan(options, planned.adapter_bytes) if checked_adapters else None,
        images=_images(tower, planned.dtype if options.on_gpu else "float32"),
    )
    return Checked(plan, tokenizer, tokenizer_config, checked_adapters, replacements)


def _images(tower: Tower | NoImages | None, dtype: str) -> str | None:
    if isinstance(tower, Tower):
        return f"taken; from the first one on, the vision tower needs about {size(tower.nbytes(dtype))}"
    return f"refused, since {tower.reason}" if tower and not tower.is_text_model else None


@contextmanager
def _noting(faults: list[Failure]) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        faults.append(failure)


def _check_weight_files(
    found: Found, faults: list[Failure], download_bytes: int = 0
) -> tuple[dict[str, Tensor] | None, int]:
    """The tensors if they can be seen, and the bytes to download together with those that are given."""
    stored = None
    with _noting(faults):
        names = found.weight_files()
        model = found.model if isinstance(found, Unpacked) else None
        stored = gguf_tensors(model) if model else _read_headers(found, names, faults)
        if found.download and (missing := found.download.missing_bytes(names)):
            download_bytes += missing
            _check_disk(found.download.snapshot, download_bytes)
    return stored, download_bytes


def _read_headers(found: Found, names: list[str], faults: list[Failure]) -> dict[str, Tensor] | None:
    """None unless all can be read."""

    def read(name: str) -> dict[str, Tensor] | Failure | None:
        try:
            return found.download.read_header(name) if found.download else read_header(found.folder / name)
        except Failure as failure:
            return failure

    with ThreadPoolExecutor(8 if found.download else 1) as pool:
        results = list(pool.map(read, names))
    # A clone without LFS has the same fault in every file.
    alike: dict[tuple[str, str], list[Failure]] = {}
    for result in results:
        if isinstance(result, Failure):
            alike.setdefault((result.why, result.remedy), []).append(result)
    for first, *others in alike.values():
        likewise = f" (and likewise {len(others)} more)" if others else ""
        faults.append(Failure(first.what + likewise, first.why, first.remedy))
    headers = [result for result in results if isinstance(result, dict)]
    return {name: tensor for header in headers for name, tensor in header.items()} if headers == results else None


def _check_disk(folder: Path, download_bytes: int) -> None:
    remedy = "Make room or allow writing there, or choose another cache with --huggingface-hub-cache"
    if not os.access(folder, os.W_OK):
        raise Failure("The weights cannot be downloaded", f"{folder} is read-only", remedy)
    if download_bytes > (free := shutil.disk_usage(folder).free):
        why = f"they take {size(download_bytes)}, and the disk that holds {folder} has {size(free)} free"
        raise Failure("The weights do not fit on the disk", why, remedy)
