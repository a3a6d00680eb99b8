"""Small models against transformers, through steps of every kind. No step without drafts may wait for the GPU."""

import copy
import logging
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from benchmarks.gpu.checking import Job, Record, check, choosing, run_jobs
from benchmarks.gpu.lora import random_adapter
from benchmarks.gpu.requests import GREEDY, Requests, Row
from text_gen import models
from text_gen.backends.base import Backend
from text_gen.backends.loading import Loader
from text_gen.backends.lora import AdapterWeights, slice_adapter
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.device import GpuDevice
from text_gen.backends.torch.native import load_native
from text_gen.backends.torch.self_tests import Mismatch
from text_gen.backends.torch.weights import Weights
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import read_tensors
from text_gen.engine.messages import SAMPLE, SCORE, StepResult
from text_gen.layers import layout
from text_gen.layers.split import Rank
from text_gen.options import GpuOptions
from text_gen.sampling.types import SamplingParams

_FLOAT32_TOLERANCE = 2e-4
# In 16 bits, our errors may be this many times those of transformers in the same type.
_USUAL_FACTOR, _WORST_FACTOR = 2, 3
# Its logprobs are the model's own, whatever it samples.
_RANDOM = SamplingParams(temperature=1.2, top_p=0.9, top_k=50, frequency_penalty=0.3, raw_logprobs=True)
_DRAFTS = 3
# Less than a tile of ranks, and several. The second adapter has DoRA.
_RANKS, _TINY_RANKS = (8, 40), (3,)

SIZES = {
    "hidden_size": 512,
    "intermediate_size": 768,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 2003,
    "max_position_embeddings": 8192,
    "eos_token_id": None,
}
TINY_SIZES = SIZES | {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 101}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"head_dim": 128},
    # Two cache groups: a full layer and a sliding window.
    "qwen2": {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    # With every expert chosen, no rounding can change which ones a token gets.
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 3},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "deepseek_v3": {"num_key_value_heads": 8, "q_lora_rank": 192, "first_k_dense_replace": 2},
}
_ADAPTED = ("llama", "qwen3_5_text", "deepseek_v3")


class Traffic(NamedTuple):
    prompt_lengths: Sequence[int]
    # The most tokens of prompts in a step.
    chunk: int
    # Between two decodes, the number of requests is divided by this.
    shrinking: float


_TRAFFIC = Traffic([700, 254, 31, *(1 + slot % 7 for slot in range(253))], 500, 1.5)
_TINY_TRAFFIC = Traffic([3, 2], 4, 2)


@dataclass
class Answer:
    tokens: list[int]
    prompt_length: int
    is_greedy: bool
    # Of every token but the first.
    logprobs: list[float] = field(default_factory=list)
    adapter_slot: int = 0


def measure(device: GpuDevice, tiny: bool) -> Iterator[dict[str, object]]:
    dtypes = dict.fromkeys(device.choose_dtype(stored, None) for stored in ("bfloat16", "float16"))
    cases = [(family, dtype) for family in _FAMILIES for dtype in dtypes]
    jobs: dict[str, Job] = {
        f"{family} in {dtype}": partial(_check, family, dtype, tiny) for family, dtype in cases[: 1 if tiny else None]
    }
    # Tiny traffic leaves a slot too few logprobs to compare two roundings by, so it takes float32's tight bound.
    for family, dtype in [(_ADAPTED[0], "float32")] if tiny else list(zip(_ADAPTED, cycle(dtypes))):
        jobs[f"{family} in {dtype} with adapters"] = partial(
            _check, family, dtype, tiny, ranks=_TINY_RANKS if tiny else _RANKS
        )
    yield from run_jobs(device, jobs)


def _check(family: str, dtype: str, tiny: bool, device: GpuDevice, ranks: Sequence[int] = ()) -> list[Record]:
    """With an adapter for each of the `ranks`."""

    def compare() -> str:
        reference = random_model(family, TINY_SIZES if tiny else SIZES | _FAMILIES[family])
        tuned = [random_adapter(reference, rank, dora=index == 1) for index, rank in enumerate(ranks)]
        options = GpuOptions(graph_sizes=(2,) if tiny else (1, 8, 48, 128, 256))
        # The two types try two of each kernel's candidates between them.
        with tempfile.TemporaryDirectory() as folder, choosing(dtype == "float16"), _without_warnings():
            reference.save_pretrained(folder)
            model = models.describe(Config.read(Path(folder)), Rank())
            loader = Loader(model, tensors := layout.arrange(model, read_tensors(Path(folder))).tensors)
            backend = load_native(model, partial(Weights.load, loader=loader), dtype, device, Collectives(), options)
            answers = serve(
                backend,
                _TINY_TRAFFIC if tiny else _TRAFFIC,
                [slice_adapter(own.adapter, model, tensors) for own in tuned],
            )
        if not backend.graph_sizes:
            raise Mismatch("no graph was captured")
        found = require_accuracy_by_adapter(answers, [reference, *(own.merged for own in tuned)], dtype)
        return f"with {backend.attention.name} attention, {found}"

    return [check(f"{family} in {dtype}{' with adapters' * bool(ranks)} against transformers", compare)]


