"""Checks the CUDA back end on a GPU, and then times a model of Llama-3-8B's shape with random weights.

It runs from the source tree with torch, Triton, transformers and safetensors, and needs about 24 GiB of GPU memory.
The exit status is 1 if a check fails. A missed target is only reported.
"""

import argparse
import gc
import logging
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "server"))
    # Triton reads this when it is imported, which torch may do.
    if any(argument.endswith("cpu") for argument in sys.argv[1:]):
        os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import transformers

from text_gen import models
from text_gen.backends.loading import Loader
from text_gen.backends.torch import gpu, selection
from text_gen.backends.torch.attention.reference import self_test
from text_gen.backends.torch.backend import TorchBackend
from text_gen.backends.torch.collectives import Collectives
from text_gen.backends.torch.device import CudaDevice, Device, GpuDevice
from text_gen.backends.torch.forward import rotate_and_cache
from text_gen.backends.torch.native import load_native
from text_gen.backends.torch.operations.moe import mix_experts, route
from text_gen.backends.torch.ops import add_norm, gate, quantized_matmul
from text_gen.backends.torch.profiling import DEMANDING
from text_gen.backends.torch.quantized import Quantized
from text_gen.backends.torch.registry import Kernels
from text_gen.backends.torch.sampler.filters import threshold
from text_gen.backends.torch.sampler.noise import exponential_noise
from text_gen.backends.torch.sampler.outputs import unpack
from text_gen.backends.torch.sampler.sampler import BatchedSampler, SynchronousSampler
from text_gen.backends.torch.self_tests import Mismatch, SelfTests
from text_gen.backends.torch.staging import StagingBuffer
from text_gen.backends.torch.stand_in import StandInDevice
from text_gen.backends.torch.weights import ExpertWeights, NormWeights, Weights
from text_gen.checkpoint.config import Config
from text_gen.checkpoint.tensors import read_tensors
from text_gen.engine.engine import Engine
from text_gen.engine.messages import SAMPLE, Admit, Limits, Step, StepResult
from text_gen.errors import Failure
from text_gen.layers.moe import Routing
from text_gen.layers.ops import Heads
from text_gen.layers.rope import Rope
from text_gen.layers.split import Rank
from text_gen.layers.vectors import Vector
from text_gen.layers.weights import Matrix, find_all
from text_gen.options import GpuOptions
from text_gen.sampling.types import Ids, SampleRequest, SamplingParams, Tokenization

DECODE_TARGET, PREFILL_TARGET = 0.75, 0.60
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    # With every expert chosen, no rounding can change which ones a token gets.
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 3},
    # Two cache groups: a full layer and a sliding window.
    "qwen2": {"num_hidden_layers": 2, "use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
}


