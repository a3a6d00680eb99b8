"""The highest rate that this machine's memory and float32 arithmetic allow for a workload, with 16-bit weights."""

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
from text_gen.layers.weights import Matrix, find_all

_VALUE_BYTES = 2


@dataclass(frozen=True)
class Machine:
    bytes_a_second: float
    operations_a_second: float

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
    head_weights: int
    query_width: int
    """Over all layers, as is `key_width`."""
    key_width: int

    @staticmethod
    def of(folder: Path) -> "Costs | None":
        """None where the cost depends on the text or the model is not a native one."""
        config = Config.read(folder)
        if config.text("model_type") not in models.FAMILIES:
            return None
        model = models.describe(config, Rank())
        heads = find_all(Heads, model)
        if find_all(MoE, model) or any(each.window for each in heads):
            return None
        return Costs(
            sum(matrix.size for matrix in find_all(Matrix, model.layers)),
            model.vocabulary.head.size,
            sum(each.num_heads * each.head_dim for each in heads),
            sum(each.num_kv_heads * each.head_dim for each in heads),
        )

    def operations(self, positions: range) -> float:
        """To compute these positions of one sequence, and the logits after the last."""
        seen = sum(positions) + len(positions)
        return 2 * (self.layer_weights * len(positions) + self.head_weights) + 4 * self.query_width * seen

    def step_bytes(self, cached_tokens: int) -> float:
        return _VALUE_BYTES * (self.layer_weights + self.head_weights) + self.cache_bytes(cached_tokens)

    def cache_bytes(self, tokens: int) -> int:
        return _VALUE_BYTES * 2 * self.key_width * tokens


def highest_rate(workload: Workload, costs: Costs, machine: Machine) -> float:
    """Each step takes as long as its reads or its arithmetic, whichever is longer, and nothing else takes time."""

    def seconds(operations: float, cached_tokens: int) -> float:
        return max(operations / machine.operations_a_second, costs.step_bytes(cached_tokens) / machine.bytes_a_second)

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
