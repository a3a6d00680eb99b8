"""Serves a model with the user's own flags, and compares its logprobs with those of transformers in float32."""

import json
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx
import torch
import transformers

from text_gen.backends.fallback.source import Source
from text_gen.backends.fallback.traits import drop_sampling_defaults
from text_gen.errors import Failure

_NEW_TOKENS = 16
_REPLY_SECONDS = 3600
PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):\n    ",
    " ".join(f"Boat {number} came into the harbour with {number * 37 % 101} crates." for number in range(40)),
)


@dataclass(frozen=True)
class Comparison:
    prompt_tokens: int
    generated_tokens: int
    largest_difference: float
    # How far below the reference's best logprob the worst greedy choice is.
    largest_regret: float


def compare(source: Source, launcher_flags: Sequence[str], prompts: Sequence[str]) -> list[Comparison]:
    # One after the other, so that the model is in memory only once.
    with _serving(launcher_flags) as call:
        info = call("/info")
        new_tokens = min(_NEW_TOKENS, info["max_total_tokens"] // 2)
        longest = min(info["max_input_tokens"], info["max_total_tokens"] - new_tokens)
        parameters = {"max_new_tokens": new_tokens, "truncate": longest, "decoder_input_details": True}
        replies = [call("/generate", {"inputs": prompt, "parameters": parameters}) for prompt in prompts]
    reference = source.load(torch.float32)
    # Other implementations leave out what they do not support, such as Gemma's cap on attention scores.
    reference.set_attn_implementation("eager")
    drop_sampling_defaults(reference)
    return [_compare_reply(reference, reply["details"]) for reply in replies]


@torch.no_grad()
def _compare_reply(reference: Any, details: dict[str, Any]) -> Comparison:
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
    return Comparison(len(prompt), len(output), max(differences), float(regret))


@contextmanager
def _serving(flags: Sequence[str]) -> Iterator[Callable[..., Any]]:
    """Yields what calls a private server, whose log goes to standard error. It stops when `link` closes."""
    (link, theirs), key = socket.socketpair(), secrets.token_hex()
    launcher = [sys.executable, "-P", "-c", "from text_gen.entry import launcher; launcher()"]
    command = [*launcher, *flags, "--hostname", "127.0.0.1", "--port", "0", f"--owner-fd={theirs.fileno()}"]
    with theirs:
        variables = os.environ | {"API_KEY": key}
        process = subprocess.Popen(command, env=variables, stdout=sys.stderr, pass_fds=[theirs.fileno()])
    with process, link, link.makefile("rb") as messages:
        if not (url := json.loads(messages.readline() or "{}").get("url")):
            raise Failure("Nothing was compared", "the server did not start", "Mend the fault that it reports above")
        headers = {"Authorization": f"Bearer {key}"}
        with httpx.Client(base_url=url, headers=headers, timeout=_REPLY_SECONDS, trust_env=False) as client:
            yield partial(_call, client)


def _call(client: httpx.Client, path: str, body: object = None) -> Any:
    try:
        reply = client.get(path) if body is None else client.post(path, json=body)
    except httpx.TransportError as error:
        raise Failure("A request failed", str(error), "Look for the cause in the server's log above") from None
    if not reply.is_success:
        raise Failure("A request failed", reply.text or reply.reason_phrase, "Try other flags or prompts")
    return reply.json()