def shape(width: int, inner: int, heads: int, layers: int, vocabulary: int) -> dict[str, Any]:
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
    fields = {"num_key_value_heads": heads // 4, "max_position_embeddings": 8192, "eos_token_id": None}
    return dict(zip(names, (width, inner, heads, layers, vocabulary), strict=True)) | fields


@dataclass(frozen=True)
class Scale:
    timed: dict[str, Any]
    # Compared with transformers.
    checked: dict[str, Any]
    checked_prompts: Sequence[int]
    # The timed prompt, and the longest sequence of the attention checks.
    prompt: int
    decodes: int
    batches: Sequence[int]
    repeats: int


FULL = Scale(shape(4096, 14336, 32, 32, 128256), shape(512, 768, 8, 2, 2003), (254, 31, 700), 4096, 128, (1, 32), 5)
TINY = Scale(shape(32, 48, 4, 1, 101), shape(32, 48, 4, 1, 101), (3, 2), 8, 2, (1,), 1)


@dataclass
class Requests:
    """Plays the router: each slot has blocks of its own."""

    backend: TorchBackend
    slots: int
    length: int
    step_tokens: int

    def __post_init__(self) -> None:
        info, block_size = self.backend.info, self.backend.cache_layout.block_size
        self._blocks = -(-self.length // block_size)
        cache_tokens = self.slots * self._blocks * block_size
        limits = Limits(self.slots, info.vocab_size, None, cache_tokens, self.step_tokens)
        self._engine = Engine(self.backend, limits, [], is_driver=True)

    def generate(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> Iterator[StepResult]:
        """Greedily, with two steps in flight."""
        slots, lengths = np.arange(len(prompts), dtype=np.uint32), np.array(list(map(len, prompts)), np.uint32)
        admissions = [
            Admit(slot, np.array(ids, np.uint32), len(ids), SamplingParams()) for slot, ids in enumerate(prompts)
        ]
        edits = self._edits(len(prompts))
        first = Step(admissions, edits, slots, np.zeros_like(slots), lengths, bytes([SAMPLE] * len(slots)))
        wait = self._launch(first)
        for done in range(new_tokens - 1):
            decode = Step([], edits[:0], slots, lengths + done, np.ones_like(slots), first.flags)
            earlier, wait = wait, self._launch(decode)
            yield earlier()
        yield wait()

    def verify(self, prompt: Sequence[int], output: Sequence[int]) -> StepResult:
        """After `generate`, for its first request: goes back to its first token, with the others as drafts."""
        admit = Admit(0, np.array([*prompt, output[0]], np.uint32), len(prompt), SamplingParams())
        slots, starts, counts = np.array([[0], [len(prompt)], [len(output)]], np.uint32)
        drafts = np.array(output[1:], np.uint32)
        step = Step([admit], self._edits(1), slots, starts, counts, bytes([SAMPLE]), counts - 1, drafts)
        return self._engine.launch(step, list)()

    def _edits(self, slots: int) -> Ids:
        entries = np.indices((slots, len(self.backend.cache_layout.groups), self._blocks)).reshape(3, -1)
        return np.vstack([entries, np.arange(entries.shape[1])]).T.astype(np.uint32)

    def _launch(self, step: Step) -> Callable[[], StepResult]:
        with _never_waiting():
            return self._engine.launch(step, list)


@contextmanager
def _never_waiting() -> Iterator[None]:
    """Makes torch raise at an operation that waits for the GPU."""
    set_mode = torch.cuda.set_sync_debug_mode if torch.cuda.is_initialized() else lambda _: None  # type: ignore[no-untyped-call]
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


@dataclass
class Session:
    device: GpuDevice
    scale: Scale
    dtype: str
    failures: list[str] = field(default_factory=list)

    def check(self, name: str, work: Callable[[], object]) -> bool:
        began = time.perf_counter()
        try:
            work()
        except selection.Unsupported as reason:
            print(f"skipped {name}: {reason}")
            return False
        except Exception:
            print(f"FAILED  {name}\n{traceback.format_exc()}")
            self.failures.append(name)
            return False
        print(f"ok      {name} ({time.perf_counter() - began:.1f} s)")
        return True

    def check_kernels(self) -> None:
        self_tests, config = SelfTests(self.device, getattr(torch, self.dtype)), self.scale.timed
        width, inner, size = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
        weight, bias = self_tests.values(2, width, dtype=torch.float32)
        up, down = (self._random(8, *sides) / sides[1] ** 0.5 for sides in ((2 * inner, width), (width, inner)))
        cases: list[tuple[Any, ...]] = [
            (add_norm, NormWeights(weight, None, 1e-5, centered=False)),
            (add_norm, NormWeights(weight, bias, 1e-5, centered=True)),
            *((gate, inner, activation) for activation in ("silu", "gelu", "gelu_tanh")),
            (rotate_and_cache, self._heads()),
            *((mix_experts, ExpertWeights(up, down, "silu"), 2, tokens) for tokens in (1, self.scale.prompt // 4)),
            (route, Routing(8, renormalize=True), 128, 128),
            (route, Routing(8, "sigmoid", Vector("bias", (256,)), groups=8, top_groups=4, factor=2.5), 256, 256),
            (exponential_noise, size),
            (threshold, size),
        ]
        for bits in (8, 4):
            ups, downs = Quantized.of(up[:2], bits), Quantized.of(down[:2], bits)
            cases += [(quantized_matmul, downs[0], self_tests.values(width))]
            cases += [(mix_experts, ExpertWeights(ups, downs, "silu"), 2, tokens) for tokens in (1, 33)]

        def run(reference: Callable[..., Any], *case: object) -> None:
            selection.triton_kernels(self.device.specs).test(reference, self_tests, *case)

        for case in cases:
            self.check(f"kernel {case[0].__name__}", partial(run, *case))

    def check_sampler(self) -> None:
        size, history, staging = self.scale.timed["vocab_size"], np.arange(9, dtype=np.uint32), StagingBuffer()
        requests = [SampleRequest(slot, history, 4, b"\x55" * size if slot == 1 else None) for slot in range(4)]
        logits = 4 * torch.randn(4, size, generator=torch.Generator().manual_seed(0))
        plain = SynchronousSampler(Device(), Kernels(), 4, size)
        batched = BatchedSampler(self.device, selection.triton_kernels(self.device.specs), 4, size)
        banning = replace(
            DEMANDING, allowed_token_ids=tuple(range(0, size, 3)), bad_words=((8, 6),), raw_logprobs=False
        )
        for slot, params in enumerate(
            [DEMANDING, banning, SamplingParams(), SamplingParams(temperature=2, seed=2**63)]
        ):
            plain.admit(slot, params)
            batched.admit(slot, params)
        on_device, tokenization = logits.to(self.device.where, copy=True), Tokenization(size - 1, [0])
        with _never_waiting():
            sample = batched.stage(staging, batched.rows(requests), tokenization)
            staging.send(self.device)
            _, (values, top_n) = sample(on_device, {1: b"\x55" * size}, None)
        outputs = unpack(self.device.download(values)(), top_n)
        for actual, expected in zip(outputs, plain.sample(logits, requests, tokenization), strict=True):
            if actual[0] != expected[0] or not abs(actual[1] - expected[1]) < 1e-3:
                raise Mismatch(f"the GPU sampled {actual[:2]}, and the CPU {expected[:2]}")

    def check_attention(self, name: str) -> None:
        self_tests, plain, long = SelfTests(self.device, getattr(torch, self.dtype)), self._heads(), self.scale.prompt
        attention = selection.make_attention(name, self.device.specs, self_tests.dtype, [plain])
        slopes = tuple(2.0 ** (-8 * (head + 1) / plain.num_heads) for head in range(plain.num_heads))
        windowed = replace(plain, window=long // 3, softcap=2.0)
        for heads in (plain, windowed, replace(plain, alibi_slopes=slopes)):
            for counts in ([long // 4, 2, 3], [1, 1, 1]):
                self_test(self_tests, attention, heads, counts, [long, long // 2 + 1, 3])

    def check_model(self, family: str, attention: str, graph_sizes: tuple[int, ...]) -> None:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **self.scale.checked | FAMILIES[family])
        reference: Any = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)  # type: ignore[no-untyped-call]
        for parameter in reference.parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
        with tempfile.TemporaryDirectory() as folder:
            reference.save_pretrained(folder)
            model = models.describe(Config.read(Path(folder)), Rank())
            fill = partial(Weights.load, loader=Loader(model, read_tensors(Path(folder))))
            backend = load_native(model, fill, "float16", self.device, Collectives(), _options(attention, graph_sizes))
        prompts = [torch.randint(config.vocab_size, [length]).tolist() for length in self.scale.checked_prompts]
        requests = Requests(backend, 4, max(map(len, prompts)) + self.scale.decodes + 1, sum(map(len, prompts)))
        if backend.attention.can_capture and backend.graph_sizes != list(graph_sizes):
            raise Mismatch("the graphs were not captured")
        results = list(requests.generate(prompts, self.scale.decodes))
        outputs = [[(result.tokens[row], result.logprobs[row]) for result in results] for row in range(len(prompts))]
        verified = requests.verify(prompts[0], [token for token, _ in outputs[0][:4]])
        outputs.append([outputs[0][0], *zip(verified.tokens, verified.logprobs, strict=True)])
        for row, (prompt, output) in enumerate(zip([*prompts, prompts[0]], outputs, strict=True)):
            tokens, logprobs = zip(*output, strict=True)
            expected = reference(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
            chosen = expected[range(len(tokens)), list(tokens)]
            error = float(torch.cat([(chosen - torch.tensor(logprobs)).abs(), expected.amax(1) - chosen]).max())
            if not error < 0.05:
                raise Mismatch(f"a logprob of row {row} is {error:.3f} from that of transformers in float32")

    def time_hardware(self) -> tuple[float, float]:
        """Bytes read and written a second in a copy, and operations a second in a large product."""
        side = 2 * self.scale.prompt
        source, square = self._random(8 * side, side), self._random(side, side)
        target = torch.empty_like(source)
        copy = self._seconds(lambda: [target.copy_(source) for _ in range(10)]) / 10
        product = self._seconds(lambda: [torch.mm(square, square.T, out=target[:side]) for _ in range(10)]) / 10
        return 2 * source.nbytes / copy, 2 * side**3 / product

    def time_transformers(self) -> tuple[float, float]:
        """Seconds for the long prompt, and for a decode at batch 1."""
        config = transformers.AutoConfig.for_model("llama", **self.scale.timed)
        with self.device.where:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, self.dtype)).eval()  # type: ignore[no-untyped-call]

        def seconds(length: int, new_tokens: int) -> float:
            ids = torch.randint(config.vocab_size, [1, length], device=self.device.where)
            options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": new_tokens, "do_sample": False}
            return self._seconds(lambda: model.generate(ids, **options))

        short, decodes = self.scale.decodes, self.scale.decodes
        return seconds(self.scale.prompt, 1), (seconds(short, decodes + 1) - seconds(short, 1)) / decodes

    def time_ours(self, attention: str, rates: tuple[float, float], theirs: tuple[float, float]) -> None:
        scale, heads = self.scale, self._heads()
        model = models.describe(Config(Path("config.json"), scale.timed | {"model_type": "llama"}), Rank())
        backend = load_native(
            model, _randomize, self.dtype, self.device, Collectives(), _options(attention, scale.batches)
        )
        long = Requests(backend, 1, scale.prompt + 1, scale.prompt + 1)
        prompt = np.random.default_rng(0).integers(model.vocabulary.size, size=scale.prompt).tolist()
        prefill = self._seconds(lambda: list(long.generate([prompt], 1)))
        head = model.vocabulary.head.size
        body = sum(matrix.size for matrix in find_all(Matrix, model)) - 2 * head
        causal = 2 * scale.prompt**2 * heads.num_heads * heads.head_dim * scale.timed["num_hidden_layers"]
        share = (2 * scale.prompt * body + causal) / prefill / rates[1]
        _report(f"prefill of {scale.prompt}", prefill, share, "the matrix rate", PREFILL_TARGET, theirs[0])

        short = Requests(backend, max(scale.batches), 2 * scale.decodes + 1, max(scale.batches) * scale.decodes)
        for rows in scale.batches:

            def run(new_tokens: int, rows: int = rows) -> float:
                return self._seconds(lambda: list(short.generate([prompt[: scale.decodes]] * rows, new_tokens)))

            decode = (run(scale.decodes + 1) - run(1)) / scale.decodes
            if rows == 1:
                share = 2 * (body + head) / decode / rates[0]
                _report("decode at batch 1", decode, share, "the bandwidth", DECODE_TARGET, theirs[1])
            else:
                print(f"  decode at batch {rows}: {decode * 1e3:.2f} ms, {rows / decode:.0f} tokens a second")

    def _heads(self) -> Heads:
        config = self.scale.timed
        size = config["hidden_size"] // config["num_attention_heads"]
        rope = Rope(np.ones(size // 2), self.scale.prompt)
        return Heads(config["num_attention_heads"], config["num_key_value_heads"], size, size**-0.5, rope)

    def _random(self, *sides: int) -> torch.Tensor:
        return torch.randn(sides, dtype=getattr(torch, self.dtype), device=self.device.where)

    def _seconds(self, work: Callable[[], object]) -> float:
        """The median, by the host's clock, after one run to warm up."""
        times = []
        for _ in range(self.scale.repeats + 1):
            began = time.perf_counter()
            work()
            self.device.stopwatch()()()
            times.append(time.perf_counter() - began)
        return statistics.median(times[1:])


def _options(attention: Any, graph_sizes: Sequence[int]) -> GpuOptions:
    return GpuOptions(attention, graph_sizes=tuple(graph_sizes))


def _randomize(weights: Weights) -> None:
    for product in weights.linears.values():
        assert isinstance(product.weight, torch.Tensor)
        product.weight.normal_(std=0.02)
    for norm in weights.norms.values():
        norm.weight.fill_(1)


def _report(name: str, seconds: float, share: float, of: str, target: float, theirs: float) -> None:
    verdict = "meets" if share >= target and seconds < theirs else "MISSES"
    print(
        f"  {name}: {seconds * 1e3:.2f} ms, {share:.0%} of {of}; transformers takes {theirs * 1e3:.2f} ms. "
        f"That {verdict} the H100's target of {target:.0%} and less time than transformers"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="on a CPU the times mean nothing")
    parser.add_argument("--tiny", action="store_true", help="use shapes that Triton's interpreter can manage")
    arguments = parser.parse_args()
    logging.basicConfig(format="        %(levelname)s %(message)s", stream=sys.stdout)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    device: GpuDevice = CudaDevice(gpu.claim(Rank())) if arguments.device == "cuda" else StandInDevice()
    device.bind()
    session = Session(device, TINY if arguments.tiny else FULL, device.choose_dtype("bfloat16", None))
    print(f"{device.specs.name}, {session.dtype}, torch {torch.__version__}, transformers {transformers.__version__}")

    session.check_kernels()
    session.check("sampler", session.check_sampler)
    usable = [
        name
        for name in selection.ATTENTIONS
        if session.check(f"{name} attention", partial(session.check_attention, name))
    ]
    for name in usable:
        cases = [("llama", ()), ("mixtral", (4,)), ("qwen2", (4,))] if name != "sdpa" else [("qwen2", ())]
        for family, sizes in cases:
            title = f"{family} against transformers, with {name} attention{' and graphs' * bool(sizes)}"
            session.check(title, partial(session.check_model, family, name, sizes))

    rates, theirs = session.time_hardware(), session.time_transformers()
    print(f"The GPU copies {rates[0] / 1e9:.0f} GB/s, and multiplies at {rates[1] / 1e12:.0f} TFLOP/s")
    for name in [name for name in usable if name != "sdpa"] or usable:
        gc.collect()
        session.check(f"timing with {name} attention", partial(session.time_ours, name, rates, theirs))
    print(f"Failed: {', '.join(session.failures)}" if session.failures else "All checks passed")
    return int(bool(session.failures))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(str(failure))
