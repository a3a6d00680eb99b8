"""Temperature, the filters and Gumbel-max sampling, for the rows that are not greedy."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from text_gen.backends.torch.registry import Kernels, has_triton_kernel
from text_gen.backends.torch.sampler import noise
from text_gen.backends.torch.sampler.rows import Row
from text_gen.backends.torch.self_tests import SelfTests, require_close
from text_gen.backends.torch.staging import StagingBuffer


def stage_random_sampling(
    staging: StagingBuffer, rows: Sequence[Row], size: int, kernels: Kernels
) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """The result takes logits whose best is 0 and the greedy tokens, and overwrites both for those rows."""
    random = {number: row for number, row in enumerate(rows) if row.params.temperature != 0}
    if not random:
        return lambda logits, tokens: None
    # In each column but the first, 0 is off.
    amounts = np.array(
        [
            (
                own.temperature,
                own.top_k if own.top_k < size else 0,
                max(own.top_p, 1e-30) if own.top_p < 1 else 0,
                min(own.min_p, 1),
                max(own.typical_p, 1e-30) if own.typical_p < 1 else 0,
            )
            for _, own, _, _ in random.values()
        ]
    )
    _, has_top_k, has_top_p, has_min_p, has_typical_p = (column.any() for column in amounts.T)
    # Apart, so that each is aligned.
    columns = [staging.add(column, np.float32) for column in amounts.T]
    numbers = staging.add(list(random), np.int64)
    noise_keys = staging.add([noise.key(row.params.seed, len(row.request.tokens)) for row in random.values()], np.int64)

    def sample(all_logits: torch.Tensor, tokens: torch.Tensor) -> None:
        temperature, top_k, top_p, min_p, typical_p = (column() for column in columns)
        logits = all_logits.index_select(0, numbers()).div_(temperature[:, None])

        def keep(keys: torch.Tensor, weights: torch.Tensor | None, amount: torch.Tensor) -> None:
            least = kernels[threshold](keys, weights, amount if weights is None else amount * weights.sum(1))
            logits.masked_fill_(keys < least.masked_fill(amount == 0, -torch.inf)[:, None], -torch.inf)

        if has_top_k:
            keep(logits, None, top_k)
        if has_top_p:
            keep(logits, logits.exp(), top_p)
        if has_min_p:
            logits.masked_fill_(logits.exp() < min_p[:, None], -torch.inf)
        if has_typical_p:
            # A token is typical when its surprise is near the entropy, that is, when its logit is near the mean.
            odds = logits.exp()
            mean = (logits * odds).nansum(1, keepdim=True) / odds.sum(1, keepdim=True)
            keep(-(logits - mean).abs(), odds, typical_p)
        tokens.index_copy_(
            0, numbers(), (logits.exp() / kernels[noise.exponential_noise](noise_keys(), size)).argmax(1)
        )
        all_logits.index_copy_(0, numbers(), logits)

    return sample


def _test_threshold(tests: SelfTests, kernel: Callable[..., torch.Tensor], size: int) -> None:
    keys = -tests.values(2, size, dtype=torch.float32).abs()
    # Whole numbers have the same sum in any order.
    weights = (3 * tests.values(2, size, dtype=torch.float32)).abs().ceil()
    targets = torch.tensor([1.0, size // 2], device=tests.device.where)
    for own in (None, weights):
        require_close(kernel(keys, own, targets)[:, None], threshold(keys, own, targets)[:, None])


@has_triton_kernel("sampling", _test_threshold, lambda shapes: [(shapes.vocab_size,)])
def threshold(keys: torch.Tensor, weights: torch.Tensor | None, targets: torch.Tensor) -> torch.Tensor:
    """For each row, the highest key at which the weight of all keys from there up reaches the target.

    Keys are at most 0. Without `weights`, each counts as one.
    """
    ranked, order = keys.sort(descending=True)
    if weights is None:
        too_few = targets.long()[:, None] - 1
    else:
        too_few = (weights.gather(1, order).cumsum(1) < targets[:, None]).sum(1, keepdim=True)
    return ranked.gather(1, too_few.clamp(0, keys.shape[1] - 1))[:, 0]
