"""One stream's speed with a draft model and without speculation: `python -m benchmarks.draft_model [FLAGS]`.

Two servers take turns at the same chats, and each is paused while the other runs. Their replies must be equal.
"""

import argparse
import json
import re
import statistics
import time
from contextlib import ExitStack
from typing import Any, NamedTuple

import httpx

from benchmarks.contender import Running, start, text_gen

PROMPTS = (
    "Why is the sky blue? Explain it to a ten-year-old.",
    "Write an email to my landlord about a leaking kitchen tap.",
    "What should I see on a three-day trip to Rome?",
    "Write a Python function that tells whether a year is a leap year, and explain it.",
    "What is the difference between a stock and a bond?",
    "Tell me a short story about a lighthouse keeper.",
)
SETTINGS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.7, "top_p": 0.9, "seed": 1},
}


class Reply(NamedTuple):
    # Each token's text, bytes and logprob.
    tokens: list[Any]
    first_token_seconds: float
    # From the first token to the last.
    seconds: float


def chat(server: Running, prompt: str, fields: dict[str, float]) -> Reply:
    body = {"messages": [{"role": "user", "content": prompt}], "stream": True, "logprobs": True} | fields
    tokens, arrivals, url = [], [], f"{server.endpoint.url}/v1/chat/completions"
    with server.turn(), httpx.Client(timeout=600, trust_env=False) as client:
        began = time.perf_counter()
        with client.stream("POST", url, json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {") and (logprobs := json.loads(line[6:])["choices"][0].get("logprobs")):
                    tokens += logprobs["content"]
                    arrivals.append(time.perf_counter())
    return Reply(tokens, arrivals[0] - began, arrivals[-1] - arrivals[0])


def rate(replies: list[Reply]) -> float:
    return sum(len(reply.tokens) - 1 for reply in replies) / sum(reply.seconds for reply in replies)


def compare(plain: Running, drafting: Running, name: str, prompts: tuple[str, ...], tokens: int) -> None:
    fields = SETTINGS[name] | {"max_tokens": tokens}
    pairs = [(chat(plain, prompt, fields), chat(drafting, prompt, fields)) for prompt in prompts]
    if any(one.tokens != other.tokens for one, other in pairs):
        raise SystemExit(f"The {name} replies differ")
    without, with_drafts = map(list, zip(*pairs, strict=True))
    each = ", ".join(f"{one.seconds / other.seconds:.2f}" for one, other in pairs)
    waits = (statistics.median(reply.first_token_seconds for reply in own) for own in (without, with_drafts))
    print(
        f"{name}: {rate(without):.1f} tokens/s plain and {rate(with_drafts):.1f} with drafts, "
        f"{rate(with_drafts) / rate(without):.2f} times (by prompt: {each}); "
        f"first token after {next(waits):.2f} and {next(waits):.2f} s; tokens and logprobs equal",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to both launchers.", allow_abbrev=False
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=80, help="the most in a reply")
    parser.add_argument("--prompts", type=int, default=len(PROMPTS), help="how many of the prompts to use")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    options, flags = parser.parse_known_args()
    with ExitStack() as stack:
        servers = []
        for own in (["--speculate", "0"], ["--draft-model", options.draft_model]):
            servers.append(stack.enter_context(start(text_gen(own[0], options.model, flags + own), options.model)))
            servers[-1].pause()
        plain, drafting = servers
        for name in options.settings:
            compare(plain, drafting, name, PROMPTS[: options.prompts], options.tokens)
        with drafting.turn():
            metrics = httpx.get(f"{drafting.endpoint.url}/metrics", trust_env=False).text
    counts = dict(re.findall(r"^tgi_spec_decode_num_(\w+)_tokens (\d+)", metrics, re.MULTILINE))
    print("The draft model proposed {proposed} tokens; of {draft} drafts, {accepted} were accepted".format_map(counts))


if __name__ == "__main__":
    main()
