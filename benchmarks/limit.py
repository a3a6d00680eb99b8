"""The highest rate that this machine's memory and arithmetic allow for a workload, with the weights read as stored."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workloads import Workload
from text_gen import models
from text_gen.bench.client import BenchmarkError
from text_gen.checkpoint.config import Config
from text_gen.host import available_cpus
from text_gen.layers.moe import MoE
from text_gen.layers.ops import Heads
from text_gen.layers.split import Rank
from text_gen.layers.weights import count_matrices, find_all

_VALUE_BYTES = 2
# With a 16-bit scale for every 32, as in Q8_0 and Q4_0. Q4_K_M has about a fifth of its weights in Q6_K.
_WEIGHT_BITS = {None: 16, "int8": 8.5, "Q8_0": 8.5, "int4": 4.5, "Q4_0": 4.5, "Q4_K_M": 4.9}


@dataclass(frozen=True)
class Machine:
    bytes_a_second: float
    # Operations a second by the type of the inputs, or 0 without instructions for it.
    float32: float
    sixteen_bits: float = 0
    int8: float = 0

    def operations_a_second(self, quantize: str | None) -> float:
        """With the fastest instructions that the weights' format may use."""
        return max(self.float32, self.sixteen_bits, self.int8 if quantize else 0)

    @staticmethod
    def measure() -> "Machine":
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
        with tempfile.TemporaryDirectory() as scratch:
            program = Path(scratch, "machine")
            try:
                source = Path(__file__).with_name("machine.c")
                subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", program], check=True, timeout=120)
                printed = subprocess.check_output([program, str(available_cpus())], timeout=120)
            except (OSError, subprocess.SubprocessError) as error:
                raise BenchmarkError(f"could not measure the machine: {error}") from error
        return Machine(*map(float, printed.split()))


@dataclass(frozen=True)
class Costs:
    """A model's sizes, in values. Each weight that a token meets costs a multiplication and an addition."""

    layer_weights: int
    """Those that one token meets. Several streams choose more experts, so their limit is far too high."""
    head_weights: int
    query_width: int
    """Over all layers, as is `key_width`."""
    key_width: int
    quantize: str | None = None

    @staticmethod
    def of(folder: Path, quantize: str | None = None) -> "Costs | None":
        """None where the cost depends on the text or the model is not a native one."""
        config = Config.read(folder)
        if config.text("model_type") not in models.FAMILIES:
            return None
        model = models.describe(config, Rank())
        heads = find_all(Heads, model)
        if not heads or any(each.window for each in heads):
            return None
        met = count_matrices(model.layers)
        met |= {stack.first: moe.routing.top_k for moe in find_all(MoE, model) for stack in (moe.up, moe.down)}
        return Costs(
            sum(copies * matrix.size for matrix, copies in met.items()),
            model.vocabulary.head.size,
            sum(each.num_heads * each.head_dim for each in heads),
            sum(each.num_kv_heads * each.head_dim for each in heads),
            quantize,
        )

    def operations(self, positions: range) -> float:
        """To compute these positions of one sequence, and the logits after the last."""
        seen = sum(positions) + len(positions)
        return 2 * (self.layer_weights * len(positions) + self.head_weights) + 4 * self.query_width * seen

    def step_bytes(self, cached_tokens: int) -> float:
        weights = self.layer_weights + self.head_weights
        return weights * _WEIGHT_BITS[self.quantize] / 8 + self.cache_bytes(cached_tokens)

    def cache_bytes(self, tokens: int) -> int:
        return _VALUE_BYTES * 2 * self.key_width * tokens


def highest_rate(workload: Workload, costs: Costs, machine: Machine) -> float:
    """Each step takes as long as its reads or its arithmetic, whichever is longer, and nothing else takes time."""

    def seconds(operations: float, cached_tokens: int) -> float:
        arithmetic = operations / machine.operations_a_second(costs.quantize)
        return max(arithmetic, costs.step_bytes(cached_tokens) / machine.bytes_a_second)

    streams, shared = workload.streams, workload.shared_tokens
    prompt = shared + workload.tokens_in
    prefix = costs.operations(range(shared)) - 2 * costs.head_weights
    total = seconds(prefix + streams * costs.operations(range(shared, prompt)), 0)
    decodes = range(prompt, prompt + workload.tokens_out - 1)
    # At best, the late prompt fills the time that decodes spend waiting for memory.
    late = costs.operations(range(workload.late_tokens_in)) / len(decodes) if workload.late_tokens_in else 0
    for position in decodes:
        operations = streams * costs.operations(range(position, position + 1)) + late
        total += seconds(operations, shared + streams * (position - shared))
    return workload.counted_tokens / total