def serve(
    backend: Backend, traffic: Traffic, adapters: Sequence[AdapterWeights] = (), *, may_wait: bool = False
) -> list[Answer]:
    """Chunks beside decodes, then ever fewer decodes, then drafts that are right and wrong.

    Requests take the `adapters` and none in turns. During each step, another thread loads one into a spare slot.
    """
    with ThreadPoolExecutor(1) as loader:
        return _serve(backend, traffic, adapters, loader, may_wait)


def _serve(
    backend: Backend, traffic: Traffic, adapters: Sequence[AdapterWeights], loader: ThreadPoolExecutor, may_wait: bool
) -> list[Answer]:
    lengths, random = traffic.prompt_lengths, np.random.default_rng(0)
    traffic = traffic if backend.info.can_chunk else traffic._replace(chunk=sum(lengths))
    steps = sum(lengths) // traffic.chunk + 2 * _DRAFTS + 24
    step_tokens, spare = traffic.chunk + len(lengths) * (_DRAFTS + 1), len(adapters) + bool(adapters)
    requests = Requests(backend, len(lengths), max(lengths) + steps, step_tokens, spare, _largest_rank(adapters))
    for slot, adapter in enumerate(adapters, 1):
        # It finds what another has left there.
        backend.load_adapter(slot, adapters[slot - 2])
        backend.load_adapter(slot, adapter)
    answers = [
        Answer(random.integers(backend.info.vocab_size, size=length).tolist(), length, slot % 4 != 1, [], adapter_slot)
        for (slot, length), adapter_slot in zip(enumerate(lengths), cycle([*range(1, spare), 0]))
    ]
    computed, in_flight = [0] * len(lengths), deque[tuple[Sequence[Row], Callable[[], StepResult]]]()

    def launch(rows: Sequence[Row], unread: int = 1) -> None:
        loading = loader.submit(backend.load_adapter, spare, adapters[-1]) if adapters else None
        in_flight.append((rows, requests.launch(rows, may_wait=may_wait)))
        if loading:
            loading.result()
        for row in rows:
            computed[row.slot] = row.start + row.tokens
        while len(in_flight) > unread:
            earlier, wait = in_flight.popleft()
            _keep(answers, earlier, wait())

    def admit(slot: int, prompt: Sequence[int]) -> None:
        params = GREEDY if answers[slot].is_greedy else replace(_RANDOM, seed=slot)
        requests.admit(slot, prompt, params, answers[slot].adapter_slot)

    while any(done < length for done, length in zip(computed, lengths, strict=True)):
        rows, room = [], traffic.chunk
        for slot, (done, length) in enumerate(zip(computed, lengths, strict=True)):
            if done >= length:
                rows.append(Row(slot, done))
            elif tokens := min(length - done, room):
                if not done:
                    admit(slot, answers[slot].tokens)
                rows.append(Row(slot, done, tokens, SCORE | SAMPLE * (done + tokens == length)))
                room -= tokens
        launch(rows)

    running = len(lengths)
    while running:
        launch([Row(slot, computed[slot]) for slot in range(running)])
        running = int(running / traffic.shrinking)
    for _ in range(_DRAFTS + 1):
        launch([Row(0, computed[0])])
    if adapters:
        # A step in which no row has an adapter.
        launch([Row(len(adapters), computed[len(adapters)])])
    launch([Row(0, computed[0])], unread=0)
    if not backend.info.can_verify_drafts:
        return answers

    # The first request again in two slots, with its own output as drafts. The second draft in slot 0 is another token.
    first, length = answers[0], lengths[0]
    earlier, answers = answers, [Answer(first.tokens[:length], length, True, [], first.adapter_slot) for _ in range(2)]
    for slot in range(2):
        admit(slot, first.tokens[:length])
        for start in range(0, length, traffic.chunk):
            tokens = min(length - start, traffic.chunk)
            launch([Row(slot, start, tokens, SCORE | SAMPLE * (start + tokens == length))])
    right = first.tokens[length + 1 :][:_DRAFTS]
    wrong = [right[0], int(not right[1]), *right[2:]]
    launch([Row(0, length, drafts=wrong), Row(1, length, drafts=right)], unread=0)
    launch([Row(slot, len(answer.tokens) - 1) for slot, answer in enumerate(answers)], unread=0)
    return [*earlier, *answers]


