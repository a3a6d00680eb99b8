"""Compares the server's logprobs with those of transformers in float32, on the same token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from text_gen.backends.fallback.traits import drop_sampling_defaults
from text_gen.verify.finding import Finding
from text_gen.verify.server import Call

_NEW_TOKENS = 16


@dataclass(frozen=True)
class _Comparison:
    prompt_tokens: int
    generated_tokens: int
    largest_difference: float
    # How far below the reference's best logprob the worst greedy choice is.
    largest_regret: float


def ask(call: Call, info: dict[str, Any], prompts: Sequence[str], adapter: str | None = None) -> list[dict[str, Any]]:
    new_tokens = min(_NEW_TOKENS, info["max_total_tokens"] // 2)
    longest = min(info["max_input_tokens"], info["max_total_tokens"] - new_tokens)
    parameters = {
        "max_new_tokens": new_tokens,
        "truncate": longest,
        "decoder_input_details": True,
        "adapter_id": adapter,
    }
    return [call("/generate", {"inputs": prompt, "parameters": parameters})["details"] for prompt in prompts]


def compare(reference: Any, replies: Sequence[dict[str, Any]], tolerance: float) -> Finding:
    # Other implementations leave out what they do not support, such as Gemma's cap on attention scores.
    reference.set_attn_implementation("eager")
    drop_sampling_defaults(reference)
    comparisons = [_compare_reply(reference, details) for details in replies]
    lines = [
        f"{item.prompt_tokens} prompt tokens and {item.generated_tokens} generated: logprobs differ by at most "
        f"{item.largest_difference:.6f}, and greedy choices fall short by at most {item.largest_regret:.6f}"
        for item in comparisons
    ]
    lines.append(f"Largest difference: {max(item.largest_difference for item in comparisons):.6f}")
    agree = all(item.largest_difference <= tolerance and item.largest_regret <= tolerance for item in comparisons)
    remedy = "Rule rounding out with --dtype float32 and no --quantize; if the logprobs still differ, please report it"
    return Finding(f"logprobs, by more than {tolerance}", "\n".join(lines), None if agree else remedy)


@torch.no_grad()
def _compare_reply(reference: Any, details: dict[str, Any]) -> _Comparison:
    prompt, output = ([token["id"] for token in details[part]] for part in ("prefill", "tokens"))
    scores: list[torch.Tensor] = []

    def follow_output(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        scores.append(logits)
        return torch.zeros_like(logits).index_fill(1, torch.tensor([output[len(scores) - 1]]), 1)

    reference.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        max_new_tokens=len(output),
        logits_processor=transformers.LogitsProcessorList([follow_output]),
    )
    expected, tokens = torch.cat(scores).log_softmax(-1), details["tokens"]
    regret = (expected.amax(-1) - expected[range(len(output)), output]).max()
    if not reference.config.is_encoder_decoder:
        given = reference(torch.tensor([prompt]), use_cache=False).logits[0, :-1].log_softmax(-1)
        expected, tokens = torch.cat([given, expected]), details["prefill"][1:] + tokens
    differences = [abs(token["logprob"] - float(row[token["id"]])) for token, row in zip(tokens, expected, strict=True)]
    return _Comparison(len(prompt), len(output), max(differences), float(regret))
