"""Runs one stage in this process, and prints each of its records as a line of JSON."""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.shape import LLAMA_3_8B, TINY


class Stage(NamedTuple):
    deadline_seconds: int
    # Whether it starts the server, and so needs the model's files and leaves the GPU to the shard.
    serves: bool = False


# Each is a module with a function `measure`. The server comes first, to find no kernel compiled.
STAGES = {
    "hardware": Stage(30),
    "starts": Stage(240, serves=True),
    "throughput": Stage(120, serves=True),
    "answers": Stage(120, serves=True),
    "steps": Stage(90),
    "sampling": Stage(60),
    "kernels": Stage(120),
    "models": Stage(120),
    "products": Stage(60),
}


def records(name: str, folder: Path, tiny: bool) -> Iterator[dict[str, object]]:
    measure = import_module(f"{__package__}.{name}").measure
    if STAGES[name].serves:
        yield from measure(folder, TINY if tiny else LLAMA_3_8B, tiny)
        return
    from text_gen.backends.torch import gpu
    from text_gen.backends.torch.device import CudaDevice
    from text_gen.backends.torch.stand_in import StandInDevice
    from text_gen.layers.split import Rank

    device = StandInDevice() if tiny else CudaDevice(gpu.claim(Rank()))
    device.bind()
    yield from measure(device, tiny)


if __name__ == "__main__":
    output = sys.stdout
    with redirect_stdout(sys.stderr):
        for record in records(sys.argv[1], Path(sys.argv[2]), "--tiny" in sys.argv):
            print(json.dumps(record), file=output, flush=True)
