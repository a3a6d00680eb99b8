"""Finds and reads every adapter that the flags name, and works out the slots and the memory that they need."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import TypeVar

from text_gen import host, models
from text_gen.adapters.as_model import chat_template
from text_gen.adapters.base_model import BaseModel
from text_gen.adapters.matching import match
from text_gen.adapters.replacements import Replacements, find_replacements
from text_gen.adapters.source import AdapterSource, find_adapter
from text_gen.adapters.stored import StoredAdapter
from text_gen.backends.torch.adapter_layout import SlotLayout
from text_gen.check.needs import Needs
from text_gen.check.plan import AdapterPlan
from text_gen.checkpoint import files
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.find import Found, Progress
from text_gen.checkpoint.tensors import Tensor
from text_gen.errors import Failure
from text_gen.layers.split import Rank
from text_gen.options import CheckOptions

_T = TypeVar("_T")

_DEFAULT_SLOTS = 16
# A GPU's slots have a fixed size, so it needs a limit for the adapters that are loaded later.
_DEFAULT_GPU_RANK = 32
_DOWNLOADS = 8
# Each holds two copies of a file.
_MOST_READERS = 4
_QUICK_BYTES = 1 << 30


@dataclass(frozen=True)
class Listed:
    name: str
    source: AdapterSource | Failure
    # Whether it came with --model-id, and so applies to the requests that name no adapter.
    is_default: bool = False


@dataclass(frozen=True)
class CheckedAdapter:
    name: str
    source: AdapterSource
    is_default: bool
    fingerprint: str
    rank: int
    values: int
    awaits_values: bool
    base_model: str
    has_other_template: bool

    def for_launcher(self) -> dict[str, str]:
        sources = {"source": str(self.source.folder), "portable": self.source.portable}
        return {"name": self.name, "fingerprint": self.fingerprint} | sources


@dataclass(frozen=True)
class CheckedAdapters:
    adapters: list[CheckedAdapter]
    slots: int
    # None if there is no limit.
    max_rank: int | None

    def plan(self, options: CheckOptions, nbytes: list[int]) -> AdapterPlan:
        default = next((one.name for one in self.adapters if one.is_default), None)
        names = [one.name for one in self.adapters if not one.is_default]
        directory = str(options.lora_directory) if options.lora_directory else None
        return AdapterPlan(default, names, directory, self.slots, self.max_rank, nbytes)

    def for_launcher(self) -> dict[str, object]:
        """Its fields of the `prepared` event."""
        return {
            "adapters": [one.for_launcher() for one in self.adapters if not one.is_default],
            "default_adapter": next((one.for_launcher() for one in self.adapters if one.is_default), None),
            "max_loras": self.slots,
            "max_lora_rank": self.max_rank,
        }


def find_listed(options: CheckOptions, progress: Progress) -> list[Listed]:
    """Downloads what the cache lacks."""

    def find(name: str, source: str) -> Listed:
        return Listed(name, _or_failure(lambda: find_adapter(source, options.hub_cache, progress)))

    with ThreadPoolExecutor(_DOWNLOADS) as pool:
        return list(pool.map(lambda one: find(one.name, one.source), options.lora_adapters))


def replacements_of(
    listed: Sequence[Listed], config: Config, stored: Mapping[str, Tensor] | None, options: CheckOptions
) -> Replacements | None:
    """Those of an adapter that has the model to itself. `check_adapters` reports whatever is wrong with it."""
    if stored is None or options.lora_directory or [one.is_default for one in listed] != [True]:
        return None
    source = listed[0].source
    assert isinstance(source, AdapterSource)
    found = _or_failure(
        lambda: find_replacements(StoredAdapter.read(source.folder), BaseModel(config, stored, options), config, stored)
    )
    return None if isinstance(found, Failure) else found


def check_adapters(
    listed: Sequence[Listed],
    found: Found,
    base: BaseModel,
    options: CheckOptions,
    faults: list[Failure],
    progress: Progress,
) -> CheckedAdapters:
    """Adds to `faults` for each adapter that it leaves out."""
    template = _or_failure(lambda: chat_template(found.folder, found.present))

    def check(one: Listed) -> CheckedAdapter:
        if isinstance(one.source, Failure):
            raise one.source
        stored = StoredAdapter.read(folder := one.source.folder)
        matched = match(stored, base, options.max_lora_rank)
        own_template = None if one.is_default else _or_failure(lambda: chat_template(folder, files.list_folder(folder)))
        return CheckedAdapter(
            *(one.name, one.source, one.is_default, stored.fingerprint),
            *(matched.rank, matched.values, matched.awaits_values, stored.config.base_model),
            has_other_template=own_template not in (None, template),
        )

    results, sizes = [], [_stored_bytes(one.source) for one in listed]
    with ThreadPoolExecutor(min(host.available_cpus(), _MOST_READERS)) as pool:
        for result in pool.map(lambda one: _or_failure(lambda: check(one)), listed):
            results.append(result)
            if sum(sizes) > _QUICK_BYTES:
                progress("Checking the adapters", sum(sizes[: len(results)]), sum(sizes))
    faults += _grouped([(one, fault) for one, fault in zip(listed, results, strict=True) if isinstance(fault, Failure)])
    adapters = [result for result in results if isinstance(result, CheckedAdapter)]
    slots = options.max_loras or _DEFAULT_SLOTS
    max_rank = options.max_lora_rank
    if options.on_gpu and not max_rank:
        max_rank = max([_DEFAULT_GPU_RANK if options.lora_directory else 1, *(one.rank for one in adapters)])
    return CheckedAdapters(adapters, slots if options.lora_directory else min(slots, len(listed)), max_rank)


def with_adapters(needs: Needs, checked: CheckedAdapters, config: Config) -> Needs:
    def adapter_bytes(options: CheckOptions, float_bytes: int) -> list[int]:
        ranks = [Rank(index, options.shards) for index in range(options.shards)]
        slots = options.max_loras or checked.slots
        if options.on_gpu:
            layouts = (SlotLayout.of(models.describe(config, rank)) for rank in ranks)
            return [slots * layout.nbytes(checked.max_rank or 1, float_bytes) for layout in layouts]
        # A CPU holds only what the adapters have. Of each term, a rank has one factor whole and its part of the other.
        values = sum(sorted((one.values for one in checked.adapters), reverse=True)[:slots])
        return [values * float_bytes * (len(ranks) + 1) // (2 * len(ranks))] * len(ranks)

    awaits_values = needs.awaits_values or any(one.awaits_values for one in checked.adapters)
    return replace(needs, adapter_bytes=adapter_bytes, awaits_values=awaits_values)


def notes(checked: CheckedAdapters, found: Found) -> list[str]:
    named, result = [one for one in checked.adapters if not one.is_default], []
    if others := [one for one in named if one.base_model and not _may_be(one.base_model, found)]:
        names = files.some([f"{one.name} names {one.base_model}" for one in others], 3)
        result.append(f"Some adapters fit {found.id}, but may have been trained on other weights: {names}")
    if names := files.some([one.name for one in named if one.has_other_template], 3):
        result.append(
            f"All chats use the model's chat template, and not the one that comes with {names}. To use an adapter's "
            "own, give it as --model-id, or as --tokenizer-id"
        )
    return result


def _stored_bytes(source: AdapterSource | Failure) -> int:
    if isinstance(source, AdapterSource):
        for name in files.ADAPTER_WEIGHTS:
            with suppress(OSError):
                return (source.folder / name).stat().st_size
    return 0


def _may_be(base_model: str, found: Found) -> bool:
    """Copies and quantized forms of a model mostly keep its name within theirs."""
    theirs, ours = (PurePosixPath(name).name.lower() for name in (base_model, found.id))
    return theirs in f"{found.id} {found.folder.resolve()}".lower() or ours in theirs


def _grouped(failed: Sequence[tuple[Listed, Failure]]) -> list[Failure]:
    """Hundreds of adapters from one script have the same fault."""
    alike: dict[tuple[str, str], list[tuple[Listed, Failure]]] = {}
    for one, fault in failed:
        alike.setdefault((fault.why, fault.remedy), []).append((one, fault))
    faults = []
    for (first, fault), *others in alike.values():
        likewise = f" (and likewise {files.some([one.name for one, _ in others], 3)})" if others else ""
        flag = "" if first.is_default else f"--lora-adapters {first.name}: "
        faults.append(Failure(flag + fault.what + likewise, fault.why, fault.remedy))
    return faults


def _or_failure(work: Callable[[], _T]) -> _T | Failure:
    try:
        return work()
    except Failure as failure:
        return failure
