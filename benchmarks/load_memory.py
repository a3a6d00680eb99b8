"""Peak private memory of each shard while it loads a generated checkpoint: `python -m benchmarks.load_memory [FLAGS]`.

Private memory is `RssAnon` in /proc, read every 2 ms until the server is ready. Pages of the mapped checkpoint are
left out, since the kernel drops them when it needs the room. The runtime is the same peak for a tiny model.
"""

import json
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.random_model import save

_LAUNCHER = Path(sys.executable).with_name("text-gen-launcher")
_START_SECONDS = 600
_MIB = 1 << 20
_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 4}
_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64, **_HEADS}
# The shape of TinyLlama 1.1B.
_LARGE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "vocab_size": 32000, **_HEADS}


def measure(folder: Path, shards: int) -> list[tuple[int, int]]:
    """Each rank's peak, and its share of the weights."""
    command = [str(_LAUNCHER), "--model-id", str(folder), "--device", "cpu", "--num-shard", str(shards)]
    command += sys.argv[1:]
    plan = json.loads(subprocess.check_output([*command, "--check", "--json-output"]))["plan"]
    peaks, ready = [0] * shards, threading.Event()
    command += ["--port", "0", "--max-batch-total-tokens", "64"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:

        def read_log() -> None:
            for line in launcher.stdout or ():
                if "Ready at" in line:
                    ready.set()

        reader = threading.Thread(target=read_log, daemon=True)
        reader.start()
        try:
            pids: dict[int, int] = {}
            deadline = time.monotonic() + _START_SECONDS
            while not ready.wait(0.002):
                if launcher.poll() is not None or time.monotonic() > deadline:
                    sys.exit("The server did not start")
                pids = pids if len(pids) == shards else _shard_pids(launcher.pid)
                for rank, pid in pids.items():
                    peaks[rank] = max(peaks[rank], _private_bytes(pid))
        finally:
            launcher.terminate()
            reader.join(_START_SECONDS)
    return [(peak, shard["weight_bytes"]) for peak, shard in zip(peaks, plan["shards"], strict=True)]


def _shard_pids(launcher: int) -> dict[int, int]:
    pids = {}
    for child in psutil.Process(launcher).children():
        with suppress(psutil.Error, ValueError):
            words = child.cmdline()
            pids[int(words[words.index("--rank") + 1])] = child.pid
    return pids


def _private_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        save(Path(scratch), _TINY, "model.safetensors")
        [(runtime, _)] = measure(Path(scratch), 1)
    print(f"Runtime: {runtime / _MIB:.0f} MiB\n")
    print("| File | Shard | Weights, MiB | Peak, MiB | (Peak - runtime) / weights |\n|---|---|--:|--:|--:|")
    for file in ("model.safetensors", "pytorch_model.bin"):
        with tempfile.TemporaryDirectory() as scratch:
            save(Path(scratch), _LARGE, file)
            for shards in (1, 2):
                for rank, (peak, share) in enumerate(measure(Path(scratch), shards)):
                    figures = f"{share / _MIB:.0f} | {peak / _MIB:.0f} | {(peak - runtime) / share:.3f}"
                    print(f"| {file} | {rank + 1} of {shards} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
