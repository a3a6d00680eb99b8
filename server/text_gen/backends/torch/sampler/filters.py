"""Top-k, top-p, min-p and typical-p in plain torch."""

import torch

from text_gen.backends.torch.sampler.settings import Setting, Settings


def apply_filters(logits: torch.Tensor, table: torch.Tensor, settings: Settings) -> None:
    """`logits` are divided by their temperature, and their best is 0. `table` has their rows of `settings`."""

    def keep(keys: torch.Tensor, weights: torch.Tensor | None, column: Setting) -> None:
        amounts = table[:, column]
        least = _threshold(keys, weights, amounts).masked_fill(amounts == 0, -torch.inf)
        logits.masked_fill_(keys < least[:, None], -torch.inf)

    if settings.rows_with(Setting.TOP_K):
        keep(logits, None, Setting.TOP_K)
    if settings.rows_with(Setting.TOP_P):
        keep(logits, logits.exp(), Setting.TOP_P)
    if settings.rows_with(Setting.MIN_P):
        logits.masked_fill_(logits.exp() < table[:, Setting.MIN_P, None], -torch.inf)
    if settings.rows_with(Setting.TYPICAL_P):
        # A token is typical when its surprise is near the entropy, that is, when its logit is near the mean.
        odds = logits.exp()
        mean = (logits * odds).nansum(1, keepdim=True) / odds.sum(1, keepdim=True)
        keep(-(logits - mean).abs(), odds, Setting.TYPICAL_P)


def _threshold(keys: torch.Tensor, weights: torch.Tensor | None, amounts: torch.Tensor) -> torch.Tensor:
    """For each row, the highest key that has that share of the weights from it up. Without any, that many keys."""
    ranked, order = keys.sort(descending=True)
    if weights is None:
        too_few = amounts.long()[:, None] - 1
    else:
        too_few = (weights.gather(1, order).cumsum(1) < (amounts * weights.sum(1))[:, None]).sum(1, keepdim=True)
    return ranked.gather(1, too_few.clamp(0, keys.shape[1] - 1))[:, 0]
