"""Compares the smallest cache that serves one long request on a CPU with what the model's architecture needs."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from text_gen import models
from text_gen.check.memory import Machine, footprint
from text_gen.check.needs import measure
from text_gen.checkpoint.config import Config, NotNative
from text_gen.errors import Failure
from text_gen.layers.cache import CacheSpec, LatentSpec, StateSpec
from text_gen.layers.split import Rank
from text_gen.options import CheckOptions, KvCacheDtype

LENGTH = 32_768


def needed_bytes(config: Config) -> int:
    """Keys, values and latents in 16 bits, only the window of a layer that has one, and one state in float32."""

    def of(spec: CacheSpec) -> int:
        if isinstance(spec, StateSpec):
            return 4 * spec.values
        width = spec.width if isinstance(spec, LatentSpec) else 2 * spec.num_kv_heads * spec.head_dim
        return 2 * width * min(spec.window or LENGTH, LENGTH)

    return sum(map(of, set(models.describe(config, Rank()).cache_specs())))


def planned_bytes(config: Config, options: CheckOptions) -> int:
    """What `--check` plans with `--max-batch-size 1` and the least `--max-batch-total-tokens`."""
    planned = footprint(measure(config, None, options), replace(options, slots=1), Machine(0))
    return planned.caches[0].total_bytes(planned.caches[0].least_blocks(LENGTH), slots=1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cache_memory", description=__doc__)
    parser.add_argument("configs", nargs="+", type=Path, help="config.json files, which count as unquantized")
    paths = parser.parse_args().configs
    dtypes: list[KvCacheDtype | None] = [None, "bfloat16", "int8"]
    print("| Model | Needs, in MiB | Default | 16 bits | 8 bits |\n|---|--:|--:|--:|--:|")
    for path in paths:
        fields = json.loads(path.read_bytes())
        for level in (fields, fields.get("text_config", {})):
            level.pop("quantization_config", None)
        config = Config(path, fields)
        try:
            needed = needed_bytes(config)
        except (NotNative, Failure) as reason:
            print(f"| {path.stem} | {reason.what} | | | |")
            continue
        planned = (planned_bytes(config, CheckOptions(model=path.stem, kv_cache_dtype=dtype)) for dtype in dtypes)
        print(f"| {path.stem} | {needed / 2**20:,.0f} | {' | '.join(f'{own / needed:.2f}' for own in planned)} |")


if __name__ == "__main__":
    main()
