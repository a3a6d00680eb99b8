"""What `--draft-model` asks of a model, and what it adds to the memory plan."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from text_gen import formats, models
from text_gen.backends.draft import without_window
from text_gen.check import gguf
from text_gen.check.needs import Needs, Share, measure
from text_gen.checkpoint import files
from text_gen.checkpoint.config import Config, NotNative
from text_gen.checkpoint.find import Found
from text_gen.checkpoint.tensors import Tensor
from text_gen.checkpoint.tokenizer import clean_tokenizer
from text_gen.errors import Failure
from text_gen.layers.cache import StateSpec
from text_gen.layers.split import Rank
from text_gen.options import CheckOptions, Quantize

_CHOOSE_ANOTHER = "Choose a small model of a native family from docs/models.md, or leave --draft-model out"


def of_draft_model(failure: Failure) -> Failure:
    """Most messages would read the same for the model itself."""
    return Failure(f"--draft-model: {failure.what}", failure.why, failure.remedy)


def with_draft_model(needs: Needs, draft: Found, stored: Mapping[str, Tensor] | None, options: CheckOptions) -> Needs:
    """The model's `needs` together with those of the draft model."""
    if not needs.is_native:
        why = "the model runs through transformers, and only native families share their cache with a draft model"
        raise Failure("This model takes none", why, "Leave --draft-model out")
    config = Config.read(draft.folder)
    try:
        specs = models.describe(config, Rank()).cache_specs()
    except NotNative as reason:
        raise Failure(f"{draft.id} is not of a native family", reason.why, _CHOOSE_ANOTHER) from None
    if any(isinstance(spec, StateSpec) for spec in specs):
        why = "drafts are rejected after it has gone past them, and only keys and values can be taken back then"
        raise Failure(f"{draft.id} has recurrent state", why, "Choose a model that has only attention layers")
    own = measure(config, stored, replace(options, quantize=None, trust_remote_code=False))
    if not own.is_native:
        raise Failure(f"{draft.id} cannot run natively", "only transformers reads its tensors", _CHOOSE_ANOTHER)
    is_quantized = bool(formats.stored_format(config))

    def shares(ranks: int, quantize: Quantize | None) -> list[Share]:
        rounding = None if is_quantized else replace(options, quantize=quantize).draft_quantize
        return list(map(_add, needs.shares(ranks, quantize), own.shares(ranks, rounding)))

    faults = [*needs.faults, *map(of_draft_model, gguf.reworded(own.faults, draft))]
    return replace(needs, shares=shares, faults=faults, awaits_values=needs.awaits_values or own.awaits_values)


def _add(model: Share, draft: Share) -> Share:
    return replace(
        model,
        parameters=model.parameters + draft.parameters,
        cache=[*model.cache, *map(without_window, dict.fromkeys(draft.cache))],
        quantized_bytes=model.quantized_bytes + draft.quantized_bytes,
        widened_parameters=model.widened_parameters + draft.widened_parameters,
        exact_parameters=model.exact_parameters + draft.exact_parameters,
    )


def require_same_tokens(draft: Found, tokenizer: Path, scratch: Path) -> None:
    """Added tokens may differ, as between a base model and its tunes. That only costs the drafts of those."""
    if not files.has_tokenizer(draft.present):
        why = "without one, it cannot be checked that its token ids are the model's"
        raise Failure(f"{draft.id} has no tokenizer", why, f"Save the {files.TOKENIZER} that it was trained with in it")
    ours, our_added = _read_tokens(tokenizer)
    theirs, their_added = _read_tokens(clean_tokenizer(draft, scratch / "draft", trust_remote_code=False))
    ordinary = sorted(ours.keys() - our_added - their_added)
    if differing := [index for index in ordinary if theirs.get(index) != ours[index]]:
        first = differing[0]
        why = f"{len(differing)} of {len(ordinary)} ids differ: {first} is {ours[first]!r} for the model, and "
        why += f"{theirs[first]!r} for {draft.id}" if first in theirs else f"{draft.id} has no such id"
        remedy = "Choose a model with the same tokenizer, such as a smaller one of the same series"
        raise Failure(f"{draft.id} has other tokens than the model", why, remedy)


def _read_tokens(path: Path) -> tuple[dict[int, str], set[int]]:
    """The tokens by id, and the ids of the added ones."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:
        raise Failure(f"{path} is not a tokenizer", str(error), "Download it again") from None
    return {index: token for token, index in tokenizer.get_vocab().items()}, set(tokenizer.get_added_tokens_decoder())
