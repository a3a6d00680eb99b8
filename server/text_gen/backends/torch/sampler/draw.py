"""From logits to tokens and logprobs, in plain torch. Triton's kernels take the place of both functions."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from text_gen.backends.torch.registry import has_triton_kernel
from text_gen.backends.torch.sampler import noise
from text_gen.backends.torch.sampler.filters import apply_filters
from text_gen.backends.torch.sampler.outputs import is_finite, pack
from text_gen.backends.torch.sampler.settings import Setting, Settings, set_keys, settings_of
from text_gen.backends.torch.self_tests import SelfTests, require_close
from text_gen.sampling.types import SamplingParams

_TESTED_TOP_N = 3


def _test_draw(tests: SelfTests, kernel: Callable[..., tuple[torch.Tensor, torch.Tensor]], size: int) -> None:
    # Cool enough that the last token of a filter has far more odds than a rounding.
    warm = SamplingParams(temperature=0.9)
    rows = [
        SamplingParams(),
        SamplingParams(temperature=3, raw_logprobs=True),
        replace(warm, top_p=0.8),
        replace(warm, top_k=20, top_p=0.9, min_p=0.01, typical_p=0.7),
        warm,
    ]
    table = np.stack([settings_of(params, size) for params in rows])
    set_keys(table, tests.random.integers(-(2**63), 2**63, len(rows)))
    table[3, Setting.ADJUSTED_ROW] = 0
    settings = Settings(torch.from_numpy(table).to(tests.device.where), table)
    logits, adjusted = 4 * tests.values(len(rows), size), 4 * tests.values(1, size, dtype=torch.float32)
    logits[-1, -1:].fill_(-torch.inf)
    arguments = logits, adjusted, settings, size - 1, _TESTED_TOP_N
    (tokens, actual), (_, expected) = kernel(*arguments), draw(*arguments)
    _require_all(tokens == actual[:, 1])
    _require_same_outputs(actual, expected)


@has_triton_kernel("sampling", _test_draw, lambda shapes: [(shapes.vocab_size,)], takes_specs=True)
def draw(
    logits: torch.Tensor, adjusted: torch.Tensor | None, settings: Settings, known: int, top_n: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's token, which is below `known`, and its packed output. The logits are left as they are."""
    table, raw = settings.table, logits.float()
    if adjusted is None:
        logits = raw.clone()
    else:
        places = table[:, Setting.ADJUSTED_ROW].long()
        logits = torch.where(places[:, None] < 0, raw, adjusted.index_select(0, places.clamp(min=0)))
    logits[:, known:].fill_(-torch.inf)
    # The best logit moves to zero before any division, so that no temperature is too small.
    best, tokens = logits.max(1)
    logits -= best.nan_to_num()[:, None]
    if count := settings.rows_with(Setting.TEMPERATURE):
        numbers = table[:, Setting.TEMPERATURE].argsort(descending=True)[:count]
        own = table.index_select(0, numbers)
        scaled = logits.index_select(0, numbers).div_(own[:, Setting.TEMPERATURE, None])
        apply_filters(scaled, own, settings)
        keys = own.view(torch.int64)[:, Setting.KEY_LOW // 2]
        tokens.index_copy_(0, numbers, (scaled.exp() / noise.exponential_noise(keys, raw.shape[1])).argmax(1))
        logits.index_copy_(0, numbers, scaled)
    if settings.rows_with(Setting.IS_RAW):
        logits = torch.where(table[:, Setting.IS_RAW, None] != 0, raw - raw.amax(1, keepdim=True), logits)
    return tokens, pack(logits, tokens, is_finite(raw), best, top_n)


def _test_score(tests: SelfTests, kernel: Callable[..., torch.Tensor], size: int) -> None:
    logits, tokens = 4 * tests.values(2, size), torch.tensor([size - 1, 0], device=tests.device.where)
    logits[-1, -1:].fill_(torch.nan)
    _require_same_outputs(kernel(logits, tokens, _TESTED_TOP_N), score(logits, tokens, _TESTED_TOP_N))


@has_triton_kernel("sampling", _test_score, lambda shapes: [(shapes.vocab_size,)])
def score(logits: torch.Tensor, tokens: torch.Tensor, top_n: int) -> torch.Tensor:
    """The packed output for the given tokens, with the model's own logprobs."""
    best = logits.amax(1).float()
    return pack(logits - best[:, None], tokens, is_finite(logits), best, top_n)


def _require_same_outputs(actual: torch.Tensor, expected: torch.Tensor) -> None:
    """The last row has a fault, which voids the rest of it."""
    _require_all(actual[:, 0] == expected[:, 0])
    (ids, logprobs), (expected_ids, expected_logprobs) = (own[:-1, 1:].chunk(2, 1) for own in (actual, expected))
    logprobs, expected_logprobs = (own.view(torch.float32).clamp(min=-100) for own in (logprobs, expected_logprobs))
    # Tokens that cannot be sampled come in any order.
    _require_all((ids == expected_ids) | (expected_logprobs == -100))
    require_close(logprobs, expected_logprobs)


def _require_all(is_right: torch.Tensor) -> None:
    require_close(is_right.float(), torch.ones_like(is_right, dtype=torch.float32))
