"""Serves a model with the user's own flags, and compares what it does with what transformers does."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from text_gen.backends.fallback.source import Source
from text_gen.checkpoint.find import Found
from text_gen.verify import logprobs, tokens
from text_gen.verify.adapter import Applied, require_peft
from text_gen.verify.dequantizers import Dequantizer
from text_gen.verify.finding import Finding
from text_gen.verify.server import serving

PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):\n    ",
    " ".join(f"Boat {number} came into the harbour with {number * 37 % 101} crates." for number in range(40)),
)


def compare(
    source: Source,
    tokenizer_source: Found,
    launcher_flags: Sequence[str],
    prompts: Sequence[str],
    tolerance: float,
    adapter: Applied | None = None,
) -> list[Finding]:
    if adapter:
        require_peft()
    # One after the other, so that the model is in memory only once.
    with serving(launcher_flags) as call:
        info = call("/info")
        tokenizer = tokens.reference(tokenizer_source, trust_remote_code=source.trust_remote_code)
        findings = [tokens.compare_ids(call, tokenizer, prompts), tokens.compare_chats(call, tokenizer)]
        replies = logprobs.ask(call, info, prompts, adapter.name if adapter else None)
    dequantizer = Dequantizer()
    reference = replace(source, widen=dequantizer).load(torch.float32)
    if adapter:
        adapter.apply_to(reference)
    findings.append(tokens.compare_stops(info["eos_token_ids"], tokenizer, reference))
    return [*findings, *dequantizer.findings(), logprobs.compare(reference, replies, tolerance)]
