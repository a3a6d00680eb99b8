"""Between protobuf messages and the engine's own."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from text_gen import _native
from text_gen.backends.base import ModelInfo
from text_gen.checkpoint.config import LARGEST_COUNT
from text_gen.checkpoint.generation import SamplingDefaults
from text_gen.engine.messages import Admit, ImageSpan, Limits, Lookahead, Step, StepResult
from text_gen.layers.cache import CacheLayout
from text_gen.proto import shard_pb2
from text_gen.sampling.types import Ids, SamplingParams, TopTokens
from text_gen.shard.images import Images
from text_gen.vision.support import NoImages


def read_limits(start: shard_pb2.StartRequest) -> Limits:
    longest, cache_tokens = start.max_total_tokens or None, start.cache_tokens or None
    return Limits(start.slots, start.tokenizer_size, longest, cache_tokens, start.max_step_tokens)


def write_started(
    info: ModelInfo, end_ids: Sequence[int], defaults: SamplingDefaults, cache: CacheLayout, pool_blocks: Sequence[int]
) -> shard_pb2.StartResponse:
    info = replace(info, context_length=min(info.context_length, LARGEST_COUNT))
    sampling = asdict(defaults) | {"bad_words": [{"ids": word} for word in defaults.bad_words]}
    groups = [shard_pb2.CacheGroup(kind=kind.upper(), window=window, pool=pool) for kind, window, pool in cache.groups]
    return shard_pb2.StartResponse(
        version=_native.VERSION,
        eos_token_ids=end_ids,
        sampling_defaults=sampling,
        block_size=cache.block_size,
        cache_groups=groups,
        pool_blocks=pool_blocks,
        **asdict(info),
    )


def write_abilities(adapter_slots: int, images: Images | NoImages) -> shard_pb2.StartResponse:
    """The part of the response that concerns adapters and images."""
    if isinstance(images, NoImages):
        return shard_pb2.StartResponse(
            adapter_slots=adapter_slots,
            no_images_reason=images.reason,
            has_unused_vision_tower=not images.is_text_model,
        )
    support = shard_pb2.ImageSupport(
        **images.markers._asdict(),
        token_id=images.inputs.token_id,
        row_width=images.inputs.row_width,
        is_bidirectional=images.is_bidirectional,
    )
    return shard_pb2.StartResponse(adapter_slots=adapter_slots, images=support)


def read_step(step: shard_pb2.Step) -> Step:
    return Step(
        admissions=[_read_admit(admit) for admit in step.admissions],
        block_edits=_column(step.block_edits).reshape(-1, 4),
        slots=_column(step.slots),
        starts=_column(step.starts),
        counts=_column(step.counts),
        flags=step.flags,
        draft_counts=_column(step.draft_counts),
        drafts=_column(step.drafts),
        restores=_column(step.restores).reshape(-1, 3),
        snapshots=_column(step.snapshots).reshape(-1, 3),
        lookaheads=[
            Lookahead(own.row, own.count, own.chance_at_zero, own.chance_at_one, own.min_chance)
            for own in step.lookaheads
        ],
        image_embeddings=np.frombuffer(rows, np.float32) if (rows := step.image_embeddings) else None,
    )


def write_result(step_id: int, result: StepResult, nanoseconds: int) -> shard_pb2.StepResult:
    message = shard_pb2.StepResult(
        step_id=step_id,
        tokens=np.array(result.tokens, "<u4").tobytes(),
        logprobs=np.array(result.logprobs, "<f4").tobytes(),
        device_nanoseconds=result.device_nanoseconds or nanoseconds,
        token_counts=np.array(result.token_counts, "<u4").tobytes(),
        lookahead_nanoseconds=result.lookahead_nanoseconds,
    )
    for row, (tokens, probabilities) in result.proposals.items():
        message.proposals.add(row=row, tokens=tokens, probabilities=probabilities)
    for row, details in sorted(result.details.items()):
        message.details.add(
            row=row,
            top=[_write_top(top) for top in details.top],
            prompt_logprobs=details.prompt_logprobs,
            prompt_top=[_write_top(top) for top in details.prompt_top],
        )
    for row, error in sorted(result.errors.items()):
        message.errors.add(row=row, message=error, spoils_cache=row in result.spoiled)
    return message


def _column(packed: bytes) -> Ids:
    return np.frombuffer(packed, np.uint32)


def _read_admit(admit: shard_pb2.Admit) -> Admit:
    params = _read_sampling_params(admit.sampling)
    images = [ImageSpan(span.start, span.length, span.grid_width) for span in admit.images]
    return Admit(admit.slot, _column(admit.tokens), admit.prompt_length, params, admit.adapter_slot, images)


def _read_sampling_params(sampling: shard_pb2.Sampling) -> SamplingParams:
    return SamplingParams(
        watermark=(sampling.watermark.gamma, sampling.watermark.delta) if sampling.HasField("watermark") else None,
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        logit_bias=tuple(sampling.logit_bias.items()),
        min_new_tokens=sampling.min_new_tokens,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        typical_p=sampling.typical_p,
        seed=sampling.seed,
        top_n=sampling.top_n,
        stop_token_ids=tuple(sampling.stop_token_ids),
        allowed_token_ids=tuple(sampling.allowed_token_ids),
        bad_words=tuple(tuple(word.ids) for word in sampling.bad_words),
        raw_logprobs=sampling.raw_logprobs,
    )


def _write_top(top: TopTokens) -> dict[str, object]:
    return {"ids": [token for token, _ in top], "logprobs": [logprob for _, logprob in top]}