def _largest_rank(adapters: Sequence[AdapterWeights]) -> int:
    updates = (update for own in adapters for update in (*own.linears.values(), *own.embeddings.values()))
    return max((len(term.a) for update in updates for term in update.terms), default=0)


def _keep(answers: Sequence[Answer], rows: Sequence[Row], result: StepResult) -> None:
    if result.errors:
        raise Mismatch(f"a step failed: {result.errors}")
    counts, samples = iter(result.token_counts), zip(result.tokens, result.logprobs, strict=True)
    for index, row in enumerate(rows):
        answer = answers[row.slot]
        answer.logprobs += result.details[index].prompt_logprobs if index in result.details else []
        for _ in range(next(counts, 1) if row.flags & SAMPLE else 0):
            token, logprob = next(samples)
            answer.tokens.append(token)
            answer.logprobs.append(logprob)


def require_accuracy_by_adapter(answers: Sequence[Answer], references: Sequence[Any], dtype: str) -> str:
    """`references` has a model for each adapter slot, from 0 on."""
    by_slot = ([own for own in answers if own.adapter_slot == slot] for slot in range(len(references)))
    found = (require_accuracy(own, reference, dtype) for own, reference in zip(by_slot, references, strict=True))
    return ". With an adapter, ".join(found)


def require_accuracy(answers: Sequence[Answer], reference: Any, dtype: str, *, routes: bool = False) -> str:
    """`reference` is in float32. If the model `routes`, rounding may give a few tokens other experts in 16 bits."""
    expected, shortfalls = _logprobs(reference, answers)
    errors = (torch.tensor([logprob for answer in answers for logprob in answer.logprobs]) - expected).abs()
    usual, worst = float(errors.quantile(0.75)), float(torch.cat([errors, shortfalls / 2]).max())
    found = f"a quarter of {len(errors)} logprobs are off by {usual:.1e} or more, and the worst by {worst:.1e}"
    if dtype == "float32":
        is_right = worst < _FLOAT32_TOLERANCE
    else:
        theirs = (_logprobs(_in_type(reference, dtype), answers)[0] - expected).abs()
        their_usual, their_worst = float(theirs.quantile(0.75)), float(theirs.max())
        found += f"; transformers in {dtype} has {their_usual:.1e} and {their_worst:.1e}"
        is_right = usual < _USUAL_FACTOR * their_usual and worst < (np.inf if routes else _WORST_FACTOR * their_worst)
    if not is_right:
        raise Mismatch(found)
    return found


@torch.no_grad()
def _logprobs(model: Any, answers: Sequence[Answer]) -> tuple[torch.Tensor, torch.Tensor]:
    """Those of all answers' tokens, and how far each greedy token's is below the best."""
    chosen, shortfalls = {}, [torch.zeros(0)]
    # Padding comes after the tokens, where it changes nothing.
    by_length = sorted(range(len(answers)), key=lambda index: len(answers[index].tokens))
    short = [index for index in by_length if len(answers[index].tokens) <= 32]
    batches = [short[start : start + 32] for start in range(0, len(short), 32)]
    for batch in batches + [[index] for index in by_length[len(short) :]]:
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(answers[index].tokens) for index in batch], True)
        for index, row, logits in zip(batch, ids, model(ids, use_cache=False).logits, strict=True):
            answer = answers[index]
            logprobs = logits[: len(answer.tokens) - 1].float().log_softmax(1)
            chosen[index] = logprobs.gather(1, row[1 : len(answer.tokens), None])[:, 0]
            if answer.is_greedy:
                shortfalls.append((logprobs.amax(1) - chosen[index])[answer.prompt_length - 1 :])
    return torch.cat([chosen[index] for index in range(len(answers))]), torch.cat(shortfalls)


def _in_type(model: Any, dtype: str) -> Any:
    """Buffers such as the frequencies of a rotation stay in float32, as when transformers loads a model."""
    model = copy.deepcopy(model)
    # The grouped product refuses sizes that are no multiple of 8.
    model.set_experts_implementation("eager")
    for parameter in model.parameters():
        parameter.data = parameter.data.to(getattr(torch, dtype))
    return model


def random_model(family: str, fields: dict[str, Any]) -> Any:
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **fields)
    model: Any = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)  # type: ignore[no-untyped-call]
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        # At its first values a head forgets within a token, which would hide a wrong state.
        if name.endswith("A_log"):
            parameter -= 4
    return model.eval()


@contextmanager
def _without_warnings() -> Iterator[None]:
    """The back end warns whenever it falls back to something slower, which would leave the faster way unchecked."""
    logger, handler = logging.getLogger("text_gen"), BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    if handler.buffer:
        raise Mismatch("; ".join(record.getMessage() for record in handler.buffer))
